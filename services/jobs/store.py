"""Jobs in Redis: every query and every state transition.

RQ takes up to 15 minutes to detect a dead worker, and lets a retry overlap the previous attempt.
Each running attempt therefore has a short lease, and only a lease holder may update the job.
"""

import re
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Final, get_args

import msgspec
from redis.client import Pipeline

from rangeline.services.api.job_records import CurvePoint, Job, JobState, LogLine, to_request_fields
from rangeline.services.jobs.task_queue import TaskName, TaskQueue
from rangeline.services.jobs.transaction import (
    COUNTERS_KEY,
    CURVE_PREFIX,
    DOCUMENT_PREFIX,
    LEASES_KEY,
    LOG_PREFIX,
    STATE_INDEX_PREFIX,
    JobDocument,
    JobTransaction,
    get_job_id,
)
from rangeline.services.runtime.redis_client import connect_redis
from rangeline.shared.errors import (
    ConflictError,
    InvalidInputError,
    NotFoundError,
    OverloadedError,
)
from rangeline.shared.settings import Settings
from rangeline.training.requests import Progress, Request
from rangeline.training.search.records import TrialRecord

STATES: Final[tuple[JobState, ...]] = get_args(JobState)
ACTIVE_STATES, TERMINAL_STATES = STATES[:2], STATES[2:]
LEASE_DURATION_S: Final = 15
MAX_CRASHES: Final = 3
"""A job fails after this many crashes per concurrent attempt without a new epoch or trial."""


class LeaseLost(BaseException):
    """The job has ended, or the attempt's lease has been released.

    It derives from `BaseException` so that no `except Exception` in the training code catches it.
    """


