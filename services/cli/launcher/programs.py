"""Lookup of external programs on PATH, with conda-forge's build as the fallback.

`./run` executes this module with only platformdirs and py-rattler installed.
"""

import asyncio
import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

import platformdirs

from rangeline.shared.errors import UnavailableError
from rangeline.shared.files import translate_write_errors


def find_program(program: str, package: str) -> Path:
    """Return `program` from PATH, or else from `package`, a conda-forge match specification."""
    if path := shutil.which(program):
        return Path(path)
    return install_program(program, package)


def install_program(program: str, package: str) -> Path:
    """Return the path of `program` in the user's cache, installing `package` on first use."""
    prefix = platformdirs.user_cache_path("rangeline") / program
    marker_path = prefix / ".installed"
    with translate_write_errors(prefix):
        prefix.parent.mkdir(parents=True, exist_ok=True)
        lock = prefix.with_suffix(".lock").open("w")
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not marker_path.exists():
            print(f"Fetching {program} from conda-forge into {prefix}", file=sys.stderr)
            # Use a subprocess, because rattler leaves background threads running.
            command = [sys.executable, "-m", __name__, package, str(prefix)]
            installer = subprocess.run(command, capture_output=True, text=True)
            if installer.returncode:
                cause = installer.stderr.strip().rpartition("\n")[2]
                raise UnavailableError(
                    f"{program} is not on PATH, and fetching it from conda-forge failed ({cause}). "
                    "Install it with your package manager."
                )
            with translate_write_errors(marker_path):
                marker_path.touch()
    return prefix / "bin" / program


async def _install_package(package: str, prefix: str) -> None:
    import rattler

    virtual_packages = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [package], virtual_packages=virtual_packages)
    await rattler.install(records, prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(_install_package(*sys.argv[1:]))
    os._exit(0)  # rattler's threads can crash a normal interpreter shutdown
