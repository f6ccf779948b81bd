"""The Lua scripts that maintain tracks and results, on a real Redis."""

import asyncio
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import redis
from hypothesis import example, given
from hypothesis import strategies as st

from rangeline.services.runtime import redis_client
from rangeline.services.runtime.redis_client import connect_async_redis
from rangeline.services.streams import (
    FrameConsumer,
    FrameHeader,
    FrameOutcome,
    FrameProducer,
    PreprocessedFrame,
    QueueRegistry,
    ResultReader,
)
from rangeline.services.streams.keys import GROUP, QUEUE
from rangeline.shared.models import Manifest, Member, StoredModel
from rangeline.shared.preprocessing import ProfilePreprocessor
from rangeline.shared.results import Result
from rangeline.shared.settings import Settings


@pytest.fixture(scope="module", autouse=True)
def long_connect_timeout():
    """Extend the connect timeout for a busy machine, since these tests do not retry."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(redis_client._OPTIONS, "socket_connect_timeout", 30)
        yield


class Streams:
    """A producer, a consumer and a result reader for one profile model, on an empty database."""

    def __init__(self, url, **preprocessor_options):
        redis.Redis.from_url(url).flushdb()
        settings = Settings(redis_url=url)
        self.redis = connect_async_redis(settings)
        self.preprocessor = ProfilePreprocessor(rows=16, **preprocessor_options)
        member = Member(name="m", architecture="rlat", preprocessor=self.preprocessor)
        manifest = Manifest(classes=("a",), members=(member,))
        self.model = StoredModel(name="m", version=1, manifest=manifest, directory=Path())
        self.producer = FrameProducer(self.redis, settings)
        self.results = ResultReader(self.redis, settings)
        self.consumer = FrameConsumer(self.redis, self.model.ref, settings)

    async def accept_chips(self, track, chips):
        headers = (
            FrameHeader(track=track, frame=str(n), accept_time_ns=0) for n in range(len(chips))
        )
        return await self.producer.accept_frames(
            [
                PreprocessedFrame(h, self.model, (c,), True)
                for h, c in zip(headers, chips, strict=True)
            ]
        )

    async def publish_entries(self, entries, needs_previous_scores=False, should_crash=False):
        """Publish results for `entries`. With `should_crash`, stop after recording the outcomes."""

        def build_results(segments):
            if should_crash:
                raise InterruptedError
            headers = [outcome.header for segment in segments for outcome in segment.outcomes]
            return [Result(track=h.track, frame=h.frame) for h in headers], [b""] * len(segments)

        outcomes = [FrameOutcome(entry_id=entry.id, header=entry.header) for entry in entries]
        with suppress(InterruptedError):
            await self.consumer.publish_results(
                entries,
                outcomes,
                build_results,
                needs_previous_scores=needs_previous_scores or should_crash,
            )

    async def filter_pending(self, entries):
        reply = await self.redis.call("XPENDING", QUEUE + self.model.ref, GROUP, "-", "+", 100)
        return [entry for entry in entries if entry.id in {id for id, *_ in reply}]

    async def read_published(self):
        pages = self.results.follow_results(await self.results.get_oldest_cursor())
        await anext(pages)
        return [(result.track, result.frame) for result in (await anext(pages))[0]]


@pytest.fixture(scope="module")
def url(redis_url):
    return f"{redis_url}/15"


def generate_profiles(counts):
    rng = np.random.default_rng(0)
    return [rng.standard_normal((count, 16), np.float32) for count in counts]


@given(
    st.lists(st.integers(1, 20), min_size=1, max_size=20), st.integers(1, 40), st.integers(1, 40)
)
def test_lua_sequence_matches_the_preprocessor(url, counts, length, history):
    async def run_scenario():
        streams, chips = (
            Streams(url, sequence_length=length, history=history),
            generate_profiles(counts),
        )
        await streams.accept_chips("t", chips)
        entries = await streams.consumer.read_entries(100)
        assert len(entries) == len(chips)
        for chip_count, entry in enumerate(entries, 1):
            [sequence] = entry.get_inputs(streams.model.manifest)
            np.testing.assert_array_equal(
                sequence, streams.preprocessor.build_sequence(chips[:chip_count])
            )
        await streams.redis.close()

    asyncio.run(run_scenario())


_BATCHES = st.tuples(
    st.lists(st.integers(0, 11), min_size=1, unique=True), st.booleans(), st.booleans()
)


@given(st.lists(_BATCHES), st.permutations(range(12)))
@example([([1], False, False), ([0], False, True)], range(12))
def test_results_are_published_once_and_in_order_for_any_schedule(url, batches, final_order):
    async def run_scenario():
        streams = Streams(url)
        for track in "ab":
            await streams.accept_chips(track, generate_profiles([1] * 6))
        entries = await streams.consumer.read_entries(100)
        await asyncio.gather(
            *(
                streams.publish_entries([entries[index] for index in batch], *options)
                for batch, *options in batches
            )
        )
        for entry in await streams.filter_pending([entries[index] for index in final_order]):
            await streams.publish_entries([entry])
        published = await streams.read_published()
        for track in "ab":
            assert [frame for name, frame in published if name == track] == [*"012345"]
        assert await QueueRegistry(streams.redis).get_backlogs() == {"m@1": (0, 0)}
        await streams.redis.close()

    asyncio.run(run_scenario())


def test_late_frame_publishes_more_results_than_lua_can_unpack(url):
    async def run_scenario():
        streams = Streams(url, sequence_length=1)
        await streams.accept_chips("t", generate_profiles([1] * 8100))
        first, *rest = await streams.consumer.read_entries(8100)
        await streams.publish_entries(rest, needs_previous_scores=True)
        await streams.publish_entries([first])
        assert await QueueRegistry(streams.redis).get_backlogs() == {"m@1": (0, 0)}
        await streams.redis.close()

    asyncio.run(run_scenario())


def test_ended_track_frees_its_history_and_publishes_queued_frames(url):
    async def run_scenario():
        streams = Streams(url)
        await streams.accept_chips("t", generate_profiles([8] * 3))
        assert await streams.producer.end_track("t") == 3
        [key] = await streams.redis.call("KEYS", "*:track:t")
        assert await streams.redis.call("MEMORY", "USAGE", key) < 1500
        assert await streams.accept_chips("t", generate_profiles([8])) == ["accepted"]
        await streams.publish_entries(await streams.consumer.read_entries(100))
        assert [frame for _, frame in await streams.read_published()] == [*"0120"]
        await streams.redis.close()

    asyncio.run(run_scenario())
