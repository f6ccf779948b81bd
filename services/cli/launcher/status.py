"""Readiness probes of Redis, the services, the workers and Prometheus."""

import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Final, NamedTuple

import grpc
import msgspec
import redis
from grpc_health.v1 import health_pb2, health_pb2_grpc

from rangeline.services.cli.http import fetch_page
from rangeline.services.cli.launcher.local_prometheus import get_prometheus_url
from rangeline.services.client import Connection
from rangeline.services.jobs.worker_registry import list_live_workers
from rangeline.services.runtime.redis_client import connect_redis
from rangeline.services.runtime.redis_config import get_redis_address
from rangeline.services.runtime.redis_errors import describe_full_disk
from rangeline.services.runtime.redis_probe import probe_redis
from rangeline.shared.errors import InvalidInputError, RangelineError, suggest_choice
from rangeline.shared.schema import Record
from rangeline.shared.settings import SERVICES, ServiceName, Settings

_TIMEOUT_S: Final = 2.0
_LOW_DISK_BYTES: Final = 1 << 20
_PROCESSES: Final = ("redis", *SERVICES, "worker", "prometheus")
_UNREACHABLE: Final = "unreachable. Is `rangeline up` running, with the same RANGELINE_* settings?"
_TIMED_OUT: Final = f"timed out after {_TIMEOUT_S:g} s. It is hung, stopped or CPU-starved."
_NOT_READY: Final = "running, but not ready. It may be shutting down; see its log."
_NO_WORKER: Final = "no worker has a recent heartbeat. Start one with `rangeline worker`."


class ProcessStatus(Record, frozen=True, kw_only=True):
    service: str
    ready: bool
    running: bool
    """Whether the process responds, even if it is not ready."""
    address: str | None = None
    metrics_url: str | None = None
    pid: int | None
    """Known for the processes that `rangeline up` runs, and for workers."""
    problem: str | None
    """Why it is not ready."""


class _ProbeResult(NamedTuple):
    running: bool
    problem: str | None


_READY: Final = _ProbeResult(running=True, problem=None)


def get_pids_path(settings: Settings) -> Path:
    return settings.home_directory / "pids.json"


def check_processes(
    settings: Settings, names: Sequence[str] = (), *, local_workers_only: bool = False
) -> list[ProcessStatus]:
    """Probe the processes in `names` concurrently, and return their statuses.

    By default all are probed, including Prometheus if `rangeline up` runs it.
    `local_workers_only` ignores the workers on other hosts.
    """
    pids: dict[str, int] = {}
    with suppress(FileNotFoundError, msgspec.DecodeError):  # a power failure can leave it empty
        pids = msgspec.json.decode(get_pids_path(settings).read_bytes())
    names = names or [name for name in _PROCESSES if name != "prometheus" or name in pids]

    def check_process(name: str) -> ProcessStatus:
        return _check_process(name, settings, pids.get(name), local_workers_only)

    with ThreadPoolExecutor(len(names)) as executor:
        return list(executor.map(check_process, names))


def is_serving(name: ServiceName, settings: Settings) -> bool:
    """Return whether the gRPC health check of the service `name` reports SERVING."""
    return _probe_service(name, settings).problem is None


def _check_process(
    name: str, settings: Settings, pid: int | None, local_workers_only: bool
) -> ProcessStatus:
    address = metrics_url = None
    match name:
        case "redis":
            result, address = _probe_redis(settings), get_redis_address(settings)
        case "ingest" | "inference" | "jobs" | "cost":
            result, address = _probe_service(name, settings), settings.get_address(name)
            metrics_url = settings.get_metrics_url(name)
        case "worker":
            metrics_url = settings.get_metrics_url(name)
            try:
                worker_pids = _list_worker_pids(settings, local_workers_only)
                result = _READY if worker_pids else _ProbeResult(False, _NO_WORKER)
                pid = pid or next(iter(worker_pids), None)
            except redis.RedisError:
                result = _ProbeResult(False, "unknown while Redis is unavailable.")
        case "prometheus":
            address = get_prometheus_url(settings)
            result = (
                _ProbeResult(False, _UNREACHABLE)
                if fetch_page(f"{address}/-/ready") is None
                else _READY
            )
        case _:
            raise InvalidInputError(f"unknown process {name!r}. {suggest_choice(name, _PROCESSES)}")
    return ProcessStatus(
        service=name,
        ready=result.problem is None,
        running=result.running,
        address=address,
        metrics_url=metrics_url,
        pid=pid,
        problem=result.problem,
    )


def _probe_service(name: ServiceName, settings: Settings) -> _ProbeResult:
    with Connection(name, settings, _TIMEOUT_S).channel as channel:
        try:
            check = health_pb2_grpc.HealthStub(channel).Check
            response, call = check.with_call(health_pb2.HealthCheckRequest(), timeout=_TIMEOUT_S)
        except grpc.RpcError as error:
            is_timeout = error.code() is grpc.StatusCode.DEADLINE_EXCEEDED
            return _ProbeResult(False, _TIMED_OUT if is_timeout else _UNREACHABLE)
    if response.status == health_pb2.HealthCheckResponse.SERVING:
        return _READY
    from rangeline.services.runtime.server import NOT_READY_REASON_KEY  # slow to import

    reason = dict(call.trailing_metadata()).get(NOT_READY_REASON_KEY, b"")
    return _ProbeResult(True, reason.decode(errors="replace") or _NOT_READY)


def _probe_redis(settings: Settings) -> _ProbeResult:
    try:
        with _connect_with_short_timeout(settings) as client:
            client.ping()
            probe_redis(client, settings)
    except redis.TimeoutError:
        return _ProbeResult(False, _TIMED_OUT)
    except (
        RangelineError,
        redis.AuthenticationError,
        redis.BusyLoadingError,
        redis.ResponseError,
    ) as error:
        return _ProbeResult(True, str(error))
    except redis.RedisError:
        problem = "unreachable. Check RANGELINE_REDIS_URL." if settings.redis_url else _UNREACHABLE
        return _ProbeResult(False, describe_full_disk(settings, _LOW_DISK_BYTES) or problem)
    return _READY


def _list_worker_pids(settings: Settings, local_workers_only: bool) -> list[int]:
    with _connect_with_short_timeout(settings) as client:
        return [
            worker.pid
            for worker in list_live_workers(client)
            if worker.pid and (not local_workers_only or worker.hostname == socket.gethostname())
        ]


def _connect_with_short_timeout(settings: Settings) -> redis.Redis:
    client = connect_redis(settings)
    client.connection_pool.connection_kwargs["socket_timeout"] = _TIMEOUT_S
    return client
