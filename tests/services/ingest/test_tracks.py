"""Tracks, duplicates, lookups and watching, through the client."""

import itertools
import queue
from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from rangeline import Frame
from rangeline.shared.errors import ConflictError, ExpiredError, InvalidInputError


def test_resending_a_frame_is_idempotent(client, files, track):
    frames = [Frame(file, track, "rlat", id=str(index)) for index, file in enumerate(files[:3])]
    first = list(client.stream(frames[:2]))
    assert client.submit(frames[0]) is False
    repeated = list(client.stream([*frames, frames[2]]))
    assert repeated[:2] == [replace(result, duplicate=True) for result in first]
    assert [result.chips for result in repeated] == [1, 2, 3, 3]
    assert client.end_track(track) == 3


def test_ended_track_retains_results_and_frees_its_name(client, files, track):
    old = client.send(Frame(files[0], track, "rlat", id="1"))
    client.end_track(track)
    assert client.result(track, "1") == old
    new = client.send(Frame(files[1], track, "sarnet", id="1"))
    assert (new.model, new.chips) == ("sarnet", 1)


@pytest.mark.parametrize("model", ["rlat", "sarnet", ""])
def test_ending_a_track_invalidates_its_cached_model(client, files, track, model):
    for file in files[:3]:
        client.submit(Frame(file, track, "rlat"))
    client.end_track(track)
    [new] = client.stream([Frame(files[0], track, model)])
    assert (new.model, new.chips) == (model, 1 if model else 0)
    assert model or "must name a model" in new.error


def test_track_is_pinned_to_its_first_model(client, files, track):
    with pytest.raises(InvalidInputError, match="must name a model"):
        client.submit(Frame(files[0], track))
    client.submit(Frame(files[0], track, "rlat"))
    with pytest.raises(ConflictError, match="began with rlat@1"):
        client.submit(Frame(files[1], track, "sarnet"))
    assert client.send(Frame(files[1], track)).chips == 2


def test_names_that_resemble_redis_keys_do_not_collide(client, files, track):
    pairs = [(f"{track}:frame", "a"), (track, "frame:a"), (track + " é*{}", "released")]
    results = client.stream(Frame(files[0], name, "rlat", id=id) for name, id in pairs)
    assert [(r.track, r.frame, r.chips) for r in results] == [(*pair, 1) for pair in pairs]


def test_result_includes_capture_time(client, files, track):
    capture_time = datetime(1995, 9, 2, 8, 40, 1, 250_000, UTC)
    result = client.send(Frame(files[0], track, "rlat", capture_time=capture_time))
    assert result.capture_time_ns == 810031201_250_000_000
    assert result.capture_time_ns < result.accept_time_ns <= result.answer_time_ns


def test_watch_filters_replays_and_resumes(client, files, track):
    with client.watch(track) as live:
        frames = [Frame(f, name, "rlat") for f in files[:4] for name in (track, f"{track}-other")]
        sent = list(client.stream(frames))[::2]
        assert list(itertools.islice(live, 4)) == sent
    with client.watch(track, from_start=True) as replay:
        assert list(itertools.islice(replay, 4)) == sent
    with client.watch(track, after=sent[1].cursor) as resumed:
        assert list(itertools.islice(resumed, 2)) == sent[2:]
    assert list(resumed) == []


def test_watch_rejects_malformed_and_unknown_cursors(client):
    with pytest.raises(InvalidInputError, match="not a cursor"):
        client.watch(after="yesterday")
    with pytest.raises(ExpiredError):
        client.watch(after="1-999999999")


def test_live_source_gets_each_result_before_its_next_frame(client, files, track):
    sensor = queue.SimpleQueue()
    results = client.stream(iter(sensor.get, None))
    for chip_count, file in enumerate(files[:3], 1):
        sensor.put(Frame(file, track, "rlat"))
        assert next(results).chips == chip_count
    sensor.put(None)
    assert list(results) == []


def test_source_error_is_raised_after_earlier_results(client, files, track):
    def generate_frames():
        yield Frame(files[0], track, "rlat")
        raise OSError("unplugged")

    results = client.stream(generate_frames())
    assert next(results).chips == 1
    with pytest.raises(OSError, match="unplugged"):
        next(results)