class JobStore:
    def __init__(self, settings: Settings) -> None:
        self.redis: Any = connect_redis(settings)
        self.queue = TaskQueue(self.redis)
        self._settings = settings

    # Queries

    def get_job(self, job_id: str, *, with_curve: bool = False) -> Job:
        job = self.read_document(job_id).job
        if not with_curve:
            return job
        values = self.redis.hvals(CURVE_PREFIX + job_id)
        points = [msgspec.json.decode(value, type=CurvePoint) for value in values]
        curve = tuple(sorted(points, key=lambda point: point.number))
        return msgspec.structs.replace(job, curve=curve)

    def list_jobs(self, states: Sequence[JobState], limit: int) -> list[Job]:
        """Return up to `limit` jobs that are in one of `states`, newest first."""
        job_ids = [job_id for _, job_id in self._list_job_ids(states, limit, newest_first=True)]
        values = self.redis.mget([DOCUMENT_PREFIX + job_id for job_id in job_ids])
        return [msgspec.json.decode(value, type=JobDocument).job for value in values if value]

    def read_log(self, job_id: str, after: str = "") -> list[LogLine]:
        """Return the job's log lines that follow the cursor `after`, or all if it is empty."""
        if not re.fullmatch(r"([0-9]{1,15}-[0-9]{1,15})?", after):
            raise InvalidInputError(
                f"after={after!r:.40} is not a cursor. Pass the cursor of a log line, or omit it."
            )
        entries = self.redis.xrange(LOG_PREFIX + job_id, f"({after}" if after else "-")
        return [
            LogLine(
                cursor=cursor.decode(),
                time=datetime.fromtimestamp(int(cursor.split(b"-")[0]) / 1000, UTC),
                text=fields[b"text"].decode(),
            )
            for cursor, fields in entries
        ]

    def get_report_path(self, job_id: str) -> Path:
        return self._settings.home_directory / "reports" / f"{job_id}.html"

    def get_csv_path(self, job_id: str) -> Path:
        return self.get_report_path(job_id).with_suffix(".csv")

    def count_jobs(self) -> dict[JobState, int]:
        with self.redis.pipeline() as pipeline:
            for state in STATES:
                pipeline.zcard(STATE_INDEX_PREFIX + state)
            return dict(zip(STATES, pipeline.execute(), strict=True))

    def read_counters(self) -> dict[str, float]:
        """Return the cumulative counters behind the job metrics, by name."""
        return {
            name.decode(): float(value) for name, value in self.redis.hgetall(COUNTERS_KEY).items()
        }

    def read_document(self, job_id: str, pipeline: Pipeline | None = None) -> JobDocument:
        encoded: Any = (pipeline or self.redis).get(DOCUMENT_PREFIX + job_id)
        if encoded is None:
            raise NotFoundError(
                f"there is no job {job_id[:40]!r}. `rangeline jobs list` shows the job ids."
            )
        return msgspec.json.decode(encoded, type=JobDocument)

    # Transitions that a client requests

    def submit_job(self, request: Request) -> Job:
        """Create a job for `request`, and enqueue its first attempt."""
        self._ensure_capacity()
        job = Job(
            id=secrets.token_hex(6),
            state="queued",
            submit_time=datetime.now(UTC),
            **to_request_fields(request),
        )
        with self.redis.pipeline() as pipeline:
            transaction = JobTransaction(JobDocument(job), pipeline, self.queue)
            transaction.enqueue_attempt()
            transaction.append_log("Queued.")
            transaction.save_document()
            pipeline.execute()
        return job

    def cancel_job(self, job_id: str) -> Job:
        """Cancel the job. A worker that is running it stops at its next lease renewal."""
        self._update_job(job_id, lambda transaction: transaction.end_job("cancelled"))
        if (job := self.read_document(job_id).job).state != "cancelled":
            raise ConflictError(f"job {job_id} has already {job.state}, so it cannot be cancelled.")
        return job

    # Leases

    def claim_attempt(self, attempt_id: str, worker: str) -> bool:
        """Lease a dequeued attempt to `worker`. Return False if it was cancelled or replaced."""
        lease = {attempt_id: self._read_redis_time_s() + LEASE_DURATION_S}

        def apply_claim(transaction: JobTransaction) -> bool:
            if attempt_id not in transaction.queued_attempts:
                return False
            transaction.queued_attempts.remove(attempt_id)
            transaction.running_attempts[attempt_id] = worker
            transaction.pipeline.zadd(LEASES_KEY, lease)
            transaction.update_job(attempts=transaction.job.attempts + 1)
            transaction.append_log(f"Claimed by worker {worker}.")
            if transaction.job.start_time is None:
                transaction.record_first_start()
            return True

        try:
            return self._update_job(get_job_id(attempt_id), apply_claim)
        except NotFoundError:
            return False

    def renew_lease(self, attempt_id: str) -> bool:
        """Extend the attempt's lease. Return False if the lease is lost or the job has ended."""
        self.redis.zadd(
            LEASES_KEY, {attempt_id: self._read_redis_time_s() + LEASE_DURATION_S}, xx=True
        )
        try:
            document = self.read_document(get_job_id(attempt_id))
        except NotFoundError:
            return False
        return attempt_id in document.running_attempts and not document.job.has_ended

    def release_attempt(self, attempt_id: str, crash_reason: str | None) -> None:
        """End the attempt and its lease, and requeue an unfinished job at the front. Idempotent.

        A `crash_reason` counts towards `MAX_CRASHES`, at which the job fails instead.
        """

        def apply_release(transaction: JobTransaction) -> None:
            if attempt_id in transaction.queued_attempts:  # dequeued, but never claimed
                transaction.queued_attempts.remove(attempt_id)
                transaction.enqueue_attempt(at_front=True)
            elif transaction.running_attempts.pop(attempt_id, None):
                if crash_reason and not transaction.job.has_ended:
                    _record_crash(transaction, crash_reason)
                self._enqueue_next_task(transaction)

        with suppress(NotFoundError):
            self._update_job(get_job_id(attempt_id), apply_release)
        self.queue.delete_task(attempt_id)
        self.redis.zrem(LEASES_KEY, attempt_id)

    def recover_expired_leases(self) -> None:
        """Release each attempt whose lease has expired. Processes may call this concurrently."""
        now_s = self._read_redis_time_s()
        # A worker can die between dequeuing and claiming, so that interval has a lease too.
        if dequeued_ids := self.queue.list_dequeued_task_ids():
            self.redis.zadd(
                LEASES_KEY, dict.fromkeys(dequeued_ids, now_s + LEASE_DURATION_S), nx=True
            )
        for attempt_id in self.redis.zrangebyscore(LEASES_KEY, 0, now_s):
            crash_reason = f"its worker sent no heartbeat for {LEASE_DURATION_S} s"
            self.release_attempt(attempt_id.decode(), crash_reason)

    # Updates by a running attempt. Each raises `LeaseLost` unless `attempt_id` holds its lease.

    def finish_job(self, attempt_id: str, **fields: object) -> None:
        """Mark the job as succeeded, and set `fields` in its record."""
        self._update_leased_job(
            attempt_id, lambda transaction: transaction.end_job("succeeded", **fields)
        )

    def fail_job(self, attempt_id: str, reason: str) -> None:
        self._update_leased_job(attempt_id, lambda transaction: transaction.fail_job(reason))

    def append_log(self, attempt_id: str, text: str) -> None:
        self._update_leased_job(attempt_id, lambda transaction: transaction.append_log(text))

    def record_study(self, attempt_id: str, study: str) -> None:
        """Record the name of the search's Optuna study."""
        self._update_leased_job(attempt_id, lambda transaction: transaction.update_job(study=study))

    def record_progress(
        self,
        attempt_id: str,
        progress: Progress,
        log_lines: Sequence[str],
        point: CurvePoint | None,
    ) -> None:
        """Set the job's `progress`, append `log_lines`, and add `point` to its curve."""

        def apply_progress(transaction: JobTransaction) -> None:
            transaction.update_job(progress=progress)
            for line in log_lines:
                transaction.append_log(line)
            if point:
                self._add_curve_point(transaction, point)

        self._update_leased_job(attempt_id, apply_progress)

    def record_trial(self, attempt_id: str, trial: TrialRecord) -> None:
        """Add a finished `trial` to the counters, and to the job's log and curve."""

        def apply_trial(transaction: JobTransaction) -> None:
            transaction.increment_counter(f"trials:{trial.state}")
            if trial.state != "discarded":
                transaction.append_log(trial.format_status())
            if trial.is_trained:
                point = CurvePoint(number=trial.number, validation_accuracy=trial.accuracy)
                self._add_curve_point(transaction, point)

        self._update_leased_job(attempt_id, apply_trial)

    def request_search_worker(self, attempt_id: str) -> None:
        """Enqueue another attempt, unless one is queued or the search has its maximum `workers`."""

        def apply_request(transaction: JobTransaction) -> None:
            limit = transaction.job.search.workers if transaction.job.search else None
            is_below_limit = limit is None or len(transaction.running_attempts) < limit
            if is_below_limit and not transaction.queued_attempts:
                transaction.enqueue_attempt()

        self._update_leased_job(attempt_id, apply_request)

    def remove_search_worker(self, attempt_id: str) -> bool:
        """Remove the attempt unless it is the search's last one. Return whether it was removed."""

        def apply_removal(transaction: JobTransaction) -> bool:
            if has_other_attempts := len(transaction.running_attempts) > 1:
                worker = transaction.running_attempts.pop(attempt_id)
                transaction.append_log(f"Worker {worker} has no trial left to run.")
            return has_other_attempts

        return self._update_leased_job(attempt_id, apply_removal)

    # Implementation

    def _update_job[T](self, job_id: str, update: Callable[[JobTransaction], T]) -> T:
        """Apply `update` atomically. It is rerun if another process changes the job meanwhile."""

        def run_transaction(pipeline: Pipeline) -> T:
            transaction = JobTransaction(self.read_document(job_id, pipeline), pipeline, self.queue)
            pipeline.multi()
            result = update(transaction)
            transaction.save_document()
            return result

        key = DOCUMENT_PREFIX + job_id
        result: T = self.redis.transaction(run_transaction, key, value_from_callable=True)
        return result

    def _update_leased_job[T](self, attempt_id: str, update: Callable[[JobTransaction], T]) -> T:
        """Apply `update` atomically if `attempt_id` holds its lease, or else raise `LeaseLost`."""

        def update_if_leased(transaction: JobTransaction) -> T:
            if attempt_id not in transaction.running_attempts or transaction.job.has_ended:
                raise LeaseLost
            return update(transaction)

        return self._update_job(get_job_id(attempt_id), update_if_leased)

    def _add_curve_point(self, transaction: JobTransaction, point: CurvePoint) -> None:
        """Store `point`. A new point number shows progress, so it resets the crash count."""
        if not self.redis.hexists(CURVE_PREFIX + transaction.job.id, point.number):
            transaction.update_job(crashes=0)
        transaction.add_curve_point(point)

    def _enqueue_next_task(self, transaction: JobTransaction) -> None:
        """Requeue an unfinished job, or enqueue the cleanup of a cancelled or failed search."""
        job = transaction.job
        if not job.has_ended:
            transaction.append_log("Requeued to resume.")
            transaction.enqueue_attempt(at_front=True)
        elif job.study and job.state != "succeeded":
            self.queue.enqueue_task(
                TaskName.CLOSE_ORPHANED_TRIALS, job.study, transaction.pipeline, at_front=True
            )

    def _ensure_capacity(self) -> None:
        """Evict the oldest ended jobs so that one more fits in `max_jobs`, or raise."""
        counts, limit = self.count_jobs(), self._settings.max_jobs
        if sum(counts[state] for state in ACTIVE_STATES) >= limit:
            raise OverloadedError(
                f"{limit:,} jobs are unfinished. Wait, cancel some, or raise RANGELINE_MAX_JOBS."
            )
        if (excess_count := sum(counts.values()) + 1 - limit) <= 0:
            return
        for state, job_id in self._list_job_ids(TERMINAL_STATES, excess_count, newest_first=False):
            self.get_report_path(job_id).unlink(missing_ok=True)
            self.get_csv_path(job_id).unlink(missing_ok=True)
            with self.redis.pipeline() as pipeline:
                pipeline.delete(
                    DOCUMENT_PREFIX + job_id, LOG_PREFIX + job_id, CURVE_PREFIX + job_id
                )
                pipeline.zrem(STATE_INDEX_PREFIX + state, job_id).execute()

    def _list_job_ids(
        self, states: Sequence[JobState], limit: int, *, newest_first: bool
    ) -> list[tuple[JobState, str]]:
        """Return (state, id) of up to `limit` jobs in `states`, ordered by submission time."""
        with self.redis.pipeline() as pipeline:
            for state in states:
                key = STATE_INDEX_PREFIX + state
                pipeline.zrange(key, 0, limit - 1, desc=newest_first, withscores=True)
            rows = [
                (submit_time_s, state, job_id.decode())
                for state, members in zip(states, pipeline.execute(), strict=True)
                for job_id, submit_time_s in members
            ]
        return [(state, job_id) for _, state, job_id in sorted(rows, reverse=newest_first)[:limit]]

    def _read_redis_time_s(self) -> float:
        """Return Redis's Unix time. Leases use it because the hosts' clocks may differ."""
        seconds, microseconds = self.redis.time()
        return float(seconds + microseconds / 1e6)


def _record_crash(transaction: JobTransaction, reason: str) -> None:
    """Count and log a crash of a released attempt, and fail the job at the crash limit."""
    transaction.update_job(crashes=transaction.job.crashes + 1)
    transaction.append_log(f"Interrupted: {reason}.")
    # The limit scales with the attempt count, since one failed host may run many attempts.
    attempt_count = 1 + len(transaction.running_attempts) + len(transaction.queued_attempts)
    if (crash_count := transaction.job.crashes) >= MAX_CRASHES * attempt_count:
        transaction.fail_job(
            f"it crashed {crash_count} times without progress. Last crash: {reason}."
        )
