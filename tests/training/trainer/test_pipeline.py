"""Tests of the training pipeline. All but the last use simulated chips."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from rangeline.shared.chips import Chip, GroundTruth
from rangeline.shared.errors import ConflictError, InvalidInputError
from rangeline.training.architectures import ARCHITECTURES
from rangeline.training.data import load_dataset
from rangeline.training.evaluation.evaluate import evaluate_model
from rangeline.training.experiments.conditions import NO_TARGET_CONDITIONS
from rangeline.training.export.onnx_export import export_graph, require_same_outputs
from rangeline.training.recipes import Augmentation
from rangeline.training.requests import TrainingRequest
from rangeline.training.trainer import fit_network, publish_network, train_model
from rangeline.training.trainer.batches import BatchSampler


class Interrupted(Exception):
    pass


def create_interrupting_callback(stage, epoch):
    """Return a progress callback that raises `Interrupted` when `stage` reports `epoch`."""

    def raise_at_epoch(progress):
        if (progress.stage, progress.epoch) == (stage, epoch):
            raise Interrupted

    return raise_at_epoch


def create_request(data, architecture="rlat", **recipe):
    recipe = {"epochs": 4, "refit": 0.5} | recipe
    return TrainingRequest(architecture=architecture, data=str(data.root), name="m", recipe=recipe)


def read_weights(model):
    return model.read_file(model.manifest.members[0].weights_file)


@pytest.mark.parametrize("name", ["rlat", "sarnet"])
def test_accuracy_increases_with_track_length(name, sim_store, sim_test):
    accuracy = evaluate_model(sim_store.open_model(name), sim_test).accuracy
    assert accuracy[1] > 0.7
    assert accuracy[16] > max(accuracy[1], 0.95) or accuracy[16] == 1


def test_provenance_records_data_and_recipe(sim_store, sim_train):
    model = sim_store.open_model("rlat")
    provenance, member = model.manifest.provenance, model.manifest.members[0]
    assert (provenance.n_chips, provenance.synthetic) == (len(sim_train.examples), True)
    assert (member.preprocessor.trained_on, member.preprocessor.spacing_m) == (
        "magnitude",
        (0.2, 0.2),
    )
    architecture = ARCHITECTURES["rlat"].apply_recipe_overrides(provenance.recipe)
    assert architecture.recipe.epochs == 30
    architecture.build_network(4).load_state_dict(safetensors.torch.load(read_weights(model)))


@pytest.mark.parametrize(
    ("architecture", "stage", "recipe"),
    [
        ("sarnet", "training", {"keep": "best"}),
        ("rlat", "refitting", {"optimizer": "rmsprop_momentum", "learning_rate": 1e-4}),
    ],
)
def test_resumed_run_matches_uninterrupted_weights(
    architecture, stage, recipe, sim_few, empty_store, tmp_path
):
    request, run_directory = (
        create_request(sim_few, architecture, **recipe),
        tmp_path / "interrupted",
    )
    uninterrupted = train_model(request, empty_store, run_directory=tmp_path / "uninterrupted")
    with pytest.raises(Interrupted):
        train_model(
            request,
            empty_store,
            run_directory=run_directory,
            on_progress=create_interrupting_callback(stage, 1),
        )
    reports = []
    resumed = train_model(
        request, empty_store, run_directory=run_directory, on_progress=reports.append
    )
    assert next(report.epoch for report in reports if report.stage == stage) == 1
    assert read_weights(resumed) == read_weights(uninterrupted)
    assert (
        train_model(request, empty_store, run_directory=run_directory).ref == resumed.ref == "m@2"
    )


def test_corrupt_model_can_be_retrained(sim_few, empty_store, tmp_path):
    request = create_request(sim_few, epochs=1, refit=0)
    first = train_model(request, empty_store, run_directory=tmp_path / "first")
    (first.directory / "manifest.json").write_text("{")
    assert train_model(request, empty_store, run_directory=tmp_path / "second").ref == "m@2"


@pytest.mark.parametrize("is_corrupt", [False, True])
def test_mismatched_or_corrupt_checkpoint_is_not_resumed(is_corrupt, sim_few, tmp_path):
    architecture = ARCHITECTURES["rlat"].apply_recipe_overrides({"epochs": 2})
    first = fit_network(architecture, sim_few, run_directory=tmp_path)
    if is_corrupt:
        (file,) = tmp_path.glob("*.safetensors")
        file.write_bytes(file.read_bytes()[:5000])
    reports = []
    architecture = architecture.apply_recipe_overrides({"seed": 0 if is_corrupt else 1})
    second = fit_network(architecture, sim_few, run_directory=tmp_path, on_progress=reports.append)
    assert reports[0].epoch == 0
    assert torch.equal(first.network.head.weight, second.network.head.weight) == is_corrupt


def test_keep_best_validates_every_epoch_and_selects_the_maximum(sim_few):
    reports = []
    architecture = ARCHITECTURES["rlat"].apply_recipe_overrides({"epochs": 6, "keep": "best"})
    fitted = fit_network(architecture, sim_few, on_progress=reports.append)
    accuracies = [
        report.validation_accuracy for report in reports if report.validation_accuracy is not None
    ]
    assert len(accuracies) == 6
    assert fitted.validation_accuracy == max(accuracies)
    assert reports[-1].step == reports[-1].steps


def test_paper_recipe_trains_on_blocks(sim_few):
    reports = []
    architecture = ARCHITECTURES["rlat-paper"].apply_recipe_overrides(
        {"epochs": 1, "network": {"embedding": 16}}
    )
    fit_network(architecture, sim_few, on_progress=reports.append)
    assert reports[-1].steps == np.ceil(4 * 5 * 10 / 64)  # A sequence starts at every profile.


def test_blocks_do_not_split_the_cross_range_bands_of_a_chip(sim_few):
    no_augmentation = dict.fromkeys(Augmentation.__struct_fields__, 0)
    architecture = ARCHITECTURES["rlat"].apply_recipe_overrides(
        {"sequences": "blocks", "augmentation": no_augmentation}
    )
    chips = {
        architecture.preprocessor.preprocess_chip(example.chip).tobytes()
        for example in sim_few.examples
    }
    inputs, _, _ = next(
        BatchSampler(architecture, sim_few, sim_few.classes).sample_epoch(np.random.default_rng(0))
    )
    assert inputs.shape[1:] == (64, 64)
    assert {chip.tobytes() for chip in inputs.reshape(-1, 8, 64)} <= chips


def test_rlat_trains_on_magnitudes_without_azimuth(sim_train, sim_test, empty_store):
    def drop_phase_and_azimuth(example):
        chip = Chip(pixels=np.abs(example.chip.pixels), kind="magnitude")
        return replace(example, chip=chip, truth=GroundTruth())

    data = replace(sim_train, examples=tuple(map(drop_phase_and_azimuth, sim_train.examples)))
    model = publish_network(
        fit_network(ARCHITECTURES["rlat"].apply_recipe_overrides({"epochs": 20}), data),
        "m",
        empty_store,
    )
    assert len(model.manifest.preprocess_chip(data.examples[0].chip)[0]) == 8
    assert evaluate_model(model, sim_test, "sets", [16]).accuracy[16] > 0.8


@pytest.mark.parametrize(
    ("architecture", "recipe", "message"),
    [
        ("rlat", {"learning_rate": 1e6, "optimizer": "sgd"}, "diverged.*Lower `learning_rate`"),
        ("sarnet", {"network": {"channels": [16384, 16384]}}, "GiB of weights.*ONNX"),
    ],
)
def test_diverging_or_oversized_training_fails_with_the_cause(
    architecture, recipe, message, sim_few, empty_store, tmp_path
):
    with pytest.raises(InvalidInputError, match=message):
        train_model(
            create_request(sim_few, architecture, **recipe),
            empty_store,
            run_directory=tmp_path / "run",
        )
    assert not empty_store.list_names()


def test_batch_exceeding_available_memory_is_rejected_before_training(sim_few, monkeypatch):
    monkeypatch.setattr(
        "rangeline.training.trainer.resources.get_available_bytes", lambda: 10 << 20
    )
    with pytest.raises(InvalidInputError, match=r"does not fit in memory.*Lower `batch_size`"):
        fit_network(ARCHITECTURES["sarnet"], sim_few)
    fit_network(
        ARCHITECTURES["sarnet"].apply_recipe_overrides({"batch_size": 4, "epochs": 1}), sim_few
    )


def test_failed_allocation_is_reported_as_out_of_memory(sim_few):
    with pytest.raises(InvalidInputError, match="does not fit in memory"):
        fit_network(
            ARCHITECTURES["rlat"], sim_few, on_progress=lambda progress: torch.empty(1 << 58)
        )


@pytest.mark.parametrize(
    ("chip_count", "message"), [(6, "needs two or more"), (7, "too few chips")]
)
def test_insufficient_data_is_rejected(chip_count, message, sim_few, tmp_path):
    for example in sim_few.examples[:chip_count]:
        (tmp_path / example.label).mkdir(exist_ok=True)
        shutil.copy(example.path, tmp_path / example.label)
    with pytest.raises(InvalidInputError, match=message):
        fit_network(ARCHITECTURES["rlat"], load_dataset(tmp_path))


def test_export_check_detects_output_mismatch():
    architecture = ARCHITECTURES["rlat"]
    graph = export_graph(
        network := architecture.build_network(3), architecture.preprocessor.input_shape
    )
    network.head.bias.data += 0.05
    with pytest.raises(ConflictError, match="differs from the trained network"):
        require_same_outputs(graph, network, architecture.preprocessor.input_shape)


def test_short_training_on_real_chips_classifies_and_rejects(
    real_data_directory, empty_store, tmp_path
):
    data = str(real_data_directory / "mstar3/train")
    request = TrainingRequest(architecture="rlat", data=data, name="m", recipe={"epochs": 40})
    model = train_model(request, empty_store, run_directory=tmp_path / "run")
    accuracy = model.manifest.provenance.validation_accuracy
    assert accuracy["1"] > 0.7
    assert accuracy["16"] > 0.95
    masked_data = NO_TARGET_CONDITIONS["target masked"](
        load_dataset(Path(data)), np.random.default_rng(0)
    )
    assert evaluate_model(model, masked_data, lengths=[1]).rejected[1] > 0.9
