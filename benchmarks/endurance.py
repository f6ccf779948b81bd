"""Memory over a million frames in short tracks, and Redis's CPU time per frame.

python benchmarks/endurance.py MODEL --data DIR
"""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import typer
from benchmark_stack import run_benchmark_stack

from rangeline import Frame
from rangeline.services.cli.output.console import print_table
from rangeline.services.runtime.redis_client import connect_redis
from rangeline.shared.preprocessing import crop_centre
from rangeline.training.data import load_dataset

REPORT_COUNT = 10


def main(
    model: str,
    data: Annotated[Path, typer.Option(help="A directory of labelled chips.")],
    tracks: int = 100_000,
    frames_per_track: int = 10,
):
    chips = [crop_centre(e.chip.pixels, 80, 80) for e in load_dataset(data).examples]
    frame_count, rows = tracks * frames_per_track, []
    frames = (
        Frame(chips[index % len(chips)], str(index // frames_per_track), model)
        for index in range(frame_count)
    )
    with run_benchmark_stack() as stack, ThreadPoolExecutor(8) as executor:
        redis, started_s = connect_redis(stack.settings), time.monotonic()
        for count, result in enumerate(stack.client.stream(frames, in_flight=256), 1):
            if result.error:
                raise RuntimeError(result.error)
            if result.chips == frames_per_track:
                executor.submit(stack.client.end_track, result.track)
            if count % (frame_count // REPORT_COUNT) == 0:
                cpu_us = sum(stack.processes["redis"].cpu_times()[:4]) / count * 1e6
                used_mib = redis.info("memory")["used_memory"] >> 20
                cells = *stack.get_resident_mib().values(), used_mib, f"{cpu_us:.0f}"
                rows.append([f"{count:,}", f"{time.monotonic() - started_s:.0f}", *cells])
    memory = [">ingest MiB", ">Redis MiB", ">inference MiB", ">Redis data MiB"]
    print_table([">frames", ">s", *memory, ">Redis µs/frame"], rows)


if __name__ == "__main__":
    typer.run(main)
