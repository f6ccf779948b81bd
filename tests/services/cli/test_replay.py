"""`rangeline send` with a directory or a rate, and `rangeline watch`."""

import json
import signal
import subprocess
from collections import defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rangeline import Frame
from rangeline.services.cli.replay import interleave_sequences
from support.harness import RANGELINE, run_cli, run_cli_json, run_process


@given(st.lists(st.integers(1, 6), max_size=12), st.integers(1, 5))
def test_interleaving_limits_open_tracks_and_preserves_frame_order(lengths, track_count):
    sequences = [
        ("tank", [(index, position) for position in range(length)])
        for index, length in enumerate(lengths)
    ]
    paths_by_track, open_tracks = defaultdict(list), set()
    for frame in interleave_sequences(sequences, track_count, None):
        paths_by_track[frame.track].append(frame.path)
        open_tracks.add(frame.track)
        assert len(open_tracks) <= track_count
        if frame.is_last:
            open_tracks.remove(frame.track)
    assert not open_tracks
    assert sorted(paths_by_track.values()) == [files for _, files in sequences]


def test_directory_is_sent_as_paced_tracks_in_azimuth_order(stack, client, sim_few, track):
    options = "--model", "rlat", "--track", track, "--rate", 20, "--length", 4, "--tracks", 2
    lines = run_cli_json(stack, "send", sim_few.root, *options)
    paths_by_track = defaultdict(list)
    for line in lines:
        paths_by_track[line["track"]].append(line["file"])
        assert line["chips"] == len(paths_by_track[line["track"]])
    vehicles = [
        [str(sim_few.examples[index].path) for index in chips]
        for chips in sim_few.group_by_vehicle()
    ]
    assert sorted(paths_by_track.values()) == sorted(
        part for paths in vehicles for part in (paths[:4], paths[4:])
    )
    assert lines[0]["track"] != lines[1]["track"] != lines[2]["track"] == lines[0]["track"]
    # Only a lower bound, with a margin for a late first frame: host load can only slow it.
    assert lines[-1]["accept_time_ns"] - lines[0]["accept_time_ns"] > len(lines) / 20 * 0.3e9
    assert client.send(Frame(lines[0]["file"], lines[0]["track"], "rlat")).chips == 1  # a new track


def test_loop_runs_until_interrupted(stack, sim_few):
    command = [*RANGELINE, "send", sim_few.root, "--model", "rlat", "--rate", "200", "--loop"]
    with run_process([*command, "--json"], stack, stdout=subprocess.PIPE) as send:
        lines = [json.loads(send.stdout.readline()) for _ in range(2 * len(sim_few.examples))]
        send.send_signal(signal.SIGINT)
        send.communicate()
    assert send.returncode == 0
    assert len({(line["track"], line["chips"]) for line in lines}) == len(lines)


def test_loop_stops_if_every_frame_fails(stack, tmp_path, track):
    (invalid_path := tmp_path / "invalid").write_text("no chip")
    process = run_cli(stack, "send", invalid_path, "--model", "rlat", "--track", track, "--loop")
    assert process.returncode == 1
    assert process.stderr.count(str(invalid_path)) == 20


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["{directory}", "--model", "rlat", "--rate", "nan"], "--rate must be at least"),
        (["{directory}", "--model", "rlta"], "rlta"),
        (["{empty}", "--model", "rlat"], "holds no chips"),
        (["{file}", "--model", "rlat"], "--track"),
        (["{file}", "--model", "rlat", "--track", "t", "--length", "4"], "only to a directory"),
    ],
)
def test_invalid_arguments_give_a_one_line_error(
    stack, sim_few, tmp_path, arguments, expected_message
):
    paths = {"directory": sim_few.root, "empty": tmp_path, "file": sim_few.examples[0].path}
    process = run_cli(stack, "send", *(argument.format(**paths) for argument in arguments))
    [line] = process.stderr.splitlines()
    assert process.returncode == 1
    assert expected_message in line


def test_watch_resumes_a_track_after_a_cursor(stack, client, pixels, track):
    first, second = client.stream(Frame(chip, track, "rlat") for chip in pixels[:2])
    command = [*RANGELINE, "watch", "--track", track, "--after", first.cursor, "--json"]
    with run_process(command, stack, stdout=subprocess.PIPE) as watch:
        assert json.loads(watch.stdout.readline())["cursor"] == second.cursor
