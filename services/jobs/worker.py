"""The RQ worker: a small parent process that forks a child for each task and renews its lease.

In RQ's method names, a job is a task, and the work horse is the child process.
"""

import logging
import os
import shutil
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any, Final, override

import rq
from prometheus_client import REGISTRY
from redis import RedisError
from redis.client import Pipeline
from rq import worker_registration
from rq.exceptions import StopRequested
from rq.job import Job
from rq.serializers import JSONSerializer

from rangeline.services.jobs.metrics import WORKER_METRICS
from rangeline.services.jobs.store import JobStore
from rangeline.services.jobs.task_queue import TaskName
from rangeline.services.jobs.tasks import TASK_FUNCTIONS
from rangeline.services.jobs.worker_registry import IDLE_HEARTBEAT_S
from rangeline.services.runtime.metrics import start_metrics_server
from rangeline.services.runtime.parent_death import set_parent_death_signal
from rangeline.services.runtime.redis_client import connect_redis
from rangeline.services.runtime.redis_errors import translate_redis_error
from rangeline.services.runtime.redis_probe import probe_redis
from rangeline.shared.errors import ConflictError, NotFoundError, OverloadedError, UnavailableError
from rangeline.shared.settings import MAX_LOCAL_WORKERS, Settings
from rangeline.training.run.execution import get_job_runs_directory

_BUSY_HEARTBEAT_S: Final = 1
_POLL_INTERVAL_S: Final = 0.05
_RETRY_INTERVAL_S: Final = 1

_logger = logging.getLogger(__name__)


class _Task(Job):
    """An RQ job whose stored function name is looked up in `TASK_FUNCTIONS`, and not imported."""

    @property
    @override
    def func(self) -> Callable[[str], None]:
        return TASK_FUNCTIONS[TaskName(self.func_name or "")]


