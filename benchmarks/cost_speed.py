"""Times the cost model in this process, and through its service.

    python benchmarks/cost_speed.py

It starts a cost service of its own, on RANGELINE_PORT + 3.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import psutil

from rangeline import Client
from rangeline.costmodel import BEST, DATAFLOWS, PRESETS, estimate, preset
from rangeline.costmodel.placement import Stream, Workload
from rangeline.services.cost.traces import compute_trace_key, read_shipped_trace
from rangeline.training.architectures import ARCHITECTURES, find_architecture

COMMAND = [sys.executable, "-m", "rangeline"]


def get_cpu_seconds() -> float:
    """Return the CPU time of this process and its running and exited children."""
    current_process = psutil.Process()
    return sum(
        sum(process.cpu_times()[:4]) for process in (current_process, *current_process.children())
    )


def print_timing(title: str, call: Callable[[], object], repeats: int) -> None:
    """Print the median wall time and mean CPU time of `repeats` calls, after one warm-up call."""
    call()
    times_ms, before_s = [], get_cpu_seconds()
    for _ in range(repeats):
        started = time.perf_counter()
        call()
        times_ms.append(1000 * (time.perf_counter() - started))
    cpu_ms = 1000 * (get_cpu_seconds() - before_s) / repeats
    print(f"{title:48}{statistics.median(times_ms):9.2f} ms{cpu_ms:9.2f} ms CPU")


def build_workload(stream_count: int) -> Workload:
    light = [name for name in ARCHITECTURES if "mobilenet-v2" in name or "shuffle" in name]
    streams = (
        Stream(model=light[n % len(light)], frames_per_s=10 + 7 * n, latency_ms=8 + 5 * n % 40)
        for n in range(stream_count)
    )
    return Workload(streams=tuple(streams))


def measure_service(client: Client) -> None:
    cost, dataflows = client.cost, (*DATAFLOWS, BEST)
    print_timing("gRPC: ResNet-50", lambda: cost.estimate("resnet50"), 500)
    print_timing("gRPC: ResNet-50, by layer", lambda: cost.estimate("resnet50", by_layer=True), 500)
    title = f"gRPC: {len(ARCHITECTURES)} architectures, {len(PRESETS)} presets, 4 dataflows"
    print_timing(title, lambda: cost.compare(accelerators=PRESETS, dataflows=dataflows), 3)
    for n in (3, 8, 32):
        print_timing(f"gRPC: a plan for {n} streams", lambda n=n: cost.plan(build_workload(n)), 1)


def main() -> None:
    layers, coral = (
        read_shipped_trace(compute_trace_key(find_architecture("resnet50"))),
        preset("coral-usb"),
    )
    print_timing("ResNet-50, all three dataflows", lambda: estimate(layers, coral).latency_ms, 500)
    print_timing(
        "ResNet-50, with a record for each layer", lambda: estimate(layers, coral).report(), 500
    )
    with tempfile.TemporaryDirectory() as home:
        os.environ["RANGELINE_HOME"] = home
        command = [*COMMAND, "cost", "resnet50", "--json"]
        print_timing("`rangeline cost resnet50`", lambda: subprocess.check_output(command), 3)
        with subprocess.Popen([*COMMAND, "serve", "cost"]) as service, Client() as client:
            try:
                measure_service(client)
                memory_mib = psutil.Process(service.pid).memory_info().rss / 2**20
                print(f"{'service RSS after these queries':48}{memory_mib:9.0f} MiB")
            finally:
                service.terminate()


if __name__ == "__main__":
    main()
