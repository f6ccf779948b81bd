"""Redis, the four services and a worker, started together and stopped in order."""

import fcntl
import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Final

import msgspec

from rangeline.services.cli.launcher.local_prometheus import build_prometheus_command
from rangeline.services.cli.launcher.local_redis import build_redis_command
from rangeline.services.cli.launcher.processes import ChildProcess, stop_children
from rangeline.services.cli.launcher.status import check_processes, get_pids_path
from rangeline.services.runtime.auth import TokenAuthorizer
from rangeline.services.runtime.ports import (
    Address,
    get_bind_error,
    has_listener,
    reserve_ports,
    wait_for_ports,
)
from rangeline.services.runtime.redis_client import connect_redis
from rangeline.services.runtime.redis_config import get_local_redis_directory, get_redis_address
from rangeline.services.runtime.redis_errors import REDIS_OUTAGE_ERRORS
from rangeline.services.runtime.redis_probe import probe_redis
from rangeline.shared.disk import is_disk_full
from rangeline.shared.errors import ConflictError, OverloadedError, RangelineError, UnavailableError
from rangeline.shared.files import translate_write_errors, write_atomically
from rangeline.shared.settings import SERVICES, Settings

_START_TIMEOUT_S: Final = 120.0
_EXTERNAL_REDIS_TIMEOUT_S: Final = 5.0
_STOP_SIGNALS: Final = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_log = logging.getLogger(__name__)


class Stack:
    """The supervisor of the child processes of `rangeline up`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._environment = os.environ | settings.to_environment()
        self._children: dict[str, ChildProcess] = {}
        self._is_pid_file_stale = False
        self._is_waiting_for_disk_space = False

    def start_processes(self, worker_count: int, prometheus: bool) -> None:
        """Start every process, and wait until all of them respond."""
        settings = self._settings
        if prometheus:  # first, since it takes five seconds to begin scraping
            self._spawn_child("prometheus", build_prometheus_command(settings, worker_count))
        if settings.redis_url is None:
            self._spawn_child("redis", build_redis_command(settings))
        timeout_s = _EXTERNAL_REDIS_TIMEOUT_S if settings.redis_url else _START_TIMEOUT_S
        self._wait_until_started(self._find_unreachable_redis, timeout_s)
        rangeline = [sys.executable, "-m", "rangeline"]
        for name in SERVICES:
            self._spawn_child(name, [*rangeline, "serve", name])
        for number in range(1, worker_count + 1):
            self._spawn_child(
                "worker" if number == 1 else f"worker-{number}", [*rangeline, "worker"]
            )
        self._wait_until_started(self._find_starting_processes, _START_TIMEOUT_S)

    def restart_exited_processes(self) -> None:
        for name, child in self._children.items():
            if name == "redis" and child.process.poll() is not None and self._is_disk_full():
                continue  # Redis would reload its data and exit again on the first write
            if (status := child.restart_if_exited()) is not None:
                _log.warning("restarted", extra={"service": name, "exit_status": status})
                self._write_pids()
        if self._is_pid_file_stale:
            self._write_pids()

    def stop_processes(self) -> None:
        """Stop every process. Redis stops last, so that the others can finish in-flight work."""
        stop_children([child for name, child in self._children.items() if name != "redis"])
        stop_children(list(self._children.values()))
        get_pids_path(self._settings).unlink(missing_ok=True)

    def _spawn_child(self, name: str, command: list[str]) -> None:
        self._children[name] = ChildProcess(command, self._environment)
        self._write_pids()

    def _write_pids(self) -> None:
        """Write the pid file, best effort. `restart_exited_processes` retries a failure."""
        pids = {name: child.process.pid for name, child in self._children.items()}
        try:
            write_atomically(get_pids_path(self._settings), msgspec.json.encode(pids))
        except RangelineError as error:
            if not self._is_pid_file_stale:
                _log.warning("the pid file is out of date", extra={"reason": str(error)})
            self._is_pid_file_stale = True
        else:
            self._is_pid_file_stale = False

    def _is_disk_full(self) -> bool:
        """Probe Redis's directory, and log once each time that its disk becomes full."""
        directory = get_local_redis_directory(self._settings)
        is_full = is_disk_full(directory)
        if is_full and not self._is_waiting_for_disk_space:
            _log.error(f"the disk that holds {directory} is full; Redis restarts once it has space")
        self._is_waiting_for_disk_space = is_full
        return is_full

    def _find_starting_processes(self) -> list[str]:
        """Return the name and problem of each process that does not respond yet.

        Readiness is not required, because restoring it may need the stack: the services replace a
        model that cannot load, and drain a Redis at its memory limit. A worker cannot register
        until Redis accepts writes.
        """
        statuses = {status.service: status for status in check_processes(self._settings)}
        if not statuses["redis"].ready:
            del statuses["worker"]
        return [
            f"{name} ({status.problem})" for name, status in statuses.items() if not status.running
        ]

    def _find_unreachable_redis(self) -> list[str]:
        """Return the address and error of Redis if it is unreachable, or else an empty list."""
        try:
            with connect_redis(self._settings) as client:
                client.ping()
                with suppress(OverloadedError, UnavailableError):
                    probe_redis(client, self._settings)  # raises on a configuration error
        except REDIS_OUTAGE_ERRORS as error:
            return [f"Redis at {get_redis_address(self._settings)} ({error})"]
        return []

    def _wait_until_started(self, find_pending: Callable[[], list[str]], timeout_s: float) -> None:
        """Poll `find_pending` until it is empty. Raise if a child exits or `timeout_s` elapses."""
        deadline_s = time.monotonic() + timeout_s
        while pending := find_pending():
            for name, child in self._children.items():
                if child.process.poll() is not None:
                    redis_log = get_local_redis_directory(self._settings) / "redis.log"
                    log = redis_log if name == "redis" else "its log above"
                    raise ConflictError(f"{name} exited during startup. For the cause, see {log}.")
            if time.monotonic() > deadline_s:
                raise UnavailableError(f"not ready after {timeout_s:.0f} s: {', '.join(pending)}.")
            time.sleep(0.1)


