"""Ingest's side of the streams: accepting frames and ending tracks."""

from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any, Final, Literal

import msgspec
from cachetools import FIFOCache

from rangeline.services.runtime.redis_client import AsyncRedis
from rangeline.services.streams.entries import FrameHeader
from rangeline.services.streams.script import Script
from rangeline.shared.errors import InvalidInputError, NotFoundError
from rangeline.shared.models import Member, PreprocessedChip, StoredModel
from rangeline.shared.settings import Settings

type EnqueueStatus = Literal["accepted", "duplicate", "stale", "backlog", "tracks"]
"""`stale`: the track began or ended after its model lookup. The last two name a reached limit."""

_MAX_CACHED_TRACKS: Final = 10_000
_MAX_REQUEST_ID_LENGTH: Final = 64


class PreprocessedFrame(msgspec.Struct, frozen=True):
    """A frame that is ready to be queued, with one input array per ensemble member."""

    header: FrameHeader
    model: StoredModel
    inputs: PreprocessedChip
    can_start_track: bool
    """False if `model` is a live track's pinned version, which may be outdated for a new track."""


class FrameProducer:
    """Appends frames to the queues. A track is pinned to the model version of its first frame."""

    def __init__(self, redis: AsyncRedis, settings: Settings) -> None:
        self._accept_script = Script(redis, "accept")
        self._pinned_script = Script(redis, "pinned")
        self._end_script = Script(redis, "end", allow_oom=True)
        self._track_ttl_ms = settings.track_ttl_s * 1000
        self._limits = settings.max_backlog, settings.max_tracks, self._track_ttl_ms
        self._pinned_cache: FIFOCache[str, str] = FIFOCache(_MAX_CACHED_TRACKS)

    async def fetch_pinned_models(self, tracks: Collection[str]) -> dict[str, str]:
        """Return the `NAME@VERSION` of each live track among `tracks`, and update the cache."""
        models = await self._pinned_script(*tracks)
        pinned = {track: ref.decode() for track, ref in zip(tracks, models, strict=True) if ref}
        for track in tracks:
            self._pinned_cache.pop(track, None)
        self._pinned_cache.update(pinned)
        return pinned

    def get_cached_pinned_models(self, tracks: Collection[str]) -> dict[str, str] | None:
        """Return the cached `NAME@VERSION` of each of `tracks`, or None if any is not cached."""
        try:
            return {track: self._pinned_cache[track] for track in tracks}
        except KeyError:
            return None

    async def accept_frames(self, frames: Sequence[PreprocessedFrame]) -> list[EnqueueStatus]:
        """Queue `frames` atomically, and return their statuses up to the first rejected frame's."""
        arguments: list[Any] = [*self._limits]
        for frame in frames:
            header, model = frame.header, frame.model
            arguments += header.track, header.frame, model.ref, int(frame.can_start_track)
            arguments += msgspec.msgpack.encode(header), _encode_members(model)
            arguments += [values.tobytes() for values in frame.inputs]
        return [status.decode() for status in await self._accept_script(*arguments)]

    async def end_track(self, track: str, request_id: str = "") -> int:
        """End `track`, and return how many frames it had accepted.

        A call that repeats a non-empty `request_id` returns the same count and ends nothing.
        """
        if len(request_id) > _MAX_REQUEST_ID_LENGTH:
            raise InvalidInputError(
                f"request_id has {len(request_id):,} characters. "
                f"Use at most {_MAX_REQUEST_ID_LENGTH}."
            )
        frame_count = await self._end_script(track, self._track_ttl_ms, request_id)
        if frame_count is None:
            raise NotFoundError(f"there is no track {track!r}: it never began, or has expired.")
        return int(frame_count)


@lru_cache(maxsize=64)
def _encode_members(model: StoredModel) -> bytes:
    """Return the JSON from which accept.lua builds each ensemble member's input."""
    return msgspec.json.encode([_describe_member(member) for member in model.manifest.members])


def _describe_member(member: Member) -> dict[str, object]:
    if (layout := member.preprocessor.sequence_layout) is None:
        return {"name": member.name}
    return {  # the script treats the profiles of one step as one long profile
        "name": member.name,
        "profile_bytes": 4 * layout.values_per_step,
        "history": layout.history_step_count,
        "length": layout.sequence_step_count,
    }
