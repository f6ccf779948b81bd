"""The overhead of metrics on the servers' CPU time per chip, which bounds throughput.

    python benchmarks/metrics_cost.py MODEL --data DIR

Runs Redis, ingest and inference on RANGELINE_PORT, with the models under RANGELINE_HOME. A signal
turns the servers' metrics off and on between short rounds, so that each pair of rounds shares its
processes and background load. The cost of a scrape is measured separately. Linux only.
"""

import itertools
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
import prometheus_client
import psutil
import typer
from benchmark_stack import CLIENT_CORE, SERVER_CORE, pin_to_core
from loads import read_cpu_s
from scipy.stats import bootstrap

from rangeline import Client, Frame
from rangeline.services.cli.commands.serve import run_service
from rangeline.services.cli.http import fetch_page
from rangeline.services.cli.launcher.local_redis import build_redis_command
from rangeline.services.cli.launcher.processes import ChildProcess, stop_children
from rangeline.services.cli.launcher.status import is_serving
from rangeline.services.cli.output.console import print_table
from rangeline.services.inference import metrics as inference_metrics
from rangeline.shared.allocator import reuse_freed_memory
from rangeline.shared.settings import Settings
from rangeline.training.data import load_dataset

SERVERS = ("ingest", "inference")
SCRAPE_INTERVAL_S = 5
SIGNAL_BY_STATE = {True: signal.SIGUSR1, False: signal.SIGUSR2}


def serve_with_metrics_switch(name):
    stubs = {
        (prometheus_client.Histogram, "observe"): lambda self, value: None,
        (prometheus_client.Histogram, "labels"): lambda self, *values: self,
        (prometheus_client.Counter, "inc"): lambda self, amount=1: None,
        (inference_metrics, "record_predictions"): lambda path, answers: None,
    }
    originals = {attribute: getattr(*attribute) for attribute in stubs}

    def switch_metrics(number, _):
        for attribute, function in (
            originals if number == SIGNAL_BY_STATE[True] else stubs
        ).items():
            setattr(*attribute, function)

    for number in SIGNAL_BY_STATE.values():
        signal.signal(number, switch_metrics)
    run_service(name)


def measure_round_us(send_requests, chips, pids, metrics_enabled):
    for pid in pids:
        os.kill(pid, SIGNAL_BY_STATE[metrics_enabled])
    list(send_requests(chips[:1]))
    before_s = read_cpu_s(pids)
    if errors := [answer.error for answer in send_requests(chips) if answer.error]:
        raise RuntimeError(errors[0])
    return (read_cpu_s(pids) - before_s) / len(chips) * 1e6


def measure_overhead(send_requests, chips, pids, pairs):
    """Return the CPU µs per chip without metrics, their relative overhead, and its 95% interval."""
    measure_round_us(send_requests, chips, pids, True)
    orders = itertools.islice(itertools.cycle([(True, False), (False, True)]), pairs)
    rounds = [
        {on: measure_round_us(send_requests, chips, pids, on) for on in order} for order in orders
    ]
    added = [timings[True] / timings[False] - 1 for timings in rounds]
    low, high = bootstrap([added], np.median, method="percentile", rng=0).confidence_interval
    without_us = np.median([timings[False] for timings in rounds])
    return f"{without_us:,.0f}", f"{np.median(added):+.1%}", f"{low:+.1%} to {high:+.1%}"


def measure_loads(settings, pids, model, chips, pairs):
    tracks = itertools.cycle(map(str, range(32)))
    with Client(settings.host, settings.port) as client:
        loads = {
            "direct, 32 in flight": (256, lambda batch: client.recognize_many(batch, model=model)),
            "direct, one by one": (
                32,
                lambda batch: (client.recognize(c, model=model) for c in batch),
            ),
            "streamed, 32 in flight": (
                96,
                lambda batch: client.stream(Frame(chip, next(tracks), model) for chip in batch),
            ),
        }
        rows = [
            [
                load,
                *measure_overhead(
                    send_requests, [*itertools.islice(itertools.cycle(chips), n)], pids, pairs
                ),
            ]
            for load, (n, send_requests) in loads.items()
        ]
    print_table(["load", ">CPU µs/chip", ">metrics add", ">95% interval"], rows)
    before_s = read_cpu_s(pids)
    for _, name in itertools.product(range(50), SERVERS):
        fetch_page(settings.get_metrics_url(name))
    scrape_s = (read_cpu_s(pids) - before_s) / 50
    print(f"A scrape takes {scrape_s * 1e3:.1f} ms: {scrape_s / SCRAPE_INTERVAL_S:.2%} of a core.")


def main(
    model: str,
    data: Annotated[Path, typer.Option(help="A directory of labelled chips.")],
    pairs: int = 300,
):
    reuse_freed_memory()
    chips = [example.chip.pixels for example in load_dataset(data).examples]
    user_settings = Settings.from_environment()
    with tempfile.TemporaryDirectory() as home:
        Path(home, "models").symlink_to(user_settings.models_directory)
        settings = msgspec.structs.replace(user_settings, home=home, redis_url=None)
        commands = [[sys.executable, __file__, "--serve", name] for name in SERVERS]
        environment = os.environ | settings.to_environment()
        redis, *servers = (
            ChildProcess(c, environment) for c in [build_redis_command(settings), *commands]
        )
        try:
            while not all(is_serving(name, settings) for name in SERVERS):
                if any(child.process.poll() is not None for child in (redis, *servers)):
                    raise RuntimeError("a server stopped while starting")
                time.sleep(0.2)
            pids = [server.process.pid for server in servers]
            for thread in (thread for pid in pids for thread in psutil.Process(pid).threads()):
                os.sched_setaffinity(thread.id, {SERVER_CORE})
            with pin_to_core(CLIENT_CORE):
                measure_loads(settings, pids, model, chips, pairs)
        finally:
            stop_children(servers)
            stop_children([redis])


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve_with_metrics_switch(sys.argv[2])
    else:
        typer.run(main)
