"""The Redis data of release 0.1.0 is still readable, and is still the format that is written."""

import asyncio
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import redis

from rangeline.services.inference.track_results import build_results
from rangeline.services.runtime.redis_client import connect_async_redis
from rangeline.services.streams import (
    DeadLetterQueue,
    FrameConsumer,
    FrameHeader,
    FrameOutcome,
    FrameProducer,
    PreprocessedFrame,
    QueueRegistry,
    ResultReader,
)
from rangeline.shared.models import Manifest, Member, StoredModel
from rangeline.shared.preprocessing import ImagePreprocessor, ProfilePreprocessor
from rangeline.shared.settings import Settings

SEQUENCES = ProfilePreprocessor(rows=16, sequence_length=3, history=4)
IMAGES = ImagePreprocessor(rows=16, columns=16, history=2)
MEMBERS = tuple(
    Member(name=name, architecture="any", preprocessor=preprocessor)
    for name, preprocessor in (("s", SEQUENCES), ("i", IMAGES))
)
MODEL = StoredModel(
    name="m", version=1, manifest=Manifest(classes=("a", "b"), members=MEMBERS), directory=Path()
)


def encode_profiles(*numbers):
    """Encode the profiles of the frames `numbers`. Frame N's one profile has N in every cell."""
    return np.repeat(np.float32(numbers), 16).tobytes()


def encode_image(number):
    return np.full(16 * 16, number, np.float32).tobytes()


def encode_scores(number):
    return np.float32([[0, 0, 0], [number, 0, 0]]).tobytes()


def encode_header_fields(track, number):
    """Return the MessagePack fields of a frame header, without the map's length prefix."""
    return b"\xa5track%c%s\xa5frame\xa2f%d" % (0xA0 + len(track), track, number) + (
        b"\xa6source\xa5radar\xafcapture_time_ns\x07\xaeaccept_time_ns\x08"
    )


def build_entry_fields(track, track_id, sequence_number, sequence):
    return {
        b"track": track_id,
        b"place": sequence_number,
        b"header": b"\x85" + encode_header_fields(track, sequence[-1]),
        b"input:s": encode_profiles(*sequence),
        b"input:i": encode_image(sequence[-1]),
    }


# What 0.1.0 stored for the scenario of `run_scenario`, under the prefix `rangeline:1:`.
SUCCESS_RESULT = (
    b"\x8b\xa5model\xa1m\xa7version\x01\xa5label\xa1a\xadprobabilities"
    b"\x82\xa1a\xcb?\xe0\0\0\0\0\0\0\xa1b\xcb?\xe0\0\0\0\0\0\0\xa5chips\x01"
    + encode_header_fields(b"live", 0)
    + b"\xaeanswer_time_ns\x09"
)
ERROR_RESULT = (
    b"\x89\xa5model\xa1m\xa7version\x01\xa5error\xa9it failed"
    + encode_header_fields(b"live", 1)
    + b"\xaeanswer_time_ns\x09"
)
STREAMS = {
    "queues": {b"1700000000000-0": {b"model": b"m@1"}},
    "frames:m@1": {
        b"1700000000002-0": build_entry_fields(
            b"live", b"1", b"3", [0, 1, 2]
        ),  # pending on a dead consumer
        b"1700000000003-0": build_entry_fields(
            b"live", b"1", b"4", [0, 2, 3]
        ),  # recorded, not published
        b"1700000000004-0": build_entry_fields(b"live", b"1", b"5", [1, 3, 4]),
        b"1700000000005-0": build_entry_fields(b"reused", b"2", b"1", [1]),
        b"1700000000006-0": build_entry_fields(b"reused", b"3", b"1", [2]),
    },
    "results": {
        b"1700000000007-1": {b"result": SUCCESS_RESULT},
        b"1700000000007-2": {b"result": ERROR_RESULT},
    },
    "dead-letters": {
        b"1700000000007-2": {b"result": ERROR_RESULT}
        | build_entry_fields(b"live", b"1", b"2", [0, 1])
    },
}
TRACK_FIELDS = {
    b"model": b"m@1",
    b"members": b'[{"name":"s","profile_bytes":64,"history":4,"length":3},{"name":"i"}]',
    b"begun": b"0-0",
}
ONE_QUEUED_FRAME = TRACK_FIELDS | {b"accepted": b"1", b"released": b"0", b"profiles:s": b"1"}
HASHES = {
    "track:live": TRACK_FIELDS
    | {b"id": b"1", b"accepted": b"5", b"released": b"2", b"profiles:s": b"5"}
    | {b"profile:s:%d" % slot: encode_profiles(number) for slot, number in enumerate([4, 1, 2, 3])}
    | {b"frame:f0": b"1700000000007-1", b"frame:f1": b"1700000000007-2"}
    | {b"frame:f2": b"", b"frame:f3": b"", b"frame:f4": b"", b"memory": encode_scores(0)}
    | {
        b"outcome:4": b"\x83\xa5entry\xc4\x0f1700000000003-0\xa6header\x85%s\xa8evidence\xc4\x18%s"
        % (encode_header_fields(b"live", 3), encode_scores(3))
    },
    "retired:2": ONE_QUEUED_FRAME | {b"id": b"2", b"frame:f1": b"", b"ended": b"1"},
    "track:reused": ONE_QUEUED_FRAME
    | {b"id": b"3", b"frame:f2": b"", b"profile:s:0": encode_profiles(2)},
}
QUEUE = "rangeline:1:frames:m@1"


