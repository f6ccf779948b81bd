"""Cold-start time of commands and services, beside the imports that they require.

python benchmarks/start_up.py MODEL FILE
"""

import os
import statistics
import subprocess
import sys
import time

import typer
from benchmark_stack import run_benchmark_stack
from msgspec.structs import replace

from rangeline.services.cli.launcher.status import is_serving
from rangeline.services.cli.output.console import print_table
from rangeline.services.runtime.redis_config import get_local_password, get_redis_address

RANGELINE = sys.executable, "-m", "rangeline"


def time_command(command):
    started_s = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started_s


def time_until_ready(service, settings):
    started_s = time.perf_counter()
    environment = os.environ | settings.to_environment()
    with subprocess.Popen([*RANGELINE, "serve", service], env=environment) as server:
        while not is_serving(service, settings):
            time.sleep(0.01)
        seconds = time.perf_counter() - started_s
        server.terminate()
    return seconds


def main(model: str, file: str, rounds: int = 11):
    commands = {
        "import numpy": [sys.executable, "-c", "import numpy"],
        "rangeline --help": [*RANGELINE, "--help"],
        "import onnxruntime, scipy.fft": [sys.executable, "-c", "import onnxruntime, scipy.fft"],
        "rangeline recognize": [*RANGELINE, "recognize", file, "--model", model],
    }
    runs = [{name: time_command(c) for name, c in commands.items()} for _ in range(rounds)]
    with run_benchmark_stack() as stack:
        primary = stack.settings
        url = f"redis://:{get_local_password(primary)}@{get_redis_address(primary)}"
        replica = replace(primary, port=primary.port + 20, redis_url=url)
        for run in runs:
            run |= {f"{s} ready": time_until_ready(s, replica) for s in ("ingest", "inference")}
    medians = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
    print_table(["command", ">ms"], ([name, f"{s * 1e3:.0f}"] for name, s in medians.items()))


if __name__ == "__main__":
    typer.run(main)
