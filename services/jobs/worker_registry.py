"""Liveness of the registered workers."""

import socket
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Final

from redis import Redis

from rangeline.services.jobs.task_queue import TaskQueue, WorkerRecord

IDLE_HEARTBEAT_S: Final = 5
"""The maximum interval between a worker's heartbeats."""


def list_live_workers(redis: Redis) -> list[WorkerRecord]:
    """Return the workers with a recent heartbeat. RQ itself lists a killed worker for minutes."""
    cutoff_time = datetime.now(UTC) - timedelta(seconds=3 * IDLE_HEARTBEAT_S)
    return [
        worker
        for worker in TaskQueue(redis).list_workers()
        if worker.last_heartbeat
        and worker.last_heartbeat > cutoff_time
        and not _has_exited_locally(worker)
    ]


def _has_exited_locally(worker: WorkerRecord) -> bool:
    """Return whether `worker` ran on this host and its process no longer exists."""
    is_local = worker.hostname == socket.gethostname() and Path("/proc/self").exists()
    return is_local and not Path(f"/proc/{worker.pid}").exists()