@pytest.fixture
def settings(redis_url, monkeypatch):
    monkeypatch.setattr(time, "time_ns", lambda: 9)
    redis.Redis.from_url(url := f"{redis_url}/15").flushdb()
    return Settings(redis_url=url)


def build_frame(track, number):
    header = FrameHeader(
        track=track, frame=f"f{number}", source="radar", capture_time_ns=7, accept_time_ns=8
    )
    inputs = (
        np.frombuffer(encode(number), np.float32) for encode in (encode_profiles, encode_image)
    )
    return PreprocessedFrame(header, MODEL, tuple(inputs), can_start_track=True)


async def publish_entries(consumer, entries, failing_frame=""):
    outcomes = [
        FrameOutcome(entry_id=e.id, header=e.header, error="it failed")
        if e.header.frame == failing_frame
        else FrameOutcome(
            entry_id=e.id, header=e.header, scores=encode_scores(int(e.header.frame[1:]))
        )
        for e in entries
    ]
    return await consumer.publish_results(
        entries, outcomes, partial(build_results, MODEL), needs_previous_scores=True
    )


async def run_scenario(settings):
    client = connect_async_redis(settings)
    producer, consumer = FrameProducer(client, settings), FrameConsumer(client, "m@1", settings)
    await producer.accept_frames(
        [*(build_frame("live", n) for n in range(5)), build_frame("reused", 1)]
    )
    await producer.end_track("reused")
    await producer.accept_frames([build_frame("reused", 2)])
    first, second, _, fourth = await consumer.read_entries(4)
    await asyncio.sleep(0.002)  # so that no cursor is also an entry's id
    await publish_entries(consumer, [first, second, fourth], failing_frame="f1")
    await client.close()


def test_written_data_matches_the_release(settings):
    asyncio.run(run_scenario(settings))
    admin, released_ids = redis.Redis.from_url(settings.redis_url), {}
    assert {key.decode().removeprefix("rangeline:1:") for key in admin.scan_iter()} == {
        *STREAMS,
        *HASHES,
        "track-count",
        "live-tracks",
    }
    for key, entries in STREAMS.items():
        actual = dict(admin.xrange(f"rangeline:1:{key}"))
        assert list(actual.values()) == list(entries.values())
        released_ids |= zip(actual, entries, strict=True)
    for key, fields in HASHES.items():
        actual = admin.hgetall(f"rangeline:1:{key}")
        for id, released in released_ids.items():
            actual = {name: value.replace(id, released) for name, value in actual.items()}
        assert actual == fields


def test_processing_resumes_from_data_of_the_release(settings):
    admin = redis.Redis.from_url(settings.redis_url)
    for key, entries in STREAMS.items():
        for id, fields in entries.items():
            admin.xadd(f"rangeline:1:{key}", fields, id)
    for key, fields in HASHES.items():
        admin.hset(f"rangeline:1:{key}", mapping=fields)
    admin.set("rangeline:1:track-count", 3)
    admin.zadd("rangeline:1:live-tracks", {"live": 2e12, "reused": 2e12})
    admin.xgroup_create(QUEUE, "inference", "1700000000003-0")
    admin.xclaim(QUEUE, "inference", "replica", 0, ["1700000000002-0"], idle=9000, force=True)

    async def resume_processing():
        client = connect_async_redis(settings)
        producer, consumer = FrameProducer(client, settings), FrameConsumer(client, "m@1", settings)
        assert await QueueRegistry(client).list_model_refs() == {"m@1"}
        assert await producer.fetch_pinned_models(["live"]) == {"live": "m@1"}
        first_result = await ResultReader(client, settings).find_result("live", "f0")
        assert first_result.probabilities["a"] == 0.5
        assert first_result.in_distribution_score is None
        failure, dead_letter = await DeadLetterQueue(client).find_entry("1700000000007-2")
        assert failure.error == "it failed"
        assert dead_letter.get_inputs(MODEL.manifest)[0].tobytes() == encode_profiles(0, 1)

        statuses = await producer.accept_frames([build_frame("live", 0), build_frame("live", 5)])
        assert statuses == ["duplicate", "accepted"]
        entries = await consumer.claim_stale_entries(9) + await consumer.read_entries(9)
        assert entries[-1].get_inputs(MODEL.manifest)[0].tobytes() == encode_profiles(2, 4, 5)
        results = await publish_entries(consumer, entries)
        await client.close()
        return results

    results = asyncio.run(resume_processing())
    assert [(r.track, r.frame, r.chips) for r in results] == [
        *(("live", f"f{number}", number + 1) for number in (2, 3, 4, 5)),
        ("reused", "f1", 1),
        ("reused", "f2", 1),
    ]
    fused_logits = [2 * np.log(r.probabilities["a"] / r.probabilities["b"]) for r in results]
    assert fused_logits == pytest.approx([1, 2.5, 3.5, 4.5, 1, 2])  # the mean of a track's last two
    assert admin.xlen(QUEUE) == 0
