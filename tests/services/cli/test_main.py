"""The CLI's help and startup, and the commands that have no test file of their own."""

import json
import re
import subprocess
import sys

import pytest
import typer

from rangeline import Frame
from rangeline.services.cli.main import app
from support.harness import create_settings, run_cli, run_cli_in_process, run_cli_json


def iterate_command_paths(command, words=()):
    yield words
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from iterate_command_paths(subcommand, (*words, name))


def test_help_fits_80_columns_without_truncation(tmp_path):
    for words in iterate_command_paths(typer.main.get_command(app)):
        _, *lines = run_cli_in_process(tmp_path, *words, "-h").stdout.splitlines()
        assert lines
        assert not [line for line in lines if len(line) > 80 or line.endswith("...")]


def test_help_shows_metavars_instead_of_python_types(tmp_path):
    for words in iterate_command_paths(typer.main.get_command(app)):
        help_text = run_cli_in_process(tmp_path, *words, "-h").stdout
        assert not re.findall(r"[<{](?:str|int|float|path|list)\b.*", help_text), words


def test_help_loads_no_heavy_dependency():
    command = [sys.executable, "-X", "importtime", "-m", "rangeline", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "typer" in modules
    assert not modules & {"numpy", "grpc", "redis", "torch"}


def test_help_lists_the_choices(tmp_path):
    assert "real|synthetic" in run_cli_in_process(tmp_path, "inspect", "-h").stdout
    assert "ingest|inference|jobs|cost" in run_cli_in_process(tmp_path, "serve", "-h").stdout


def test_recognize_expands_directories_and_continues_after_an_error(sim_store, sim_few, tmp_path):
    arguments = tmp_path / "absent", sim_few.root, "--model", "rlat", "--json"
    process = run_cli_in_process(sim_store.root.parent, "recognize", *arguments)
    recognized_paths = [json.loads(line)["file"] for line in process.stdout.splitlines()]
    assert sorted(recognized_paths) == sorted(str(example.path) for example in sim_few.examples)
    assert process.exit_code == 1
    assert "absent" in process.stderr


def test_end_track_releases_the_track_name(stack, client, pixels, track):
    client.send(Frame(pixels[0], track, "rlat"))
    assert run_cli_json(stack, "end-track", track) == [{"track": track, "frames": 1}]
    assert client.send(Frame(pixels[0], track, "sarnet")).chips == 1


@pytest.mark.parametrize("remote", [[], ["--remote"]])
def test_promote_prints_the_rollback_command(stack, tmp_path, track, remote):
    settings = create_settings(tmp_path, port=stack.port) if remote else stack
    for _ in range(2):
        run_cli_in_process(stack.home, "models", "ensemble", "rlat", "sarnet", "--name", track)
    process = run_cli(settings, "models", "promote", track, *remote)
    assert process.stdout.endswith(" ".join([f"promote {track}@1", *remote]) + "\n")
    summaries = run_cli_json(settings, "models", "list", *remote)
    assert [summary["live"] for summary in summaries if summary["model"] == track] == [False, True]


def test_remote_and_local_model_lists_are_equal(stack):
    local, remote = (
        run_cli_json(stack, "models", "list", *option) for option in ([], ["--remote"])
    )
    assert local == remote
    assert (
        next(summary for summary in remote if summary["model"] == "rlat")["validation_accuracy"]
        > 0.5
    )