class JobWorker(rq.Worker):
    max_connection_wait_time = 2.0

    def __init__(self, settings: Settings) -> None:
        self._settings, self._job_store = settings, JobStore(settings)
        self._attempt_id: str | None = None
        self._is_busy, self._crash_reason = False, ""
        super().__init__(
            [self._job_store.queue.rq_queue],
            connection=self._job_store.redis,
            serializer=JSONSerializer,
            job_class=_Task,
            worker_ttl=IDLE_HEARTBEAT_S + 15,  # RQ's dequeue timeout is 15 s less than this
            maintenance_interval=IDLE_HEARTBEAT_S - 1,
            job_monitoring_interval=_BUSY_HEARTBEAT_S,
        )

    @property
    def is_stop_requested(self) -> bool:
        return self._stop_requested

    @override
    def subscribe(self) -> None:
        """Disable RQ's pub/sub commands, which can be lost and whose thread can block shutdown.

        Cancellation is signalled through the lease instead.
        """

    @override
    def heartbeat(self, timeout: int | None = None, pipeline: Pipeline | None = None) -> None:
        """Send a heartbeat and re-register, since RQ drops a worker whose key has expired."""
        super().heartbeat(timeout, pipeline)
        (pipeline or self.connection).hset(self.key, mapping=self.serialize())
        worker_registration.register(self, pipeline)

    @override
    def run_maintenance_tasks(self) -> None:
        """Recover expired leases and delete stale checkpoints. RQ calls this between tasks."""
        if self._stop_requested:  # in case a library suppressed the signal handler's exception
            raise StopRequested
        self._job_store.recover_expired_leases()
        self._remove_stale_run_directories()
        super().run_maintenance_tasks()  # type: ignore[no-untyped-call]

    @override
    def execute_job(self, job: Job, queue: rq.Queue) -> None:
        """Run one task in a child process. An attempt is claimed first, and released afterwards."""
        self._attempt_id = job.id if job.func_name == TaskName.RUN_ATTEMPT else None
        self._is_busy, self._crash_reason = True, "its process exited without recording an outcome"
        WORKER_METRICS.reset_gauges(is_busy=True)
        try:
            worker_id = f"{self.hostname}:{self.pid}"
            if not self._attempt_id or self._job_store.claim_attempt(job.id, worker_id):
                super().execute_job(job, queue)
            self._job_store.release_attempt(
                job.id, None if self._stop_requested else self._crash_reason
            )
            self._remove_stale_run_directories()
        finally:
            self.kill_horse()
            WORKER_METRICS.reset_gauges(is_busy=False)
            self._is_busy = False

    @override
    def main_work_horse(self, job: Job, queue: rq.Queue) -> None:
        """Run the task in the child process, at low priority. The child dies with its parent."""
        self.setup_work_horse_signals()  # type: ignore[no-untyped-call]
        set_parent_death_signal()
        _lower_priority(self._settings.job_niceness)
        super().main_work_horse(job, queue)

    @override
    def monitor_work_horse(self, job: Job, queue: rq.Queue, execution: Any) -> None:
        """Wait for the child process, then delete RQ's execution record.

        Only the parent can do this, since its last heartbeat may follow the end of the task.
        """
        super().monitor_work_horse(job, queue, execution)
        with self.connection.pipeline() as pipeline:
            self.cleanup_execution(job, pipeline=pipeline, execution=execution)
            pipeline.execute()

    @override
    def wait_for_horse(self) -> tuple[int | None, int | None, Any]:
        """Poll until the child process exits, and return its pid, status and resource usage.

        RQ's blocking wait is not interrupted if a metrics thread receives its SIGALRM.
        """
        with suppress(ChildProcessError):
            while not (wait_result := os.wait4(self.horse_pid, os.WNOHANG))[0]:
                time.sleep(_POLL_INTERVAL_S)
            return wait_result
        return None, None, None

    @override
    def maintain_heartbeats(self, job: Job, execution: Any) -> None:
        """Renew the lease, and kill the child process if it is lost. RQ calls this every second.

        The child continues through a Redis outage.
        """
        with suppress(RedisError):
            if self._stop_requested or (
                self._attempt_id and not self._job_store.renew_lease(self._attempt_id)
            ):
                self.kill_horse()
            super().maintain_heartbeats(job, execution)

    @override
    def handle_job_success(
        self, job: Job, queue: rq.Queue, started_job_registry: Any, execution: Any
    ) -> None:
        """Do nothing. RQ would delete the task, and raise if `release_attempt` already has."""

    @override
    def handle_work_horse_killed(self, job: Job, pid: Any, status: Any, usage: Any) -> None:
        """Set the crash reason from the child's exit `status`."""
        exit_code = os.waitstatus_to_exitcode(status or 0)
        self._crash_reason = f"its process exited with status {exit_code}"
        if exit_code < 0:
            self._crash_reason = (
                f"its process was killed by signal {-exit_code} ({signal.strsignal(-exit_code)})"
            )
        if exit_code == -signal.SIGKILL:
            self._crash_reason += ", possibly for lack of memory"

    @override
    def request_stop(self, signum: int, frame: FrameType | None) -> None:
        """Stop at once. RQ would wait, possibly for hours, for a job that can resume elsewhere."""
        self._stop_requested = True
        if not self._is_busy:
            raise StopRequested
        self.kill_horse()

    @override
    def kill_horse(self, sig: signal.Signals = signal.SIGKILL) -> None:
        """Signal only the child. RQ signals its process group, initially shared with the worker."""
        if self.horse_pid:
            with suppress(ProcessLookupError):
                os.kill(self.horse_pid, sig)

    def _remove_stale_run_directories(self) -> None:
        """Delete the checkpoint directories of jobs that have ended or been evicted."""
        for directory in get_job_runs_directory(self._settings).glob("*"):
            with suppress(NotFoundError):
                if not self._job_store.get_job(directory.name).has_ended:
                    continue
            shutil.rmtree(directory, ignore_errors=True)


def _lower_priority(niceness: int) -> None:
    """Lower the CPU priority of this process, and make it the first choice of the OOM killer.

    This protects the inference services on the same host.
    """
    os.nice(niceness)
    if niceness:  # otherwise torch's threads waste their CPU time in OpenMP spin-waits
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    with suppress(OSError):  # with autogroup scheduling, only the session's niceness is effective
        if os.getsid(0) == os.getppid():
            Path("/proc/self/autogroup").write_text(str(niceness))


def run_worker(settings: Settings) -> None:
    """Run jobs until SIGTERM or SIGINT."""
    with suppress(OverloadedError, UnavailableError), connect_redis(settings) as client:
        probe_redis(client, settings)  # only a configuration error is fatal
    REGISTRY.register(WORKER_METRICS)
    for offset in range(MAX_LOCAL_WORKERS):  # several workers may share a host
        with suppress(ConflictError):
            start_metrics_server(settings.host, settings.get_metrics_port("worker") + offset)
            break
    else:
        _logger.warning("no metrics port is free for this worker; set a different RANGELINE_PORT")
    with suppress(StopRequested):
        while not _run_work_loop(settings):
            time.sleep(_RETRY_INTERVAL_S)


def _run_work_loop(settings: Settings) -> bool:
    """Run RQ's work loop once. Return True after a stop request, and False after a Redis error."""
    worker = None
    try:
        worker = JobWorker(settings)
        worker.work(logging_level=settings.log_level.upper())
    except RedisError as error:
        _logger.warning("Redis is unavailable", extra={"reason": str(translate_redis_error(error))})
    return bool(worker and worker.is_stop_requested)
