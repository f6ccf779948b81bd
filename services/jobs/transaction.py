"""The Redis keys of jobs, and an atomic update of one job. Only `JobStore` creates a transaction.

RQ carries only attempts. An attempt is one worker's execution of a job: it waits in the task
queue, and then runs under a lease. A training has one attempt at a time, and a search has one per
worker.
"""

import secrets
from datetime import UTC, datetime
from typing import Final

import msgspec
from redis.client import Pipeline

from rangeline.services.api.job_records import CurvePoint, Job, JobState
from rangeline.services.jobs.task_queue import TaskName, TaskQueue
from rangeline.services.streams import PREFIX

DOCUMENT_PREFIX: Final = PREFIX + "job:"
LOG_PREFIX: Final = PREFIX + "job-log:"
CURVE_PREFIX: Final = PREFIX + "job-curve:"
STATE_INDEX_PREFIX: Final = PREFIX + "jobs:"
"""One sorted set per state: job ids, scored by submission time."""
LEASES_KEY: Final = PREFIX + "job-leases"
"""A sorted set of attempt ids, scored by lease expiry time on Redis's clock."""
COUNTERS_KEY: Final = PREFIX + "job-tallies"
"""A hash of the counters behind the job metrics, which must survive any process restart."""

WAIT_BUCKETS_S: Final = (0.1, 0.5, 2.0, 10.0, 60.0, 300.0, 1800.0, 7200.0, 43200.0, float("inf"))
MAX_CURVE_POINTS: Final = 2000
MAX_LOG_LINES: Final = 1000
_MAX_LINE_CHARACTERS: Final = 4000


class JobDocument(msgspec.Struct):
    """The JSON value that Redis stores for a job: its public record and its attempts."""

    job: Job
    queued_attempts: list[str] = msgspec.field(default_factory=list, name="waiting")
    running_attempts: dict[str, str] = msgspec.field(default_factory=dict, name="held")
    """The worker's HOST:PID by attempt id."""


def get_job_id(attempt_id: str) -> str:
    return attempt_id.partition("-")[0]


class JobTransaction:
    """Its methods update the job in memory and add commands to `pipeline`, a Redis transaction."""

    def __init__(self, document: JobDocument, pipeline: Pipeline, queue: TaskQueue) -> None:
        self.job = document.job
        self.queued_attempts = document.queued_attempts
        self.running_attempts = document.running_attempts
        self.pipeline, self._queue = pipeline, queue

    def update_job(self, **fields: object) -> None:
        self.job = msgspec.structs.replace(self.job, **fields)

    def append_log(self, text: str) -> None:
        key, line = LOG_PREFIX + self.job.id, _sanitize_text(text)
        self.pipeline.xadd(key, {"text": line}, maxlen=MAX_LOG_LINES, approximate=False)

    def add_curve_point(self, point: CurvePoint) -> None:
        """Store `point`, retaining only the last `MAX_CURVE_POINTS` point numbers."""
        key = CURVE_PREFIX + self.job.id
        self.pipeline.hset(key, str(point.number), msgspec.json.encode(point).decode())
        self.pipeline.hdel(key, str(point.number - MAX_CURVE_POINTS))

    def increment_counter(self, name: str, amount: float = 1) -> None:
        self.pipeline.hincrbyfloat(COUNTERS_KEY, name, amount)

    def enqueue_attempt(self, *, at_front: bool = False) -> None:
        attempt_id = f"{self.job.id}-{secrets.token_hex(4)}"
        self.queued_attempts.append(attempt_id)
        self._queue.enqueue_task(
            TaskName.RUN_ATTEMPT, attempt_id, self.pipeline, task_id=attempt_id, at_front=at_front
        )

    def record_first_start(self) -> None:
        """Set the job's `start_time`, and add its queueing delay to the wait histogram."""
        now = datetime.now(UTC)
        wait_s = max((now - self.job.submit_time).total_seconds(), 0)
        self.update_job(start_time=now)
        bucket_s = next(bound for bound in WAIT_BUCKETS_S if wait_s <= bound)
        self.increment_counter(f"waited:{bucket_s}")
        self.increment_counter("waited", wait_s)

    def end_job(self, state: JobState, **fields: object) -> None:
        """Enter the terminal `state` and cancel the queued attempts, unless the job has ended."""
        if self.job.has_ended:
            return
        self._set_state(state)
        self.update_job(end_time=datetime.now(UTC), **fields)
        self.append_log(f"Failed: {self.job.error}" if self.job.error else f"{state.capitalize()}.")
        self.increment_counter(f"finished:{self.job.kind}:{state}")
        for attempt_id in self.queued_attempts:
            self._queue.cancel_task(attempt_id, self.pipeline)
        self.queued_attempts.clear()

    def fail_job(self, reason: str) -> None:
        self.end_job("failed", error=_sanitize_text(reason))

    def save_document(self) -> None:
        """Derive the job's `state` and `workers` from its running attempts, and write it."""
        if not self.job.has_ended:
            self._set_state("running" if self.running_attempts else "queued")
        self.update_job(workers=() if self.job.has_ended else tuple(self.running_attempts.values()))
        document = JobDocument(self.job, self.queued_attempts, self.running_attempts)
        self.pipeline.set(DOCUMENT_PREFIX + self.job.id, msgspec.json.encode(document))

    def _set_state(self, state: JobState) -> None:
        job = self.job
        if state != job.state:
            self.pipeline.zrem(STATE_INDEX_PREFIX + job.state, job.id)
        self.pipeline.zadd(STATE_INDEX_PREFIX + state, {job.id: job.submit_time.timestamp()})
        self.update_job(state=state)


def _sanitize_text(text: str) -> str:
    """Truncate `text` from the start, and escape the surrogates of a non-UTF-8 file name."""
    return text[-_MAX_LINE_CHARACTERS:].encode(errors="backslashreplace").decode()
