"""`recognize --fuse` and `--explain`."""

import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from support.harness import build_environment, run_cli


def test_fused_files_match_a_direct_call_and_an_invalid_file_is_reported(
    stack, client, files, tmp_path
):
    (invalid_path := tmp_path / "empty.npy").touch()
    process = run_cli(
        stack, "recognize", *files[:3], invalid_path, "--model", "both", "--fuse", "--json"
    )
    result, expected = json.loads(process.stdout), client.recognize(files[:3], model="both")
    assert (result["chips"], result["file"]) == (3, str(files[2]))
    assert result["probabilities"] == pytest.approx(expected.probabilities, abs=1e-5)
    assert process.returncode == 1
    assert str(invalid_path) in process.stderr


def test_explanation_of_an_ensemble_needs_no_torch_and_keeps_stdout_json(stack, files, tmp_path):
    np.save(
        clutter_path := tmp_path / "clutter.npy", np.random.default_rng(0).rayleigh(size=(64, 64))
    )
    program = (
        "import runpy, sys; sys.modules['torch'] = None; "
        "runpy.run_module('rangeline', run_name='__main__')"
    )
    arguments = ["recognize", clutter_path, *files[:4], "--model", "both", "--json", "--explain"]
    process = subprocess.run(
        [sys.executable, "-c", program, *arguments, figure_path := tmp_path / "figure.png"],
        env=build_environment(stack),
        capture_output=True,
        text=True,
        check=True,
    )
    assert len([json.loads(line) for line in process.stdout.splitlines()]) == 5
    assert f"{clutter_path}  No label" in process.stderr
    assert "The target score" in process.stderr
    assert "Explained 4 of 5 targets" in process.stderr
    with Image.open(figure_path) as figure:
        assert figure.format == "PNG"


def test_model_without_a_threshold_is_explained(stack, files, tmp_path):
    path = tmp_path / "figure.png"
    process = run_cli(stack, "recognize", files[0], "--model", "looks", "--explain", path)
    assert process.returncode == 0, process.stderr
    assert "the model has no threshold" in process.stderr


def test_unsupported_figure_format_is_an_error(stack, files, tmp_path):
    path = tmp_path / "figure.txt"
    process = run_cli(stack, "recognize", files[0], "--model", "rlat", "--explain", path)
    assert process.returncode == 1
    assert f"{path} cannot be written" in process.stderr
    assert not list(tmp_path.iterdir())
