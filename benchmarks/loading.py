"""Dataset loading speed on one core, and the growth of time and memory at ten times the data.

    python benchmarks/loading.py [DIRECTORY]

Without a directory it loads simulated 128×128 Phoenix chips. The files are in the page cache, and
each figure is the best of three fresh processes.
"""

import multiprocessing
import resource
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from rangeline.shared.chips import Chip, GroundTruth
from rangeline.shared.readers import encode_phoenix
from rangeline.training.data import load_dataset

SIMULATED_CHIP_COUNT = 700


def write_speckle(directory: Path) -> None:
    rng = np.random.default_rng(0)
    for index in range(SIMULATED_CHIP_COUNT):
        pixels = rng.standard_normal((128, 256), np.float32).view(np.complex64)
        truth = GroundTruth(label=f"class{index % 3}", azimuth_deg=index / 2, synthetic=True)
        path = directory / f"class{index % 3}" / f"{index:05}.000"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode_phoenix(Chip(pixels=pixels, kind="complex"), truth))


def time_loading(directory: Path) -> tuple[float, int, float]:
    """Load `directory`. Return the CPU seconds, the chip count, and the added peak MiB."""
    before_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    started = time.process_time()
    chip_count = len(load_dataset(directory).examples)
    seconds = time.process_time() - started
    after_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, chip_count, (after_kib - before_kib) / 1024


def measure_best_of_three(directory: Path) -> tuple[float, float]:
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        seconds, chip_count, mib = min(pool.map(time_loading, [directory] * 3, chunksize=1))
    print(
        f"{chip_count:7,} chips {seconds:6.2f} s {chip_count / seconds:7,.0f} chips/s "
        f"{mib:7,.0f} MiB"
    )
    return seconds, mib


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        once, tenfold = Path(temporary_directory, "once"), Path(temporary_directory, "tenfold")
        if sys.argv[1:]:
            shutil.copytree(sys.argv[1], once)
        else:
            write_speckle(once)
        for copy in range(10):
            shutil.copytree(once, tenfold / f"scene{copy}", copy_function=create_hard_link)
        (seconds, mib), (seconds_10, mib_10) = (
            measure_best_of_three(once),
            measure_best_of_three(tenfold),
        )
    print(f"Ten times the data: {seconds_10 / seconds:.1f}× time, {mib_10 / mib:.1f}× memory.")


def create_hard_link(source: str, target: str) -> None:
    Path(target).hardlink_to(source)


if __name__ == "__main__":
    main()
