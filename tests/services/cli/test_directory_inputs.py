"""`recognize DIRECTORY` and `send DIRECTORY` give a result for each readable file."""

import json
import os
from pathlib import Path

import pytest

from rangeline.shared.read_options import DEFAULT_READING
from rangeline.training.data import list_input_files
from support import chip_files as files
from support.harness import run_cli


@pytest.mark.parametrize("command", ["recognize", "send"])
def test_each_readable_file_gets_a_result(stack, sim_few, tmp_path, command):
    pixels = sim_few.examples[0].chip.pixels
    image = files.build_image(files.to_grey_levels(pixels))
    contents = dict.fromkeys(["top.png", "day1/am/1.png", "day1/pm/2.png", "day2/3.png"], image)
    contents["T72/mislabelled.000"] = files.build_phoenix(pixels, label="bmp2_tank")
    expected_paths = [
        str(files.write_file(tmp_path / name, data)) for name, data in contents.items()
    ]

    def run_command():
        process = run_cli(stack, command, tmp_path, "--model", "rlat", "--json")
        paths = [json.loads(line)["file"] for line in process.stdout.splitlines()]
        assert sorted(paths) == sorted(expected_paths), process.stderr
        return process

    assert run_command().returncode == 0
    damaged_path = files.write_file(tmp_path / "day2/damaged.png", image[:200])
    process = run_command()
    assert process.returncode == 1
    assert process.stderr.count(str(damaged_path)) == 1


def test_empty_directory_does_not_block_other_arguments(stack, sim_few, tmp_path):
    process = run_cli(stack, "recognize", tmp_path, sim_few.examples[0].path, "--model", "rlat")
    assert (process.returncode, len(process.stdout.splitlines())) == (1, 1)
    assert f"{tmp_path} holds no chips" in process.stderr


def test_unreadable_subdirectory_is_listed_beside_readable_files(tmp_path, monkeypatch):
    path = files.write_file(tmp_path / "chip.npy", files.build_npy(files.generate_speckle()))
    (private_directory := tmp_path / "private").mkdir()

    def scan_unless_private(directory, scandir=os.scandir):  # root ignores permission bits
        if Path(directory) == private_directory:
            raise PermissionError(13, "Permission denied", directory)
        return scandir(directory)

    monkeypatch.setattr(os, "scandir", scan_unless_private)
    assert list_input_files(tmp_path, DEFAULT_READING) == ([path, private_directory], {})
