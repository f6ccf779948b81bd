"""Queued calibration, fine-tuning and adaptation."""

import json
import shutil

import pytest

from rangeline.shared.errors import InvalidInputError, NotFoundError
from rangeline.shared.models.recognizer import validate_model
from support.harness import build_environment, run_cli_in_process
from support.jobs import run_job_worker


@pytest.fixture
def run_command(settings, monkeypatch):
    for name, value in build_environment(settings).items():
        monkeypatch.setenv(name, value)
    return lambda *arguments: run_cli_in_process(settings.home, *arguments).stdout


def test_jobs_derive_from_the_version_that_was_live_at_submission(
    settings, jobs, store, sim_store, data_directory, run_command
):
    for version in "1", "2":
        shutil.copytree(sim_store.root / "rlat" / "1", store.root / "parent" / version)
    options = "--data", data_directory, "--steps", 1, "--queue", "--json"
    submitted = [
        jobs.calibrate("parent", data=data_directory, false_rejection_rate=0.25).id,
        jobs.finetune("parent", data=data_directory, name="tuned", steps=1, seed=3).id,
        json.loads(run_command("adapt", "parent", *options))["job"],
    ]
    store.promote_model("parent@2", validate_model)
    with run_job_worker(settings):
        calibration, finetuning, adaptation = finished = [*map(jobs.wait, submitted)]

    assert [(job.kind, job.model, job.provenance.parent) for job in finished] == [
        ("calibration", "parent@3", "parent@1"),
        ("finetuning", "tuned@1", "parent@1"),
        ("adaptation", "parent@4", "parent@1"),
    ]
    assert store.get_live_version("parent") == 2
    assert calibration.result["calibration"]["rejected_fraction"] == 0.25
    assert (finetuning.result["seed"], adaptation.result["chips"]) == (3, 24)
    assert "25.0% of them get no label" in run_command("jobs", "show", calibration.id)
    assert "promote parent@4" in run_command("jobs", "show", adaptation.id)
    assert "parent@1" in run_command("models", "show", "tuned")


def test_invalid_requests_are_not_queued(jobs, data_directory, run_command):
    with pytest.raises(NotFoundError, match="no model named 'absent'"):
        jobs.adapt("absent", data=data_directory)
    with pytest.raises(InvalidInputError, match="name"):
        jobs.calibrate("absent", data=data_directory, name="../outside")
    with pytest.raises(InvalidInputError, match="steps"):
        run_command("finetune", "absent", "--data", data_directory, "--steps", 0, "--queue")
    assert not jobs.list("queued")