@contextmanager
def run_stack(
    settings: Settings, *, worker_count: int = 1, prometheus: bool = False
) -> Iterator[Stack]:
    """Yield a started stack. SIGTERM and SIGHUP interrupt the caller as Ctrl-C does."""
    TokenAuthorizer(settings)  # rejects an invalid token configuration before anything starts
    with ExitStack() as cleanup:
        _lock_home(settings, cleanup)
        cleanup.enter_context(reserve_ports(settings))
        worker_addresses = _list_worker_addresses(settings, worker_count)
        wait_for_ports([*_list_server_addresses(settings, prometheus), *worker_addresses])
        for stop_signal in _STOP_SIGNALS:
            # Under nohup, SIGHUP stays ignored.
            if stop_signal != signal.SIGHUP or signal.getsignal(stop_signal) != signal.SIG_IGN:
                previous_handler = signal.signal(stop_signal, signal.default_int_handler)
                cleanup.callback(signal.signal, stop_signal, previous_handler)
        stack = Stack(settings)
        try:
            stack.start_processes(worker_count, prometheus)
            yield stack
        finally:
            for stop_signal in _STOP_SIGNALS:  # a second Ctrl-C must not abort the shutdown
                signal.signal(stop_signal, signal.SIG_IGN)
            stack.stop_processes()


def find_unavailable_port(settings: Settings, prometheus: bool = True) -> int | None:
    """Return the first server port in `settings` that cannot be bound, if there is one."""
    addresses = _list_server_addresses(settings, prometheus)
    return next((port for host, port in addresses if get_bind_error((host, port))), None)


def _list_server_addresses(settings: Settings, prometheus: bool) -> list[Address]:
    ports = [settings.get_grpc_port(name) for name in SERVICES]
    ports += [settings.get_metrics_port(name) for name in SERVICES]
    loopback_ports = [] if settings.redis_url else [settings.redis_port]
    loopback_ports += [settings.prometheus_port] if prometheus else []
    return [(settings.host, port) for port in ports] + [
        ("127.0.0.1", port) for port in loopback_ports
    ]


def _list_worker_addresses(settings: Settings, worker_count: int) -> list[Address]:
    """Return the workers' metrics addresses, except those of separately started workers."""
    addresses = [
        (settings.host, settings.get_metrics_port("worker") + index)
        for index in range(worker_count)
    ]
    return [
        address for address in addresses if not (get_bind_error(address) and has_listener(address))
    ]


def _lock_home(settings: Settings, cleanup: ExitStack) -> None:
    """Lock the home directory against a second stack until `cleanup` closes."""
    with translate_write_errors(path := settings.home_directory / "up.lock"):
        settings.home_directory.mkdir(parents=True, exist_ok=True)
        lock = cleanup.enter_context(path.open("w"))
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ConflictError(
            f"Rangeline is already up in {settings.home_directory}. Stop it, or set another "
            "RANGELINE_HOME and RANGELINE_PORT."
        ) from None
