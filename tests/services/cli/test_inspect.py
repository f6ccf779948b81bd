"""`rangeline inspect`."""

import json
import os
import sys

import pytest
from PIL import Image

from rangeline.shared.settings import Settings
from support import chip_files as files
from support.harness import run_cli_in_process, run_cli_json

PIXELS = files.generate_speckle()


def run_inspect(*arguments):
    return run_cli_in_process("unused-home", "inspect", *arguments)


@pytest.fixture
def directory(tmp_path):
    for number, depression_deg in enumerate([15, 17, 17]):
        truth = {"serial": "132", "azimuth_deg": 10.5, "depression_deg": depression_deg}
        files.write_file(
            tmp_path / f"T72/{number}.015", files.build_phoenix(PIXELS, label="t72_tank", **truth)
        )
    files.write_file(tmp_path / "$x^$/1.png", files.build_image(files.to_grey_levels(PIXELS)))
    files.write_file(tmp_path / "T72/Thumbs.db", b"not a chip")
    return tmp_path


def test_file_metadata_is_printed(directory):
    path = directory / "T72/0.015"
    expected = {"file": str(path), "format": "phoenix", "shape": [40, 36], "complex": True}
    expected |= {"label": "t72_tank", "azimuth_deg": 10.5}
    assert json.loads(run_inspect(path, "--json").stdout).items() >= expected.items()
    assert "t72_tank, serial 132, azimuth 10.5°, depression 15°" in run_inspect(path).stdout


def test_directory_is_counted_by_class_serial_and_depression(directory):
    lines = [" ".join(line.split()) for line in run_inspect(directory).stdout.splitlines()]
    assert lines[-4:] == [
        "$x^$ - - real png magnitude 1",
        "T72 132 15° real phoenix complex 1",
        "T72 132 17° real phoenix complex 2",
        "Files skipped: 1 stray.",
    ]
    selected = run_inspect(directory, "--depression", 17, "--json").stdout.splitlines()
    assert [json.loads(line)["label"] for line in selected] == ["T72", "T72"]


def test_damaged_files_are_reported_and_others_are_printed(directory):
    for name in ("a.015", "b.015"):
        files.write_file(directory / "T72" / name, files.build_phoenix(PIXELS)[:-1])
    result = run_inspect(directory, directory / "missing", "--json")
    assert (result.exit_code, len(result.stdout.splitlines())) == (1, 4)
    assert all(
        cause in result.stderr for cause in ("a.015: is trunc", "b.015: is trunc", "missing")
    )


@pytest.mark.skipif(sys.platform != "linux", reason="other systems require valid Unicode names")
def test_non_ascii_names_are_printed_in_an_ascii_locale(tmp_path, monkeypatch):
    files.write_file(
        tmp_path / "café" / os.fsdecode(b"\xe9.png"),
        files.build_image(files.to_grey_levels(PIXELS)),
    )
    files.write_file(tmp_path / "танк/1.png", files.build_image(files.to_grey_levels(PIXELS)))
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    lines = run_cli_json(Settings(home=str(tmp_path)), "inspect", tmp_path)
    assert [line["label"] for line in lines] == ["café", "танк"]


def test_plot_has_one_chip_per_class(directory, tmp_path_factory):
    plot = tmp_path_factory.mktemp("plot") / "chips.png"
    assert "Plotted 2 of 2" in run_inspect(directory, "--plot", plot).stderr
    darkest, lightest = Image.open(plot).convert("L").getextrema()
    assert darkest < lightest
