import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from rangeline.shared.errors import InvalidInputError
from rangeline.shared.models import ModelStore
from rangeline.training.data import Dataset
from rangeline.training.experiments import InputDatasets, find_experiment, prepare_experiment
from rangeline.training.experiments.datasets import split_alternate_sectors
from rangeline.training.experiments.runner import execute_run
from support.harness import run_cli_in_process

OUTCOMES = "accuracy", "labelled correctly", "labelled wrongly"

ADAPTABLE_EPOCHS = 30  # `adapt` rejects a model that is confident of no chip.


def build_experiment(name, training, test, held_out_class=None, epochs=1, **inputs):
    """Return the first `sarnet` run of experiment `name`, with three derivation steps."""
    spec = find_experiment(name).filter_runs(["sarnet"])
    run = spec.runs[0]
    if held_out_class:
        run = replace(run, held_out_classes=(held_out_class,), added_class=held_out_class)
    return prepare_experiment(
        replace(spec, runs=(run,)),
        InputDatasets(training=training, test=test, **inputs),
        overrides={"epochs": epochs},
        step_count=3,
    )


def measure_figures(experiment, cache_directory, **options):
    result = execute_run(experiment.spec.runs[0], experiment, cache_directory, **options)
    assert result.error is None
    return result.figures


def replace_truths(data, **fields):
    return tuple(replace(item, truth=replace(item.truth, **fields)) for item in data.examples)


def list_row_names(*subjects):
    return [f"{subject}, {outcome}" for subject in subjects for outcome in OUTCOMES]


def test_sectors_alternate_by_azimuth_or_by_twelfths_of_each_class(sim_test):
    even, odd = split_alternate_sectors(sim_test)
    assert {example.truth.azimuth_deg // 30 % 2 for example in even.examples} == {0}
    assert {example.truth.azimuth_deg // 30 % 2 for example in odd.examples} == {1}

    examples = tuple(
        replace(example, path=Path(f"{95 - index:02}"))
        for index, example in enumerate(replace_truths(sim_test, azimuth_deg=None))
    )
    even, odd = split_alternate_sectors(replace(sim_test, examples=examples))
    assert {int(example.path.name) % 4 for example in even.examples} == {0, 1}
    assert {int(example.path.name) % 4 for example in odd.examples} == {2, 3}


def test_sample_is_divided_by_origin_and_depression(sim_few):
    synthetic = replace_truths(sim_few, depression_deg=15)
    at_16_deg = replace_truths(sim_few, depression_deg=16.1, synthetic=False)
    at_17_deg = replace_truths(sim_few, depression_deg=16.9, synthetic=False)
    data = Dataset(root=Path("sample"), examples=synthetic + at_16_deg + at_17_deg)
    experiment = build_experiment("synthetic", data, data)
    assert experiment.training_set.examples == synthetic
    assert experiment.adaptation_set.examples == at_16_deg
    assert experiment.test_sets["17°"].examples == at_17_deg
    assert experiment.test_sets["all (not blind)"].examples == at_16_deg + at_17_deg


def test_unsuitable_datasets_are_rejected_before_training(sim_few):
    for name, test_set, inputs, message in (
        ("rejection", sim_few, {"unknown": sim_few}, "every class in .* is a training class"),
        ("accuracy", sim_few, {"unknown": sim_few}, "Omit `unknown`"),
        ("depression", sim_few, {"other_tests": (sim_few,)}, "has one test set"),
        ("depression", sim_few.select_examples([0]), {}, "too few aspects"),
        ("synthetic", sim_few, {}, "no measured chip at 17°"),
    ):
        with pytest.raises(InvalidInputError, match=message):
            build_experiment(name, sim_few, test_set, **inputs)


def test_command_measures_unknown_vehicles_and_several_test_sets(sim_directory, tmp_path):
    known = shutil.copytree(
        sim_directory / "few", tmp_path / "known", ignore=shutil.ignore_patterns("tank")
    )

    def run_experiment(name, *options):
        options += "--only", "sarnet/seed=0", "--epochs", 1, "--out", tmp_path, "--json"
        command = "reproduce", name, "--data", known, "--test", known
        return json.loads(run_cli_in_process(tmp_path, *command, *options).stdout)["figures"]

    figures = run_experiment("rejection", "--unknown", sim_directory / "few")
    anomaly_rows = list_row_names("transposed", "second vehicle", "bright reflector")
    assert list(figures) == [
        *list_row_names("test"),
        "test, AUROC",
        "unknown, labelled",
        *anomaly_rows,
    ]
    assert "tested on 18, 6 in `unknown`" in (tmp_path / "rejection.md").read_text("utf-8")
    variant_figures = run_experiment("variants", "--test", known / "truck")
    assert list(variant_figures) == list_row_names("known", "truck")
    assert variant_figures["known, accuracy"] == figures["test, accuracy"]


def test_adaptation_scores_unseen_sectors_and_is_cached(sim_few, sim_test, tmp_path):
    experiment = build_experiment(
        "depression", sim_few, sim_test, epochs=ADAPTABLE_EPOCHS, original=sim_few
    )
    figures, progress_events = measure_figures(experiment, tmp_path), []
    assert list(figures) == list_row_names(
        "other sectors", "adapted, other sectors", "all sectors", "original", "adapted, original"
    )
    assert measure_figures(experiment, tmp_path, on_progress=progress_events.append) == figures
    assert not progress_events


def test_concurrent_experiments_train_their_shared_model_once(sim_few, sim_test, tmp_path):
    experiments = [
        build_experiment(name, sim_few, sim_test, held_out_class="tank", epochs=ADAPTABLE_EPOCHS)
        for name in ("unknowns", "new-class")
    ]
    with ThreadPoolExecutor() as executor:
        unknowns, new_class = executor.map(measure_figures, experiments, [tmp_path] * 2)
    assert new_class["other classes, accuracy"] == unknowns["known, accuracy"]
    assert list(new_class["finetuned, new class, accuracy"]) == [1, 4, 16]
    store = ModelStore(tmp_path / "models")
    parent, finetuned = sorted((path.name for path in store.root.glob("[!.]*")), key=len)
    assert store.list_versions(parent) == [1]
    assert "tank" in store.open_model(finetuned).manifest.classes

    experiment = build_experiment(
        "adapt-unknowns", sim_few, sim_test, held_out_class="tank", epochs=ADAPTABLE_EPOCHS
    )
    figures = measure_figures(experiment, tmp_path)
    assert figures["unknown, labelled"] == unknowns["unknown, labelled"]
    assert list(figures) == [*unknowns, *(f"adapted, {name}" for name in unknowns)]
