"""Jobs whose processes are killed, stopped and cancelled."""

import re
import signal
import threading
import time
from contextlib import ExitStack

import pytest

from rangeline.services.jobs.store import MAX_CRASHES, JobStore
from rangeline.services.jobs.worker import JobWorker
from rangeline.services.jobs.worker_registry import list_live_workers
from rangeline.services.runtime.redis_client import connect_redis
from rangeline.shared.errors import ConflictError
from support.harness import (
    create_client,
    create_settings,
    run_cli_json,
    run_local_redis,
    run_process,
    run_service,
    wait_until,
)
from support.jobs import get_job_process, has_exited, run_job_worker, scrape_job_metric

ENDLESS_RECIPE = {"epochs": 1_000_000}


def count_epochs(jobs, job):
    return len(jobs.show(job.id).curve)


def wait_for_more_epochs(jobs, job):
    initial_count = count_epochs(jobs, job)
    wait_until(lambda: count_epochs(jobs, job) >= initial_count + 2, timeout_s=120)


def test_training_resumes_after_kills_and_a_graceful_stop(settings, jobs, store, data_directory):
    job = jobs.train(
        "rlat", data=data_directory, name="resumed", recipe={"epochs": 120, "refit": 0}
    )
    with ExitStack() as workers:
        worker = workers.enter_context(run_job_worker(settings))
        for attempt, fault in enumerate(("child", "worker", "child worker", "stop"), 2):
            wait_for_more_epochs(jobs, job)
            child = get_job_process(worker)
            if "child" in fault:
                child.suspend()  # so that the worker cannot observe its exit
            if "worker" in fault:
                worker.kill()
            if "child" in fault:
                child.kill()
            if fault == "stop":
                worker.terminate()
                assert worker.wait(20) == 0
            wait_until(lambda child=child: has_exited(child.pid))
            if fault != "child":
                worker = workers.enter_context(run_job_worker(settings))
            wait_until(lambda attempt=attempt: jobs.show(job.id).attempts == attempt, timeout_s=60)
        record = jobs.wait(job.id)
        wait_until(lambda: not list(settings.runs_directory.glob("jobs/*")))

    assert (record.model, store.list_versions("resumed"), record.attempts) == ("resumed@1", [1], 5)
    assert record.curve[-1].number == 120
    log = [line.text for line in jobs.logs(job.id)]
    assert sum(line.startswith("Training, resumed after epoch") for line in log) == 4
    assert sum(line.startswith("Interrupted") for line in log) == 3  # a stop is not a crash


def test_repeated_crashes_fail_the_job_with_the_reason(settings, jobs, store, data_directory):
    with run_job_worker(settings) as worker:
        job = jobs.train("rlat", data=data_directory, name="crashing", recipe=ENDLESS_RECIPE)
        for _ in range(MAX_CRASHES):
            child = get_job_process(worker)
            child.kill()
            wait_until(lambda child=child: not child.is_running())
        with pytest.raises(ConflictError, match=r"crashed 3 times.*signal 9.*memory"):
            jobs.wait(job.id)
        assert worker.poll() is None
    assert store.list_versions("crashing") == []


def test_unexpected_error_counts_as_a_crash_and_leaves_no_rq_keys(
    settings, jobs, data_directory, capfd, tmp_path, monkeypatch
):
    (tmp_path / "torch.py").write_text("raise RuntimeError('broken installation')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    job_store = JobStore(settings)
    with run_job_worker(settings):
        job = jobs.train("rlat", data=data_directory, name="broken")
        with pytest.raises(ConflictError, match=r"crashed 3 times.*RuntimeError: broken"):
            jobs.wait(job.id)
        wait_until(lambda: not job_store.redis.keys(f"rq:*{job.id}*"), timeout_s=30)  # < key TTL
    assert "Traceback" not in capfd.readouterr().err


def test_signal_received_by_another_thread_interrupts_the_wait_for_the_child(settings):
    """Under load, the metrics thread can receive the SIGALRM that triggers lease renewal."""

    def raise_timeout(*_):
        raise TimeoutError

    worker, previous_handler = JobWorker(settings), signal.signal(signal.SIGUSR1, raise_timeout)
    with run_process(["sleep", "30"], settings) as child:
        worker._horse_pid = child.pid
        threading.Timer(0.2, signal.raise_signal, [signal.SIGUSR1]).start()
        with pytest.raises(TimeoutError):
            worker.wait_for_horse()
        assert not has_exited(child.pid)
    signal.signal(signal.SIGUSR1, previous_handler)


def test_idle_worker_starts_a_job_promptly_and_cancellation_kills_it(
    settings, jobs, store, data_directory, monkeypatch, capfd
):
    monkeypatch.setenv("OMP_DISPLAY_ENV", "verbose")
    with run_job_worker(settings) as worker:
        with connect_redis(settings) as redis:
            redis.delete(*redis.keys("rq:worker*"))  # as if they expired during a suspend
            time.sleep(17)  # longer than every timeout of the worker's Redis connection
            assert [entry.pid for entry in list_live_workers(redis)] == [worker.pid]
        job = jobs.train("rlat", data=data_directory, name="cancelled", recipe=ENDLESS_RECIPE)
        queued_job = jobs.train("rlat", data=data_directory, name="queued", recipe=ENDLESS_RECIPE)
        wait_for_more_epochs(jobs, job)
        record, child = jobs.show(job.id), get_job_process(worker)
        assert (record.start_time - record.submit_time).total_seconds() < 4
        assert record.workers[0].endswith(f":{worker.pid}")
        assert child.nice() > 0
        assert set(re.findall(r"GOMP_SPINCOUNT = '(\w+)'", capfd.readouterr().err)) == {"0"}
        gauges = scrape_job_metric(settings, "worker")
        assert gauges["rangeline_worker_busy",] == 1
        assert gauges["rangeline_training_loss",] > 0
        assert 0 < gauges["rangeline_training_progress_ratio",] < 1
        assert 0 <= gauges["rangeline_training_validation_accuracy_ratio",] <= 1

        assert run_cli_json(settings, "jobs", "cancel", queued_job.id)[0]["state"] == "cancelled"
        assert jobs.cancel(job.id).state == "cancelled"
        wait_until(lambda: has_exited(child.pid), timeout_s=5)
        wait_until(lambda: scrape_job_metric(settings, "worker")["rangeline_worker_busy",] == 0)
        worker.terminate()
        assert worker.wait(20) == 0
    assert jobs.cancel(job.id).attempts == 1
    assert jobs.show(queued_job.id).attempts == 0
    assert store.list_names().count("cancelled") == 0


def test_training_continues_through_a_redis_restart(tmp_path, data_directory):
    settings = create_settings(tmp_path, job_niceness=1)
    with ExitStack() as stack:
        _, redis = stack.enter_context(run_local_redis(settings))
        stack.enter_context(run_service("jobs", settings))
        worker = stack.enter_context(run_job_worker(settings))
        jobs = stack.enter_context(create_client(settings)).jobs
        job = jobs.train("rlat", data=data_directory, name="outage", recipe=ENDLESS_RECIPE)
        wait_for_more_epochs(jobs, job)
        child = get_job_process(worker)
        redis.kill()
        redis.wait()
        time.sleep(2)  # long enough for both of the worker's processes to see the outage
        with run_local_redis(settings):
            wait_for_more_epochs(jobs, job)
            assert not has_exited(child.pid)
        worker.terminate()  # while Redis is stopped again
        assert worker.wait(30) == 0
