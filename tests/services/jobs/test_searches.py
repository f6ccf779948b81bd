"""Search jobs on one or more workers."""

import sqlite3
from contextlib import ExitStack, closing

import psutil
import pytest
from msgspec.structs import replace

from rangeline.training.search.storage import StudyStorage
from support.harness import create_settings, run_cli, run_cli_json, wait_until
from support.jobs import get_job_process, has_exited, run_job_worker, scrape_job_metric
from support.postgres import run_postgres_server


def wait_for_study(settings, jobs, job):
    return StudyStorage(settings).load_study(
        wait_until(lambda: jobs.show(job).study, timeout_s=120)
    )


def has_sqlite_lock(path):
    """Return whether another connection holds any lock on the database, even a read lock."""
    with closing(sqlite3.connect(path, timeout=0)) as connection:
        try:
            connection.execute("BEGIN EXCLUSIVE")
        except sqlite3.OperationalError:
            return True
    return False


def suspend_outside_transaction(child, study):
    """Suspend `child` if it is running a trial and holds no database lock; return whether it was.

    A process suspended in a transaction would block the other workers, unlike a dead process.
    """
    child.suspend()
    wait_until(lambda: child.status() == psutil.STATUS_STOPPED)
    database_path = study.directory.with_name("studies.db")
    is_locked = database_path.exists() and has_sqlite_lock(database_path)
    with study.acquire_lock("trials", wait=False) as is_free:
        if is_free and not is_locked and study.get_running_trials():
            return True
    child.resume()
    return False


def count_finished_trials(settings):
    samples = scrape_job_metric(settings, "jobs")
    return sum(
        samples["rangeline_trials_total", state] for state in ("complete", "pruned", "failed")
    )


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_search_on_two_workers_survives_a_kill(
    settings, jobs, store, data_directory, tmp_path, database
):
    space = tmp_path / "space.toml"
    space.write_bytes(b"\xef\xbb\xbfbatch_size = { low = 8 }\r\nlearning_rate.high = 0.01\r\n")
    initial_trial_count = count_finished_trials(settings)
    with ExitStack() as stack:
        if database == "postgres":
            url = stack.enter_context(run_postgres_server(create_settings(tmp_path).port))
            settings = replace(settings, study_url=url)
        first_worker = stack.enter_context(run_job_worker(settings))
        command = "search", "rlat", "--data", data_directory, "--name", database, "--space", space
        options = "--trials", 4, "--epochs", 8, "--no-prune", "--queue"
        job = run_cli_json(settings, *command, *options)[0]["job"]
        study = wait_for_study(settings, jobs, job)

        # Suspend the first worker in its first trial, so that the second runs all other trials.
        child = get_job_process(first_worker)
        wait_until(lambda: (progress := jobs.show(job).progress) and progress.loss)
        wait_until(lambda: suspend_outside_transaction(child, study))
        stack.enter_context(run_job_worker(settings))
        wait_until(
            lambda: sum(trial.is_trained for trial in study.get_finished_trials()) == 3,
            timeout_s=200,
        )
        [suspended_trial] = study.get_running_trials()
        child.kill()
        record = jobs.wait(job)

        trials = study.get_finished_trials()
        assert not study.get_running_trials()
    assert [trial.number for trial in trials if not trial.is_trained] == [suspended_trial.number]
    parameter_sets = [
        tuple(sorted(trial.parameters.items())) for trial in trials if trial.is_trained
    ]
    assert (
        len(parameter_sets)
        == len(set(parameter_sets))
        == count_finished_trials(settings) - initial_trial_count
        == 4
    )
    assert tuple(sorted(suspended_trial.params.items())) in parameter_sets
    assert (record.model, store.list_versions(database)) == (f"{database}@1", [1])
    assert record.result["trials"]["interrupted"] == 1
    assert "Rangeline search" in jobs.report(job)
    assert "is stored" in run_cli(settings, "jobs", "show", job).stdout


def test_cancelled_search_leaves_no_trial_running(settings, jobs, data_directory):
    with run_job_worker(settings) as worker:
        job = jobs.search("rlat", data=data_directory, name="cancelled", recipe={"epochs": 100_000})
        study, child = wait_for_study(settings, jobs, job.id), get_job_process(worker)
        wait_until(study.get_running_trials)
        jobs.cancel(job.id)
        wait_until(lambda: has_exited(child.pid), timeout_s=5)
        wait_until(lambda: not study.get_running_trials())
    assert [trial.state for trial in study.get_finished_trials()] == ["interrupted"]
