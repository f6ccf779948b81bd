"""Job transitions and lease races, driven directly because no signal can be timed to hit them."""

import json
import sys
import threading
import zlib

import pytest

from rangeline.services.jobs import tasks
from rangeline.services.jobs.progress import JobProgressReporter
from rangeline.services.jobs.store import MAX_CRASHES, JobStore, LeaseLost
from rangeline.services.jobs.tasks import LeasedModelStore
from rangeline.services.runtime.redis_config import get_local_password
from rangeline.shared.errors import InvalidInputError, OverloadedError
from rangeline.training.requests import Progress, SearchRequest, TrainingRequest
from support.harness import create_settings

REQUEST_FIELDS = {"architecture": "rlat", "data": "/chips", "name": "model"}


@pytest.fixture
def job_store(settings, tmp_path):
    """A store in a Redis database that the running service does not use."""
    url = f"redis://:{get_local_password(settings)}@127.0.0.1:{settings.redis_port}/1"
    job_store = JobStore(create_settings(tmp_path, redis_url=url, max_jobs=4))
    job_store.redis.flushdb()
    return job_store


def dequeue_attempt(job_store):
    queue = job_store.queue.rq_queue
    return queue.lmove(job_store.redis, queue.key, None)[1].decode()


def claim_next_attempt(job_store):
    attempt_id = dequeue_attempt(job_store)
    assert job_store.claim_attempt(attempt_id, "host:1")
    return attempt_id


def test_outcome_is_recorded_after_redis_accepts_writes_again(job_store, monkeypatch):
    job = job_store.submit_job(TrainingRequest(**REQUEST_FIELDS))
    recovery = threading.Timer(0.3, job_store.redis.config_set, ["min-replicas-to-write", 0])

    def finish_during_outage(*_):
        job_store.redis.config_set("min-replicas-to-write", 1)
        recovery.start()
        return {"model": "model@1"}

    monkeypatch.setattr(tasks, "JobStore", lambda _: job_store)
    monkeypatch.setattr(tasks, "_execute_job", finish_during_outage)
    tasks.run_attempt(claim_next_attempt(job_store))
    recovery.join()
    assert (job_store.get_job(job.id).state, job_store.get_job(job.id).model) == (
        "succeeded",
        "model@1",
    )


def test_rq_payload_is_json_with_the_released_function_name(job_store):
    job_store.submit_job(TrainingRequest(**REQUEST_FIELDS))
    [attempt_id] = job_store.queue.rq_queue.job_ids
    payload = json.loads(zlib.decompress(job_store.redis.hget(f"rq:job:{attempt_id}", "data")))
    assert payload == ["rangeline.services.jobs.tasks.run_ticket", None, [attempt_id], {}]


def test_released_function_names_map_to_tasks():
    assert dict(tasks.TASK_FUNCTIONS) == {
        "rangeline.services.jobs.tasks.run_ticket": tasks.run_attempt,
        "rangeline.services.jobs.tasks.close_trials": tasks.close_orphaned_trials,
    }


def test_attempt_dequeued_but_never_claimed_is_replaced(job_store, monkeypatch):
    job = job_store.submit_job(TrainingRequest(**REQUEST_FIELDS))
    lost_id = dequeue_attempt(job_store)
    job_store.recover_expired_leases()
    assert job_store.queue.rq_queue.job_ids == []  # its worker may just be slow
    monkeypatch.setattr(job_store, "_read_redis_time_s", lambda: 1e12)
    job_store.recover_expired_leases()
    assert not job_store.claim_attempt(lost_id, "late:1")
    claim_next_attempt(job_store)
    assert (job_store.get_job(job.id).state, job_store.get_job(job.id).crashes) == ("running", 0)


