"""Parameter names in error messages are printed as flags."""

import numpy as np
import pytest
import typer

from rangeline.services.cli.main import app
from rangeline.services.cli.output.flag_names import _FLAGS, translate_parameter_names
from rangeline.services.cli.output.predictions import print_prediction
from rangeline.shared.errors import InvalidInputError
from rangeline.shared.results import Result
from support.harness import run_cli_in_process


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Set `reading.window`.", "Set --window."),
        ("Set `reading.scaling=decibel` or `reading.radar`.", "Set --scaling decibel or --radar."),
        ("Set `reading.content=profiles`.", "Set --profiles."),
        ("Set `selection.classes`.", "Set --class."),
        ("`batch` must be positive.", "--batch must be positive."),
    ],
)
def test_parameter_names_become_flags(message, expected):
    assert translate_parameter_names(message, {"--batch"}) == expected


@pytest.mark.parametrize(
    "message",
    [
        "Omit `input_size`.",
        "x.toml: unknown field `batch`.",
        "x.toml: Expected `int`, got `str`, at `batch`.",
        "Run `rangeline up`, or set `reading.forms`.",
        "reading.window/1.png is truncated.",
    ],
)
def test_file_keys_and_other_text_are_unchanged(message):
    assert translate_parameter_names(message, {"--batch"}) == message


def test_every_translated_flag_exists():
    def iterate_flags(command):
        yield from (flag for parameter in command.params for flag in parameter.opts)
        for subcommand in getattr(command, "commands", {}).values():
            yield from iterate_flags(subcommand)

    assert set(_FLAGS.values()) <= set(iterate_flags(typer.main.get_command(app)))


def test_command_error_names_its_flag(tmp_path):
    with pytest.raises(InvalidInputError, match=r"^--batch must"):
        run_cli_in_process(tmp_path, "cost", "rlat", "--batch", 0)


def test_frame_error_names_a_flag(capsys):
    print_prediction("a.png", Result(track="t", frame="1", error="Set `reading.window`."), False)
    assert capsys.readouterr().err == "error: a.png: Set --window.\n"


def test_reader_error_names_a_flag(tmp_path):
    np.save(path := tmp_path / "negative.npy", np.linspace(-40, 10, 4096).reshape(64, 64))
    assert "--scaling decibel" in run_cli_in_process(tmp_path, "inspect", path).stderr
