"""Single-process searches on a few simulated chips."""

import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path
from typing import override

import pytest
from msgspec import to_builtins
from msgspec.structs import replace

from rangeline.costmodel import preset
from rangeline.shared.errors import InvalidInputError
from rangeline.shared.models import ModelStore
from rangeline.shared.settings import Settings
from rangeline.training.reports import render_search_report
from rangeline.training.requests import Budget, SearchRequest
from rangeline.training.search import runner
from rangeline.training.search.records import SearchCallback
from rangeline.training.search.space import get_parameter_value
from rangeline.training.search.storage import StudyStorage
from rangeline.training.trainer import resources
from support.harness import create_settings, run_process, wait_until

FAST_SPACE = {"batch_size": {"low": 8}}


class SearchHarness:
    """Runs searches on the chips in `data`, with a model store and study database in `home`."""

    def __init__(self, home, data):
        self.settings, self.data = Settings(home=str(home)), str(data)
        self.store = ModelStore(self.settings.models_directory)
        self.storage = StudyStorage(self.settings)

    def build_request(self, architecture="rlat", epochs=1, **fields):
        fields = {"name": "searched", "space": FAST_SPACE} | fields
        recipe = {"epochs": epochs, "refit": 0}
        return SearchRequest(architecture=architecture, data=self.data, recipe=recipe, **fields)

    def run_search(self, request, callback=None):
        return runner.run_search(request, self.storage, self.store, callback)

    def run_trials(self, request):
        """Return the trials that end, and stop before the export, which is the slowest step."""

        class RecordingCallback(SearchCallback):
            @override
            def on_trial_ended(self, trial):
                ended_trials.append(trial)

            @override
            def on_progress(self, progress):
                if progress.stage == "calibrating":
                    raise StopIteration

        ended_trials = []
        with suppress(StopIteration):
            self.run_search(request, RecordingCallback())
        return ended_trials


@pytest.fixture
def harness(tmp_path, sim_directory):
    return SearchHarness(tmp_path, sim_directory / "few")


@pytest.fixture(scope="module")
def finished_search(tmp_path_factory, sim_directory):
    harness = SearchHarness(tmp_path_factory.mktemp("search"), sim_directory / "few")
    request = harness.build_request(epochs=9, trials=6)
    return harness, request, harness.run_search(request)


def test_search_starts_with_base_recipe_prunes_and_stores_best_trial(finished_search):
    _, _, result = finished_search
    first, stored = result.trials[0], result.summary.stored
    assert first.parameters == {
        key: get_parameter_value(result.config.base, key) for key in first.parameters
    }
    assert (len(first.parameters), first.state, first.epochs) == (7, "complete", 9)
    assert {trial.epochs for trial in result.trials if trial.state == "pruned"} & {1, 3}
    assert stored.accuracy == max(
        trial.accuracy for trial in result.trials if trial.state == "complete"
    )
    assert stored.parameters.items() <= result.model.manifest.provenance.recipe.items()


def test_report_shows_history_importance_and_front(finished_search):
    _, _, result = finished_search
    assert sum(result.importances.values()) == pytest.approx(1)
    assert render_search_report(result).count("data:image/svg+xml") == 3


def test_study_opens_in_optuna_dashboard(finished_search, tmp_path):
    harness, _, result = finished_search
    port = create_settings(tmp_path).port
    command = [Path(sys.executable).with_name("optuna-dashboard"), harness.storage.address]

    def fetch_study():
        with suppress(OSError):
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/api/studies/1").read().decode()

    with run_process([*command, f"--port={port}"], harness.settings, stderr=subprocess.DEVNULL):
        response = wait_until(fetch_study)
    assert result.summary.study in response
    assert "learning_rate" in response


def test_finished_search_adds_no_trial_until_extended(finished_search):
    harness, request, result = finished_search
    repeated = harness.run_search(request)
    assert (repeated.trials, repeated.model.ref) == (result.trials, "searched@1")
    with pytest.raises(InvalidInputError, match="trial 99: it is not a complete trial"):
        harness.run_search(replace(request, store_trial=99))
    assert [trial.number for trial in harness.run_trials(replace(request, trials=7))] == [6]
    assert harness.run_trials(replace(request, trials=1, recipe={"epochs": 1}))[0].number == 0


