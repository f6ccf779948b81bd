"""Forwards the events of a running attempt to the job store and the worker's metrics."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Final, override

import msgspec
from redis import RedisError

from rangeline.services.api.job_records import CurvePoint
from rangeline.services.jobs.metrics import WORKER_METRICS
from rangeline.services.jobs.store import JobStore, LeaseLost
from rangeline.training.requests import Progress
from rangeline.training.search.records import SearchCallback, TrialRecord

_OUTAGE_BACKOFF_S: Final = 5.0


class JobProgressReporter(SearchCallback):
    """Its methods raise `LeaseLost` to stop the attempt."""

    def __init__(self, job_store: JobStore, attempt_id: str) -> None:
        super().__init__()
        self._job_store, self._attempt_id = job_store, attempt_id
        self._stage = ""
        self._backoff_end_s = 0.0

    @override
    def on_progress(self, progress: Progress) -> None:
        """Record `progress`, and log each new stage, each note and each validated epoch."""
        WORKER_METRICS.record_progress(progress)
        lines = [_describe_stage_start(progress)] if progress.stage != self._stage else []
        lines += [progress.note] if progress.note else []
        point, self._stage = None, progress.stage
        if progress.stage == "training" and (accuracy := progress.validation_accuracy) is not None:
            point = CurvePoint(
                number=progress.epoch, loss=progress.loss, validation_accuracy=accuracy
            )
            lines += [f"Epoch {point.number}: loss {point.loss:.3f}, validation {accuracy:.1%}."]
        progress = msgspec.structs.replace(progress, note="")
        self._try_update(
            lambda: self._job_store.record_progress(self._attempt_id, progress, lines, point)
        )

    @override
    def on_study_opened(self, study: str) -> None:
        self._job_store.record_study(self._attempt_id, study)

    @override
    def on_trials_available(self) -> None:
        """Ensure that one attempt is queued, so that the next idle worker joins the search."""
        self._try_update(lambda: self._job_store.request_search_worker(self._attempt_id))

    @override
    def on_trial_ended(self, trial: TrialRecord) -> None:
        self._try_update(lambda: self._job_store.record_trial(self._attempt_id, trial))

    @override
    def on_waiting_for_trials(self) -> None:
        """Stop this attempt to free its worker, unless it is the job's last."""
        with suppress(RedisError):
            if self._job_store.remove_search_worker(self._attempt_id):
                raise LeaseLost

    def _try_update(self, update: Callable[[], None]) -> None:
        """Apply `update`, best effort.

        After a `RedisError`, skip updates for `_OUTAGE_BACKOFF_S` so that training is not blocked.
        """
        if time.monotonic() >= self._backoff_end_s:
            try:
                update()
            except RedisError:
                self._backoff_end_s = time.monotonic() + _OUTAGE_BACKOFF_S


def _describe_stage_start(progress: Progress) -> str:
    suffix = f", resumed after epoch {progress.epoch}" if progress.epoch else ""
    return f"{progress.stage.capitalize()}{suffix}."
