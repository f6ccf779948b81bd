"""Supervised child processes, which can be restarted and never outlive their parent."""

import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Final

from rangeline.services.runtime.parent_death import wrap_with_parent_death_signal

_STOP_TIMEOUT_S: Final = 30.0
_MAX_BACKOFF_S: Final = 5.0


class ChildProcess:
    """A subprocess that runs `command`, starting at construction."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._command, self._environment = command, environment
        self._backoff_s = 0.0
        self._spawn_process()

    def _spawn_process(self) -> None:
        self._start_time_s = time.monotonic()
        self.process = subprocess.Popen(
            wrap_with_parent_death_signal(self._command),
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=sys.__stderr__,
            start_new_session=True,  # only the launcher gets Ctrl-C, and orders the shutdown
        )

    def restart_if_exited(self) -> int | None:
        """Restart an exited process and return its exit status, or return None without a restart.

        Restarts after a short uptime back off linearly, up to `_MAX_BACKOFF_S`.
        """
        exit_status, uptime_s = self.process.poll(), time.monotonic() - self._start_time_s
        if exit_status is None or uptime_s < self._backoff_s:
            return None
        was_stable = uptime_s > 2 * _MAX_BACKOFF_S
        self._backoff_s = 0.0 if was_stable else min(self._backoff_s + 1, _MAX_BACKOFF_S)
        self._spawn_process()
        return exit_status


def stop_children(children: Sequence[ChildProcess]) -> None:
    """Send SIGTERM to `children` and wait, killing those that outlast `_STOP_TIMEOUT_S`."""
    deadline_s = time.monotonic() + _STOP_TIMEOUT_S
    for child in children:
        child.process.terminate()
    for child in children:
        try:
            child.process.wait(max(deadline_s - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            child.process.kill()
            child.process.wait()
