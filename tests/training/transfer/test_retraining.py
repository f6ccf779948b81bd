"""`finetune` and `adapt`."""

import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch

from rangeline.shared.errors import ConflictError, InvalidInputError
from rangeline.shared.models import ModelStore
from rangeline.shared.models.recognizer import Graph, Recognizer
from rangeline.shared.read_options import DEFAULT_READING, Reading
from rangeline.shared.readers import encode_phoenix
from rangeline.training.architectures import ARCHITECTURES
from rangeline.training.data import load_dataset
from rangeline.training.data.dataset import load_unlabelled_dataset
from rangeline.training.data.stored_chips import read_stored_chips
from rangeline.training.export.ensembles import build_ensemble
from rangeline.training.export.onnx_export import require_same_outputs
from rangeline.training.export.onnx_import import import_network
from rangeline.training.requests import AdaptationRequest, CalibrationRequest, FinetuningRequest
from rangeline.training.selection import SELECT_ALL
from rangeline.training.simulator import Vehicle, simulate_chip
from rangeline.training.trainer import fit_network, publish_network
from rangeline.training.trainer.optimization import build_network
from rangeline.training.transfer.parents import open_parent_members
from rangeline.training.transfer.restoration import extend_head, restore_network

NEW_VEHICLE = Vehicle(name="digger", length_m=4.0, width_m=3.6, height_m=3.4)


def simulate_new_chips(count, seed):
    rng = np.random.default_rng(seed)
    return [simulate_chip(NEW_VEHICLE, 360 * index / count, 17, rng) for index in range(count)]


def write_chips(directory, chips):
    directory.mkdir(parents=True)
    for index, chip in enumerate(chips):
        np.save(directory / f"{index}.npy", chip.pixels)


def recognize_chips(model, chips):
    inputs = [model.manifest.preprocess_chip(chip) for chip in chips]
    return Recognizer(model).recognize(inputs, [[index] for index in range(len(inputs))])


def measure_fractions(model, data):
    """Return the accuracy on `data`, and the fraction that is labelled correctly."""
    recognitions = recognize_chips(model, [example.chip for example in data.examples])
    labels = np.array([example.label for example in data.examples])
    predictions = [(result.most_probable_class, result.label) for result in recognitions]
    return (labels == np.array(predictions).T).mean(axis=1)


def test_finetuning_adds_a_class_and_retains_the_others(derive, store, sim_test, tmp_path):
    write_chips(tmp_path / "chips" / "digger", simulate_new_chips(10, seed=0))
    child, summary = derive(FinetuningRequest, "sarnet", tmp_path / "chips", steps=40)

    assert child.manifest.classes == ("carrier", "digger", "scout", "tank", "truck")
    assert (summary.new_classes, summary.used_chips) == (("digger",), {"digger": 10})
    recognitions = recognize_chips(child, simulate_new_chips(23, seed=1))
    assert np.mean([result.most_probable_class == "digger" for result in recognitions]) > 0.8
    expected = measure_fractions(store.open_model("sarnet@1"), sim_test)
    assert all(measure_fractions(child, sim_test) > expected - [0.05, 0.12])
    assert read_stored_chips(child).classes == child.manifest.classes


def test_ensemble_is_finetuned_without_its_sources(derive, store, sim_few, tmp_path):
    build_ensemble(["rlat", "sarnet"], "pair", store)
    for name in "rlat", "sarnet":
        store.remove_model(name)
    shutil.copytree(sim_few.root / "tank", tmp_path / "chips" / "TANK")
    child, summary = derive(FinetuningRequest, "pair", tmp_path / "chips", steps=1)
    assert (child.manifest.classes, summary.used_chips) == (sim_few.classes, {"tank": 6})
    for parent in open_parent_members(child, store):
        graph = child.read_file(parent.member.graph_file)
        require_same_outputs(graph, restore_network(parent), parent.member.preprocessor.input_shape)


def test_ensemble_of_an_earlier_format_needs_its_sources(store):
    model = build_ensemble(["rlat", "sarnet"], "pair", store)
    provenance = msgspec.structs.replace(
        model.manifest.provenance, recipe={"ensemble": ["rlat@1", "sarnet@1"]}
    )
    manifest = msgspec.structs.replace(model.manifest, provenance=provenance)
    old = store.publish_model("old", manifest, {f: model.read_file(f) for f in manifest.sha256})
    assert [parent.model.ref for parent in open_parent_members(old, store)] == [
        "rlat@1",
        "sarnet@1",
    ]
    store.remove_model("rlat")
    with pytest.raises(ConflictError, match="old@1 does not store its members' recipes"):
        open_parent_members(old, store)


