"""Frames whose result is an error, retained with their inputs so that they can be resubmitted."""

from typing import Final

import msgspec

from rangeline.services.runtime.redis_client import AsyncRedis
from rangeline.services.streams.entries import (
    MAX_NAME_LENGTH,
    FrameEntry,
    decode_entry,
    decode_result_item,
    require_cursor,
)
from rangeline.services.streams.keys import DEAD_LETTERS, TRACK
from rangeline.services.streams.producer import PreprocessedFrame
from rangeline.shared.errors import NotFoundError
from rangeline.shared.models import StoredModel
from rangeline.shared.results import Result

_PAGE_SIZE: Final = 100


class DeadLetterQueue:
    def __init__(self, redis: AsyncRedis) -> None:
        self._redis = redis

    async def read_page(self, cursor: str) -> list[Result]:
        """Return the results after `cursor`, oldest first, or the first page if it is empty."""
        start = f"({require_cursor(cursor)}" if cursor else "-"
        items = await self._redis.call("XRANGE", DEAD_LETTERS, start, "+", "COUNT", _PAGE_SIZE)
        return [decode_result_item(item) for item in items]

    async def find_entry(self, cursor: str) -> tuple[Result, FrameEntry]:
        """Return the error result and the original frame of the dead letter at `cursor`."""
        for item in await self._redis.call("XRANGE", DEAD_LETTERS, require_cursor(cursor), cursor):
            return decode_result_item(item), decode_entry(item)
        raise NotFoundError(f"there is no dead letter {cursor}. It may have been resubmitted.")

    async def delete_entry(self, cursor: str) -> None:
        await self._redis.call("XDEL", DEAD_LETTERS, cursor)

    async def build_retry_frame(
        self, dead_letter: FrameEntry, model: StoredModel, now_ns: int
    ) -> PreprocessedFrame:
        """Convert `dead_letter` to the next frame of its track, or of a new one if that has ended.

        The frame id is derived from the dead letter's, which makes resubmission idempotent.
        """
        header, inputs = dead_letter.header, dead_letter.get_inputs(model.manifest)
        track_id, ended = await self._redis.call("HMGET", TRACK + header.track, "id", "ended")
        is_track_live = track_id == dead_letter.track_id and not ended
        if is_track_live:  # its history already contains this chip's profiles
            inputs = [
                values[:0] if member.preprocessor.sequence_layout else values
                for member, values in zip(model.manifest.members, inputs, strict=True)
            ]

        def add_suffix(name: str) -> str:
            suffix = f"~{dead_letter.id.decode()}"
            return name[: MAX_NAME_LENGTH - len(suffix)] + suffix

        retry_header = msgspec.structs.replace(
            header,
            track=header.track if is_track_live else add_suffix(header.track),
            frame=add_suffix(header.frame),
            accept_time_ns=now_ns,
        )
        return PreprocessedFrame(
            retry_header, model, tuple(inputs), can_start_track=not is_track_live
        )
