"""A PostgreSQL server for tests, from PATH or from Debian's package."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from support.harness import wait_until


@contextmanager
def run_postgres_server(port):
    """Run a temporary server on `port`, and yield its URL. Skip the test if none is installed."""
    directories = [os.environ["PATH"], *map(str, Path("/usr/lib/postgresql").glob("*/bin"))]
    if not (initdb := shutil.which("initdb", path=os.pathsep.join(directories))):
        pytest.skip("no PostgreSQL: install its server")
    bin_directory = Path(initdb).resolve().parent
    with tempfile.TemporaryDirectory() as directory:
        options = {"cwd": directory, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:  # PostgreSQL does not run as root
            shutil.chown(directory, "nobody")
            options["user"] = "nobody"
        init_command = [
            bin_directory / "initdb",
            "-D",
            directory,
            "-U",
            "studies",
            "-A",
            "trust",
            "-E",
            "UTF8",
        ]
        subprocess.run([*init_command, "--no-sync", "--no-locale"], check=True, **options)
        address_options = ["-h", "127.0.0.1", "-p", str(port)]
        command = [
            bin_directory / "postgres",
            "-D",
            directory,
            "-k",
            directory,
            "-F",
            *address_options,
        ]
        with subprocess.Popen(command, **options) as server:
            try:
                wait_until(
                    lambda: (
                        not subprocess.call([bin_directory / "pg_isready", "-q", *address_options])
                    )
                )
                yield f"postgresql://studies@127.0.0.1:{port}/postgres"
            finally:
                server.send_signal(signal.SIGINT)
