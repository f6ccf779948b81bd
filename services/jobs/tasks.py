"""The tasks that a worker's child process runs. They import torch only after the fork."""

import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Final, override

import msgspec
from redis import RedisError

from rangeline.services.jobs.progress import JobProgressReporter
from rangeline.services.jobs.store import JobStore, LeaseLost
from rangeline.services.jobs.task_queue import TaskName
from rangeline.services.jobs.transaction import get_job_id
from rangeline.shared.disk import is_caused_by_full_disk, is_disk_full
from rangeline.shared.errors import INSTALL_TRAIN_EXTRA, RangelineError, UnavailableError
from rangeline.shared.files import write_atomically
from rangeline.shared.models import Manifest, ModelStore, StoredModel
from rangeline.shared.settings import Settings
from rangeline.training.run.execution import run_request

_REQUEUE_DELAY_S: Final = 10
_POLL_INTERVAL_S: Final = 0.5


def run_attempt(attempt_id: str) -> None:
    """Run the job of a claimed attempt, and record its success or failure."""
    settings = Settings.from_environment()
    job_store = JobStore(settings)
    with suppress(LeaseLost):
        try:
            result_fields = _execute_job(settings, job_store, attempt_id)
        except Exception as error:
            # SQLite and torch report a full disk without an errno, hence the probe.
            if is_caused_by_full_disk(error) or is_disk_full(settings.home_directory):
                _wait_for_disk_space(job_store, attempt_id, settings.home_directory, error)
            else:
                _record_failure(job_store, attempt_id, error)
        else:
            _retry_on_redis_error(job_store.finish_job, attempt_id, **result_fields)


def close_orphaned_trials(study: str) -> None:
    """Mark as interrupted the trials that a cancelled or failed search left running in `study`."""
    from rangeline.training.search.storage import StudyStorage

    StudyStorage(Settings.from_environment()).load_study(study).close_orphaned_trials()


TASK_FUNCTIONS: Final[Mapping[TaskName, Callable[[str], None]]] = {
    TaskName.RUN_ATTEMPT: run_attempt,
    TaskName.CLOSE_ORPHANED_TRIALS: close_orphaned_trials,
}


class LeasedModelStore(ModelStore):
    """Renews the lease before it publishes, so that an attempt presumed dead adds no model."""

    def __init__(self, root: Path, job_store: JobStore, attempt_id: str) -> None:
        super().__init__(root)
        self._job_store, self._attempt_id = job_store, attempt_id

    @override
    def publish_model(
        self, name: str, manifest: Manifest, files: Mapping[str, bytes]
    ) -> StoredModel:
        if not _retry_on_redis_error(self._job_store.renew_lease, self._attempt_id):
            raise LeaseLost
        return super().publish_model(name, manifest, files)


def _execute_job(settings: Settings, job_store: JobStore, attempt_id: str) -> dict[str, Any]:
    """Run the job's request, write its report, and return the fields to set in its record."""
    job = job_store.get_job(get_job_id(attempt_id))
    model_store = LeasedModelStore(settings.models_directory, job_store, attempt_id)
    reporter = JobProgressReporter(job_store, attempt_id)
    result = run_request(job.request, settings, model_store, reporter, job_id=job.id)
    if result.render_report:
        html = result.render_report()
        write_atomically(job_store.get_report_path(job.id), html.encode(errors="replace"))
    if result.render_csv:
        csv = result.render_csv()
        write_atomically(job_store.get_csv_path(job.id), csv.encode(errors="replace"))
    return {
        "model": result.model.ref,
        "provenance": result.model.manifest.provenance,
        "result": msgspec.to_builtins(result.summary, str_keys=True),
    }


def _wait_for_disk_space(
    job_store: JobStore, attempt_id: str, directory: Path, error: Exception
) -> None:
    """Hold the lease until `directory` is writable, then requeue without counting a crash."""
    has_some_space = not is_disk_full(directory)  # the write that failed can exceed the probe
    message = f"Waiting, because the disk is full: {error}"
    _retry_on_redis_error(job_store.append_log, attempt_id, message)
    if has_some_space:
        time.sleep(_REQUEUE_DELAY_S)
    while is_disk_full(directory):
        time.sleep(_POLL_INTERVAL_S)
    _retry_on_redis_error(job_store.release_attempt, attempt_id, crash_reason=None)


def _record_failure(job_store: JobStore, attempt_id: str, error: Exception) -> None:
    """Fail the job if `error` is permanent. Otherwise count a crash, which requeues it."""
    match error:
        case UnavailableError():  # transient, such as a restart of the study database
            time.sleep(_REQUEUE_DELAY_S)
            _retry_on_redis_error(job_store.release_attempt, attempt_id, str(error).rstrip("."))
        case RangelineError():
            _retry_on_redis_error(job_store.fail_job, attempt_id, str(error))
        case ModuleNotFoundError():
            reason = f"{error.name} is not installed on the worker. {INSTALL_TRAIN_EXTRA}"
            _retry_on_redis_error(job_store.fail_job, attempt_id, reason)
        case _:
            details = "".join(traceback.format_exception(error)).rstrip()
            summary = f"{type(error).__name__}: {error!s:.300}".splitlines()[0].rstrip(".")
            _retry_on_redis_error(job_store.append_log, attempt_id, details)
            _retry_on_redis_error(job_store.release_attempt, attempt_id, f"it raised {summary}")


def _retry_on_redis_error[**P, T](
    operation: Callable[P, T], *args: P.args, **kwargs: P.kwargs
) -> T:
    """Repeat `operation` until Redis executes it, so that an outage discards no finished work.

    There is no timeout: the worker kills this process on shutdown or when the lease is lost.
    """
    while True:
        with suppress(RedisError):
            return operation(*args, **kwargs)
        time.sleep(_POLL_INTERVAL_S)
