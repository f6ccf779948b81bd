"""Every reader, call and command, at its usual size and at ten times that.

    PYTHONPATH=tests python benchmarks/wide.py SEQUENCE_MODEL IMAGE_MODEL --data DIR

DIR holds complex chips of the first model's classes. Times are from the caller's side.
"""

import itertools
import os
import secrets
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import servers
import typer
from benchmark_stack import run_benchmark_stack
from loads import LoadProfile

from rangeline import Frame
from rangeline.services.cli.output.console import format_number, print_table
from rangeline.shared.models import ModelStore
from rangeline.shared.preprocessing import crop_centre
from rangeline.shared.readers import decode_chip
from rangeline.training.data import load_dataset
from support import chip_files


def measure_median_ms(operation, rounds):
    def time_once():
        started_s = time.perf_counter()
        operation()
        return (time.perf_counter() - started_s) * 1e3

    return statistics.median(time_once() for _ in range(rounds))


def generate_reader_cases(temporary_directory):
    to_grey_levels = chip_files.to_grey_levels
    writers = {
        "Phoenix": chip_files.build_phoenix,
        ".npy": chip_files.build_npy,
        ".mat": lambda pixels: chip_files.build_mat(chip_files.build_sample_variables(pixels)),
        "MATLAB 7.3": lambda pixels: chip_files.build_mat_7_3(
            chip_files.build_sample_variables(pixels)
        ),
        "SICD": lambda pixels: chip_files.write_sicd(
            temporary_directory / "chip.nitf", pixels
        ).read_bytes(),
        "PNG": lambda pixels: chip_files.build_image(to_grey_levels(pixels)),
        "JPEG": lambda pixels: chip_files.build_image(to_grey_levels(pixels), "jpeg"),
        "TIFF": lambda pixels: chip_files.build_tiff(np.abs(pixels)),
    }
    for name, write in writers.items():
        files = (write(chip_files.generate_speckle((side, side))) for side in (128, 405))
        yield f"Read {name}", "128² pixels", 21, [partial(decode_chip, file) for file in files]


def generate_call_cases(stack, models, chips):
    client = stack.client

    def take_chips(count):
        return [*itertools.islice(itertools.cycle(chips), count)]

    def stream_track(model, count):
        name = secrets.token_hex(4)
        assert not any(
            r.error for r in client.stream(Frame(c, name, model) for c in take_chips(count))
        )
        client.end_track(name)

    def stream_single_frame_tracks(model, count):
        frames = (Frame(chip, secrets.token_hex(4), model) for chip in take_chips(count))
        assert not any(result.error for result in client.stream(frames))

    def recognize_many(model, count):
        assert not any(
            answer.error for answer in client.recognize_many(take_chips(count), model=model)
        )

    def recognize_target(model, count):
        client.recognize(take_chips(count), model=model)

    def infer_open_protocol(model, count):
        stored_model = ModelStore(stack.settings.models_directory).open_model(model)
        server = servers.connect_rangeline(
            stack, "standard", stored_model, LoadProfile("", count, 1)
        )
        list(server.send_requests(iter([np.array(take_chips(count))])))

    for model, (name, operation, count, unit) in itertools.product(
        models,
        [
            ("recognize", recognize_target, 16, "chips of a target"),
            ("recognize_many", recognize_many, 100, "targets"),
            ("ModelInfer", infer_open_protocol, 16, "rows"),
            ("stream", stream_track, 1000, "frames of a track"),
            ("stream", stream_single_frame_tracks, 100, "tracks of one chip"),
        ],
    ):
        sizes = [partial(operation, model, count * times) for times in (1, 10)]
        yield f"{name}, {model}", f"{count:,} {unit}", 1 if count > 100 else 5, sizes


def generate_command_cases(stack, model, data, temporary_directory):
    def run_command(*arguments):
        command = [sys.executable, "-m", "rangeline", *map(str, arguments)]
        environment = os.environ | stack.settings.to_environment()
        subprocess.run(command, env=environment, check=True, capture_output=True)

    def write_workload(stream_count):
        names = itertools.cycle(["sarnet", "resnet18", "mobilenet-v2"])
        streams = (
            f'[[streams]]\nname = "s{n}"\nmodel = "architecture:{next(names)}"\n'
            f"frames_per_s = {20 + 7 * n}\nlatency_ms = {30 + n}\n"
            for n in range(stream_count)
        )
        (path := temporary_directory / f"{stream_count}.toml").write_text("".join(streams))
        return path

    for copy in range(10):
        shutil.copytree(data, temporary_directory / "tenfold" / f"scene{copy}")
    directories = data, temporary_directory / "tenfold"
    base_size = f"{len(load_dataset(data).examples)} chips"
    search = "search", "rlat", "--name", "timed", "--trials", 2, "--epochs", 1, "--data"
    for name, arguments in {
        "inspect": ["inspect"],
        "send": ["send", "--model", model, "--quiet"],
        "evaluate": ["evaluate", model, "--data"],
        "evaluate --report": [
            "evaluate",
            model,
            "--report",
            temporary_directory / "page.html",
            "--data",
        ],
        "search, two trials of an epoch": search,
    }.items():
        yield (
            f"rangeline {name}",
            base_size,
            1,
            [partial(run_command, *arguments, directory) for directory in directories],
        )
    networks = [partial(run_command, "cost", name) for name in ("resnet18", "densenet201")]
    yield "rangeline cost", "resnet18; densenet201", 3, networks
    yield (
        "rangeline plan",
        "3 streams",
        1,
        [partial(run_command, "plan", write_workload(n)) for n in (3, 30)],
    )


def main(
    sequence_model: str,
    image_model: str,
    data: Annotated[Path, typer.Option(help="A directory of labelled chips.")],
):
    chips = [crop_centre(e.chip.pixels, 128, 128) for e in load_dataset(data).examples]
    with tempfile.TemporaryDirectory() as directory, run_benchmark_stack() as stack:
        cases = itertools.chain(
            generate_reader_cases(Path(directory)),
            generate_call_cases(stack, (sequence_model, image_model), chips),
            generate_command_cases(stack, sequence_model, data, Path(directory)),
        )
        rows = [
            [
                name,
                base_size,
                *(format_number(measure_median_ms(operation, rounds)) for operation in sizes),
            ]
            for name, base_size, rounds, sizes in cases
        ]
    print_table(["operation", "base size", ">ms", ">ms at 10×"], rows)


if __name__ == "__main__":
    typer.run(main)