@pytest.mark.parametrize(
    "archive", sorted(Path(__file__).parents[2].glob("released/*.zip")), ids=lambda path: path.stem
)
def test_released_networks_are_restored(archive, tmp_path):
    zipfile.ZipFile(archive).extractall(tmp_path)
    store = ModelStore(tmp_path / "models")
    for name in "sequence", "image":
        [parent] = open_parent_members(store.open_model(name), store)
        if (archive.stem, name) == ("0.2.0", "sequence"):  # Its stem did not merge the bands.
            with pytest.raises(ConflictError, match="not trained further"):
                restore_network(parent)
            continue
        inputs = torch.randn(2, *parent.member.preprocessor.input_shape)
        graph = Graph(parent.model.read_file(parent.member.graph_file))
        expected = graph.compute_scores(list(inputs.numpy())).logits
        assert restore_network(parent)(inputs).detach().numpy() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "recipe"), [("lstm", {"preprocessing": "gaussian_smoothing"}), ("squeezenet", {})]
)
def test_extended_head_retains_the_logits_of_old_classes(name, recipe, sim_few):
    architecture = ARCHITECTURES[name].apply_recipe_overrides(recipe | {"seed": 1})
    network = build_network(architecture, 2).eval()
    extended = extend_head(network, architecture, ["scout", "truck"], sim_few)
    inputs = torch.randn(2, *architecture.preprocessor.input_shape)
    torch.testing.assert_close(extended(inputs)[:, [1, 3]], network(inputs))


def test_model_of_precomputed_profiles_learns_a_class(derive, store, sim_few, tmp_path):
    for example in sim_few.examples:
        directory = tmp_path / ("new" if example.label == "truck" else "old") / example.label
        directory.mkdir(parents=True, exist_ok=True)
        np.save(directory / example.path.stem, np.abs(example.chip.pixels[32:96, 62:66].T))
    reading = Reading(content="profiles")
    architecture = ARCHITECTURES["rlat"].apply_recipe_overrides({"epochs": 1})
    publish_network(fit_network(architecture, load_dataset(tmp_path / "old", reading)), "m", store)
    child, summary = derive(FinetuningRequest, "m", tmp_path / "new", steps=1)
    assert (child.manifest.classes, summary.used_chips) == (sim_few.classes, {"truck": 24})


def test_new_class_needs_two_chips(derive, tmp_path):
    write_chips(tmp_path / "chips" / "digger", simulate_new_chips(1, seed=0))
    with pytest.raises(InvalidInputError, match="only one chip of the new class 'digger'"):
        derive(FinetuningRequest, "rlat", tmp_path / "chips")


def test_imported_model_can_only_be_calibrated(derive, store, sim_few):
    import_network(store.open_model("sarnet").graph_paths[0], "imported", store, sim_few)
    for request_type in FinetuningRequest, AdaptationRequest:
        with pytest.raises(InvalidInputError, match=r"imported@1 .* no trainable weights"):
            derive(request_type, "imported", sim_few.root)
    assert derive(CalibrationRequest, "imported", sim_few.root)[0].ref == "imported@2"


def test_adaptation_stores_its_chips_as_model_labelled(derive, store, sim_train, sim_test):
    child, summary = derive(AdaptationRequest, "rlat", sim_test.root, steps=15)
    stored = read_stored_chips(child).examples
    model_labelled = {example.fingerprint for example in stored if example.is_model_labelled}
    assert len(model_labelled) == sum(summary.used_chips.values()) > 0
    assert model_labelled <= {example.fingerprint for example in sim_test.examples}
    assert len(stored) - len(model_labelled) == len(sim_train.examples)
    assert child.manifest.classes == sim_train.classes
    parent_accuracy, _ = measure_fractions(store.open_model("rlat@1"), sim_test)
    assert measure_fractions(child, sim_test)[0] > parent_accuracy - 0.1


def test_adaptation_rejects_the_training_chips(derive, sim_train):
    with pytest.raises(InvalidInputError, match="288 are in the model's training set"):
        derive(AdaptationRequest, "rlat", sim_train.root)


def test_unlabelled_data_is_independent_of_directories_and_header_labels(sim_few, tmp_path):
    for index, example in enumerate(sim_few.examples):
        wrong_directory = ("", "test/T72", "train/BMP2/SN_2")[index % 3]
        for directory, truth in (
            (f"labelled/{example.label}", example.truth),
            (f"mislabelled/{wrong_directory}", replace(example.truth, label="btr70", serial="3")),
        ):
            (tmp_path / directory).mkdir(parents=True, exist_ok=True)
            (tmp_path / directory / example.path.name).write_bytes(
                encode_phoenix(example.chip, truth)
            )

    def describe_examples(root):
        data = load_unlabelled_dataset(root, DEFAULT_READING, DEFAULT_READING, SELECT_ALL)
        return [(e.path.name, e.label, e.truth, e.fingerprint) for e in data.examples]

    assert describe_examples(tmp_path / "mislabelled") == describe_examples(tmp_path / "labelled")
