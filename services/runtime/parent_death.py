"""Terminates a process when its parent exits. As a script, it then executes its arguments.

A `preexec_fn` is unsafe: running Python after a fork with gRPC's threads can crash the child.
"""

import ctypes
import os
import signal
import sys
from collections.abc import Sequence

_PR_SET_PDEATHSIG = 1


def set_parent_death_signal() -> None:
    """Have Linux send SIGTERM to this process when its parent exits, even by SIGKILL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def wrap_with_parent_death_signal(command: Sequence[str]) -> list[str]:
    """Return a command line that sets the parent-death signal and then executes `command`."""
    return [sys.executable, "-I", "-S", __file__, *command]


if __name__ == "__main__":
    set_parent_death_signal()
    os.execvp(sys.argv[1], sys.argv[1:])