def test_attempt_with_expired_lease_can_neither_write_nor_publish(
    job_store, monkeypatch, tmp_path, sim_store
):
    job = job_store.submit_job(TrainingRequest(**REQUEST_FIELDS))
    expired_id = claim_next_attempt(job_store)
    monkeypatch.setattr(job_store, "_read_redis_time_s", lambda: 1e12)
    job_store.recover_expired_leases()
    job_store.recover_expired_leases()
    assert (job_store.get_job(job.id).state, len(job_store.queue.rq_queue.job_ids)) == ("queued", 1)

    model = sim_store.open_model("rlat")
    manifest, files = (
        model.manifest,
        {name: model.read_file(name) for name in model.manifest.sha256},
    )
    with pytest.raises(LeaseLost):
        JobProgressReporter(job_store, expired_id).on_progress(Progress(stage="training"))
    with pytest.raises(LeaseLost):
        LeasedModelStore(tmp_path, job_store, expired_id).publish_model("model", manifest, files)
    assert (
        LeasedModelStore(tmp_path, job_store, claim_next_attempt(job_store))
        .publish_model("model", manifest, files)
        .version
        == 1
    )


def test_only_a_new_epoch_resets_the_crash_count(job_store):
    job = job_store.submit_job(TrainingRequest(**REQUEST_FIELDS))
    for epoch in [1, 2, 3, 4] + [4] * (MAX_CRASHES - 1):
        assert job_store.get_job(job.id).state == "queued"
        attempt_id = claim_next_attempt(job_store)
        progress = Progress(stage="training", epoch=epoch, loss=1.0, validation_accuracy=0.5)
        JobProgressReporter(job_store, attempt_id).on_progress(progress)
        job_store.release_attempt(attempt_id, crash_reason="simulated crash")
    assert "simulated crash" in job_store.get_job(job.id).error
    assert job_store.queue.rq_queue.job_ids == []


def test_search_adds_workers_up_to_its_limit_and_retains_the_last(job_store):
    job = job_store.submit_job(SearchRequest(**REQUEST_FIELDS, workers=2))
    first_reporter = JobProgressReporter(job_store, claim_next_attempt(job_store))
    first_reporter.on_trials_available()
    first_reporter.on_trials_available()
    second_reporter = JobProgressReporter(job_store, claim_next_attempt(job_store))
    second_reporter.on_trials_available()
    assert job_store.queue.rq_queue.job_ids == []
    with pytest.raises(LeaseLost):
        first_reporter.on_waiting_for_trials()
    second_reporter.on_waiting_for_trials()
    assert len(job_store.get_job(job.id).workers) == 1


def test_search_survives_the_loss_of_a_host_with_many_workers(job_store):
    job, attempt_ids = job_store.submit_job(SearchRequest(**REQUEST_FIELDS)), []
    for _ in range(2 * MAX_CRASHES):
        attempt_ids.append(claim_next_attempt(job_store))
        JobProgressReporter(job_store, attempt_ids[-1]).on_trials_available()
    for attempt_id in attempt_ids:
        job_store.release_attempt(attempt_id, crash_reason="its host failed")
    assert job_store.get_job(job.id).state == "queued"


def test_missing_train_extra_fails_the_job_without_a_retry(job_store, monkeypatch):
    job = job_store.submit_job(TrainingRequest(**REQUEST_FIELDS))
    monkeypatch.setattr(tasks, "JobStore", lambda settings: job_store)
    monkeypatch.setitem(sys.modules, "rangeline.training.trainer", None)
    tasks.run_attempt(claim_next_attempt(job_store))
    assert job_store.get_job(job.id).state == "failed"
    assert "`train` extra" in job_store.get_job(job.id).error


def test_unfinished_jobs_are_never_evicted(job_store):
    queued_ids = [job_store.submit_job(TrainingRequest(**REQUEST_FIELDS)).id for _ in range(4)]
    with pytest.raises(OverloadedError, match="RANGELINE_MAX_JOBS"):
        job_store.submit_job(TrainingRequest(**REQUEST_FIELDS))
    job_store.cancel_job(queued_ids.pop(1))
    queued_ids.append(job_store.submit_job(TrainingRequest(**REQUEST_FIELDS)).id)
    assert [job.id for job in job_store.list_jobs(["queued", "cancelled"], 9)] == queued_ids[::-1]
    assert len(job_store.queue.rq_queue.job_ids) == 4


def test_log_resumes_from_a_cursor(job_store):
    job = job_store.submit_job(TrainingRequest(**REQUEST_FIELDS))
    [first_line] = job_store.read_log(job.id)
    job_store.cancel_job(job.id)
    assert [line.text for line in job_store.read_log(job.id, first_line.cursor)] == ["Cancelled."]
    with pytest.raises(InvalidInputError, match="not a cursor"):
        job_store.read_log(job.id, "+")
