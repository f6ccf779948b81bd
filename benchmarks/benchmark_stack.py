"""A temporary Rangeline stack for benchmarks, with a copy of RANGELINE_HOME's models."""

import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil

from rangeline import Client
from rangeline.services.cli.launcher.stack import run_stack
from rangeline.services.cli.launcher.status import check_processes
from rangeline.shared.allocator import reuse_freed_memory
from rangeline.shared.settings import Settings

SERVER_CORE, CLIENT_CORE, *_ = sorted(os.sched_getaffinity(0))


class BenchmarkStack(NamedTuple):
    settings: Settings
    client: Client
    processes: dict[str, psutil.Process]
    """Ingest, Redis and inference."""

    def get_resident_mib(self):
        return {name: process.memory_info().rss >> 20 for name, process in self.processes.items()}


@contextmanager
def pin_to_core(core):
    """Pin this thread, and any thread or process started inside the block, to `core`."""
    previous_cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {core})
    try:
        yield
    finally:
        os.sched_setaffinity(0, previous_cores)


@contextmanager
def run_benchmark_stack(**overrides):
    """Run a stack with the settings `overrides`: servers on one core, the caller on another."""
    reuse_freed_memory()
    settings = Settings.from_environment()
    with tempfile.TemporaryDirectory() as home, pin_to_core(CLIENT_CORE):
        shutil.copytree(settings.models_directory, Path(home, "models"))
        settings = msgspec.structs.replace(settings, home=home, redis_url=None, **overrides)
        with run_stack(settings), Client() as client:
            pids = {status.service: status.pid for status in check_processes(settings)}
            processes = {n: psutil.Process(pids[n]) for n in ("ingest", "redis", "inference")}
            for thread in (
                thread for process in processes.values() for thread in process.threads()
            ):
                os.sched_setaffinity(thread.id, {SERVER_CORE})
            yield BenchmarkStack(settings, client, processes)
