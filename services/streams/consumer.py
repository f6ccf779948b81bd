"""Inference's side of the streams: reads one model version's queue, and publishes its results."""

from collections.abc import Callable, Sequence
from typing import Any, Final

import msgspec

from rangeline.services.runtime.redis_client import BLOCK_MS, AsyncRedis
from rangeline.services.streams.entries import (
    FrameEntry,
    FrameOutcome,
    decode_entry,
    get_reply_items,
)
from rangeline.services.streams.keys import GROUP, QUEUE
from rangeline.services.streams.script import Script
from rangeline.shared.results import Result
from rangeline.shared.settings import Settings

_STALE_AFTER_MS: Final = 4000
_CONSUMER: Final = GROUP, "replica"
"""All replicas share one consumer name. Claims use idle time, so no consumer needs deleting."""

_encode: Final = msgspec.msgpack.Encoder().encode
_decode_outcome: Final = msgspec.msgpack.Decoder(FrameOutcome).decode


class TrackSegment(msgspec.Struct, frozen=True):
    """The outcomes of consecutive frames of one track."""

    track_id: bytes
    first_sequence_number: int
    outcomes: list[FrameOutcome]
    previous_scores: bytes = b""
    """The scores of the track's latest published frames, for fusion with these outcomes."""


type ResultBuilder = Callable[[Sequence[TrackSegment]], tuple[list[Result], list[bytes]]]
"""Returns a result per outcome, and per segment the scores to store for the track's next one."""


class FrameConsumer:
    """Reads the queue of one model version, with at-least-once delivery."""

    def __init__(self, redis: AsyncRedis, model_ref: str, settings: Settings) -> None:
        self._redis = redis
        self._key = QUEUE + model_ref
        self._record_script = Script(redis, "record", allow_oom=True)
        self._release_script = Script(redis, "release", allow_oom=True)
        self._retention = settings.max_results, settings.track_ttl_s * 1000
        self._claimed_ids: list[bytes] = []
        self._delivery_count = 0

    async def read_entries(self, count: int) -> list[FrameEntry]:
        """Return up to `count` undelivered entries, blocking for up to `BLOCK_MS` for the first."""
        limits = "COUNT", count, "BLOCK", BLOCK_MS
        reply = await self._redis.call(
            "XREADGROUP", "GROUP", *_CONSUMER, *limits, "STREAMS", self._key, ">"
        )
        entries = [decode_entry(item) for item in get_reply_items(reply)]
        self._claimed_ids, self._delivery_count = [entry.id for entry in entries], 1
        return entries

    async def claim_stale_entries(self, count: int) -> list[FrameEntry]:
        """Claim up to `count` pending entries that have been idle for `_STALE_AFTER_MS`.

        An entry that was delivered twice may be what crashes its consumers. It is claimed alone, so
        that it does not exhaust the delivery limit of other entries.
        """
        pending = await self._redis.call(
            "XPENDING", self._key, GROUP, "IDLE", _STALE_AFTER_MS, "-", "+", count
        )
        if not (delivery_counts := {entry_id: total for entry_id, _, _, total in pending}):
            return []
        redelivered_ids = [entry_id for entry_id, total in delivery_counts.items() if total > 1]
        self._claimed_ids = redelivered_ids[:1] or list(delivery_counts)
        self._delivery_count = delivery_counts[self._claimed_ids[0]] + 1
        return await self._claim_entries(_STALE_AFTER_MS)

    async def reclaim_entries(self) -> list[FrameEntry]:
        """Return the entries that a Redis outage left unpublished, without counting a delivery.

        They are read again, since a failover to a lagging replica may have lost some.
        """
        return await self._claim_entries(0) if self._claimed_ids else []

    async def _claim_entries(self, min_idle_ms: int) -> list[FrameEntry]:
        """Claim and return those of `_claimed_ids` that have been idle for `min_idle_ms`.

        The delivery count is set explicitly, so that a retry after a lost reply is idempotent.
        """
        arguments = min_idle_ms, *self._claimed_ids, "RETRYCOUNT", self._delivery_count
        items = await self._redis.call("XCLAIM", self._key, *_CONSUMER, *arguments)
        self._claimed_ids = [entry_id for entry_id, _ in items]
        return [decode_entry(item, self._delivery_count) for item in items]

    async def renew_claims(self, entries: Sequence[FrameEntry]) -> None:
        """Reset the idle time of `entries`, so that no other consumer claims them."""
        ids = [entry.id for entry in entries]
        await self._redis.call("XCLAIM", self._key, *_CONSUMER, 0, *ids, "JUSTID")

    async def publish_results(
        self,
        entries: Sequence[FrameEntry],
        outcomes: Sequence[FrameOutcome],
        build_results: ResultBuilder,
        *,
        needs_previous_scores: bool,
    ) -> list[Result]:
        """Publish, in track order, every result that `outcomes` unblock, and return those results.

        `outcomes` correspond to `entries`. An outcome whose predecessor is unpublished is stored
        until then. A frame is usually the next of its track, so a result that needs no previous
        scores is published optimistically. Only an out-of-order one costs the extra round trips.
        """
        unpublished = list(zip(entries, outcomes, strict=True))
        published: dict[bytes, Result] = {}
        if not needs_previous_scores:
            segments = [
                TrackSegment(entry.track_id, entry.sequence_number, [outcome])
                for entry, outcome in unpublished
            ]
            published = await self._publish_segments(segments, build_results, recorded=False)
            unpublished = [
                (entry, outcome) for entry, outcome in unpublished if entry.id not in published
            ]
        if unpublished and (segments := await self._record_outcomes(unpublished)):
            published |= await self._publish_segments(segments, build_results, recorded=True)
        self._claimed_ids = []
        return list(published.values())

    async def _record_outcomes(
        self, unpublished: Sequence[tuple[FrameEntry, FrameOutcome]]
    ) -> list[TrackSegment]:
        """Store the `unpublished` outcomes, and return the segments that can be published."""
        arguments: list[Any] = [self._key]
        for entry, outcome in unpublished:
            arguments += entry.id, entry.header.track, entry.track_id, entry.sequence_number
            arguments.append(_encode(outcome))
        return [
            TrackSegment(track_id, first_number, [*map(_decode_outcome, outcomes)], scores)
            for track_id, first_number, outcomes, scores in await self._record_script(*arguments)
        ]

    async def _publish_segments(
        self, segments: Sequence[TrackSegment], build_results: ResultBuilder, *, recorded: bool
    ) -> dict[bytes, Result]:
        """Publish the results of `segments`, and return those that Redis accepted, by entry id.

        `recorded` states that `segments` came from `_record_outcomes`.
        """
        results, retained_scores = build_results(segments)
        result_iterator, candidates = iter(results), dict[bytes, Result]()
        arguments: list[Any] = [self._key, *self._retention, int(recorded)]
        for segment, scores in zip(segments, retained_scores, strict=True):
            for sequence_number, outcome in enumerate(
                segment.outcomes, segment.first_sequence_number
            ):
                candidates[outcome.entry_id] = result = next(result_iterator)
                arguments += outcome.entry_id, result.track, segment.track_id, sequence_number
                arguments += result.frame, _encode(result), int(result.error is not None)
                arguments.append(scores if outcome is segment.outcomes[-1] else b"")
        return {
            entry_id: candidates[entry_id] for entry_id in await self._release_script(*arguments)
        }
