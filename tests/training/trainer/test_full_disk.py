"""Training, searches and experiments on a real file system that runs out of space."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from rangeline.shared.errors import UnavailableError
from rangeline.shared.models import ModelStore
from rangeline.training import experiments
from rangeline.training.architectures import ARCHITECTURES
from rangeline.training.data import load_dataset
from rangeline.training.experiments.plot import plot_experiment
from rangeline.training.experiments.runner import execute_run
from rangeline.training.requests import SearchRequest, TrainingRequest
from rangeline.training.search.records import SearchCallback
from rangeline.training.search.runner import run_search
from rangeline.training.search.storage import StudyStorage
from rangeline.training.simulator import write_simulated_set
from rangeline.training.trainer import fit_network, publish_network, train_model
from support.harness import create_settings
from support.small_disk import mount_small_disk

NO_SPACE = "No space left on device"


@pytest.fixture
def disk(tmp_path):
    with mount_small_disk(tmp_path / "disk", 32) as small_disk:
        yield small_disk


@pytest.fixture
def training_request(sim_few):
    recipe = {"epochs": 3, "refit": 0.4}
    return TrainingRequest(architecture="rlat", data=str(sim_few.root), name="m", recipe=recipe)


def list_files(disk):
    return sorted(p.name for p in disk.root.rglob("*") if p.is_file() and p.name != "filler")


def test_training_continues_when_a_checkpoint_cannot_be_written(
    disk, training_request, empty_store
):
    notes = []

    def fill_disk_after_first_epoch(progress):
        notes.append(progress.note)
        if (progress.stage, progress.epoch) == ("training", 1):
            disk.fill()

    run_directory = disk.root / "run"
    model = train_model(
        training_request,
        empty_store,
        run_directory=run_directory,
        on_progress=fill_disk_after_first_epoch,
    )
    assert model.ref == "m@1"
    assert sum(NO_SPACE in note for note in notes) == 2  # Once for each stage.
    assert list_files(disk) == ["run-id", "training.safetensors"]

    epochs = []
    architecture = ARCHITECTURES["rlat"].apply_recipe_overrides(training_request.recipe)
    data = load_dataset(Path(training_request.data))
    fit_network(
        architecture,
        data,
        run_directory=run_directory,
        on_progress=lambda p: epochs.append(p.epoch),
    )
    assert epochs[0] == 1


def test_publishing_waits_for_disk_space(disk, sim_few, monkeypatch):
    monkeypatch.setattr("rangeline.training.export.publishing._PUBLISH_RETRY_INTERVAL_S", 0.01)
    fitted = fit_network(ARCHITECTURES["rlat"].apply_recipe_overrides({"epochs": 1}), sim_few)
    store = ModelStore(disk.root / "models")
    disk.fill()
    with pytest.raises(UnavailableError, match=NO_SPACE):
        publish_network(replace(fitted, cpu_seconds=0), "m", store)

    def free_disk_after_warning(progress):
        if NO_SPACE in progress.note:
            disk.free()

    model = publish_network(
        replace(fitted, cpu_seconds=60), "m", store, on_progress=free_disk_after_warning
    )
    assert model.ref == "m@1"


def test_training_does_not_start_on_a_full_disk(disk, training_request, empty_store):
    disk.fill()
    with pytest.raises(UnavailableError, match=f"run-id: {NO_SPACE}"):
        train_model(training_request, empty_store, run_directory=disk.root / "run")
    assert list_files(disk) == []


def test_a_search_reports_a_full_disk_and_resumes(disk, sim_few, empty_store):
    settings = create_settings(disk.root)
    request = SearchRequest(
        architecture="rlat", data=str(sim_few.root), name="m", recipe={"epochs": 2}, trials=1
    )
    disk.fill()
    with pytest.raises(UnavailableError, match="disk is full"):
        StudyStorage(settings)
    disk.free()

    def fill_disk_during_trial(progress):
        if progress.validation_accuracy is not None:
            disk.fill()

    with pytest.raises(UnavailableError, match="disk is full"):
        run_search(
            request, StudyStorage(settings), empty_store, SearchCallback(fill_disk_during_trial)
        )
    disk.free()
    summary = run_search(request, StudyStorage(settings), empty_store).summary
    assert summary.trials == {"interrupted": 1, "complete": 1}
    assert tuple(summary.class_metrics) == sim_few.classes


def test_an_experiment_stops_on_a_full_disk_and_keeps_its_report(disk, sim_few):
    study = experiments.find_experiment("comparison").filter_runs(["lstm"])
    inputs = experiments.InputDatasets(training=sim_few, test=sim_few)
    experiment = experiments.prepare_experiment(study, inputs, overrides={"epochs": 1})
    run_results = [experiments.RunResult(error="diverged")]
    files = {
        path: path.read_bytes()
        for path in experiments.write_experiment_report(experiment, run_results, disk.root)
    }
    disk.fill()
    with pytest.raises(UnavailableError, match=NO_SPACE):
        execute_run(study.runs[0], experiment, disk.root / "runs")
    with pytest.raises(UnavailableError, match=NO_SPACE):
        experiments.write_experiment_report(experiment, run_results, disk.root)
    with pytest.raises(UnavailableError, match=NO_SPACE):
        plot_experiment(experiment, run_results, disk.root / "comparison.png")
    assert {path: path.read_bytes() for path in files} == files
    shutil.rmtree(disk.root / "runs" / "locks")
    assert list_files(disk) == ["comparison.md", "comparison.png"]


def test_the_simulator_leaves_no_truncated_chip(disk):
    disk.fill()
    with pytest.raises(UnavailableError, match=NO_SPACE):
        write_simulated_set(disk.root / "chips", chips_per_vehicle=1, depression_deg=17, seed=0)
    assert list_files(disk) == []