def test_interrupted_trial_is_retried_once_from_its_checkpoint(harness):
    request, reported_epochs = harness.build_request(epochs=3, trials=1), []

    class InterruptingCallback(SearchCallback):
        @override
        def on_progress(self, progress):
            if progress.validation_accuracy is not None:
                raise KeyboardInterrupt

        @override
        def on_study_opened(self, study):
            self.study_name = study

    for number in range(2):
        with pytest.raises(KeyboardInterrupt):
            harness.run_search(request, callback := InterruptingCallback())
        study = harness.storage.load_study(callback.study_name)
        reported_epochs += study.optuna_study.trials[number].intermediate_values
        assert not study.get_running_trials()
    harness.run_trials(request)
    first, second, third = study.get_finished_trials()
    assert (first.state, second.state, third.state) == ("interrupted", "interrupted", "complete")
    assert first.parameters == second.parameters != third.parameters
    assert reported_epochs == [1, 2]


def test_over_budget_network_is_not_built_and_base_recipe_is_reused(harness, monkeypatch):
    fit_network, built_settings = runner.trainer.fit_network, set()

    def record_and_fit(architecture, *args, **options):
        built_settings.add(architecture.settings)
        return fit_network(architecture, *args, **options)

    monkeypatch.setattr(runner.trainer, "fit_network", record_and_fit)
    space = FAST_SPACE | {"depth": {"high": 0.5}, "width": {"high": 0.6}, "resolution": 32}
    fields = {"search_architecture": True, "budget": Budget(size_mb=0.3), "space": space}
    *discarded, trained = harness.run_trials(
        harness.build_request("efficientnet-b0", trials=1, **fields)
    )
    assert discarded[0].parameters["width"] == 0.6
    assert all(trial.price.size_mb > 0.3 and "budget" in trial.reason for trial in discarded)
    assert (trained.state, len(built_settings)) == ("complete", 1)
    assert trained.price.size_mb <= 0.3
    assert trained.parameters["initialization"] == "default"


def test_infeasible_budget_error_names_the_limit(harness, monkeypatch):
    monkeypatch.setattr(runner, "MAX_CONSECUTIVE_DISCARDS", 3)
    with pytest.raises(InvalidInputError, match=r"3 discarded.*latency_ms is .* budget of 1e-09"):
        harness.run_search(
            harness.build_request(search_architecture=True, budget=Budget(latency_ms=1e-9))
        )
    with pytest.raises(InvalidInputError, match="1 discarded"):
        harness.run_search(harness.build_request(budget=Budget(latency_ms=1e-9)))


def test_zero_power_accelerator_meets_any_energy_budget(harness):
    power = dict.fromkeys(to_builtins(preset("eyeriss").power), 0)
    fields = {"accelerator": {"base": "eyeriss", "power": power}, "budget": Budget(energy_mj=1)}
    trials = harness.run_trials(harness.build_request(trials=1, **fields))
    assert [trial.state for trial in trials] == ["complete"]


def test_network_too_large_for_memory_is_discarded(harness, monkeypatch):
    monkeypatch.setattr(resources, "get_available_bytes", lambda: 200 << 20)
    monkeypatch.setattr(runner, "MAX_CONSECUTIVE_DISCARDS", 2)
    for width, reason in (1, "does not fit in memory"), (5, "under 2 GiB"):
        space = {"blocks": 4, "block": "basic", "groups": 1, "width": width}
        with pytest.raises(InvalidInputError, match=f"2 discarded.*{reason}"):
            harness.run_search(
                harness.build_request("resnet18", search_architecture=True, space=space)
            )


def test_diverged_trial_is_counted_and_exhausted_space_ends_search(harness, monkeypatch):
    monkeypatch.setattr(runner, "MAX_CONSECUTIVE_DISCARDS", 8)
    space = {"batch_size": 2, "weight_decay": 10, "initialization": "default", "optimizer": "sgd"}
    space |= {"schedule": "constant", "preprocessing": "none", "learning_rate": [0.001, 1e6]}
    trials = harness.run_trials(harness.build_request(trials=5, space=space))
    assert [trial.state for trial in trials if trial.is_trained] == ["complete", "failed"]
    assert "repeats" in trials[-1].reason


def test_multi_objective_search_matches_optuna_front_and_never_prunes(harness):
    space = FAST_SPACE | {"embedding": [64, 128], "blocks": 1, "depth": 2}
    fields = {"search_architecture": True, "front": "latency", "space": space}
    result = harness.run_search(harness.build_request(epochs=2, trials=4, store_trial=1, **fields))
    assert {trial.state for trial in result.trials} == {"complete"}
    optuna_front = harness.storage.load_study(result.summary.study).optuna_study.best_trials
    assert {(trial.accuracy, trial.price.latency_ms) for trial in result.summary.front} == {
        tuple(trial.values) for trial in optuna_front
    }
    assert result.model.manifest.provenance.run.endswith("/1")
