"""Expansion of a directory argument into chip files."""

from pathlib import Path

from rangeline.services.cli.output.console import print_notice
from rangeline.shared.errors import InvalidInputError
from rangeline.shared.read_options import Reading
from rangeline.training.data import ScanEntry, describe_skipped, label_input_files, list_input_files


def list_chip_files(directory: Path, reading: Reading) -> list[Path]:
    """Return the chip files, damaged ones included. Skipped files are counted on stderr."""
    paths, skipped = list_input_files(directory, reading)
    if not paths:
        raise InvalidInputError(
            f"{directory} holds no chips. Run `rangeline inspect` on it to see what is skipped."
        )
    if skipped:
        print_notice(describe_skipped(skipped))
    return paths


def scan_chip_files(directory: Path, explicit_options: Reading) -> list[ScanEntry[None]]:
    """Return the path, class label and ground truth of each chip file in `directory`."""
    return label_input_files(
        directory, list_chip_files(directory, explicit_options), explicit_options
    )
