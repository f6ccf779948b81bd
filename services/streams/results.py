"""Reads and expires the results stream. A cursor is a result's stream id, MILLISECONDS-NUMBER."""

import asyncio
from collections.abc import AsyncIterator
from typing import Final

from rangeline.services.runtime.redis_client import BLOCK_MS, AsyncRedis
from rangeline.services.streams.entries import decode_result_item, get_reply_items, require_cursor
from rangeline.services.streams.keys import RESULTS, TRACK
from rangeline.services.streams.script import Script
from rangeline.shared.errors import ExpiredError, NotFoundError
from rangeline.shared.results import Result
from rangeline.shared.settings import Settings

_PAGE_SIZE: Final = 512


class ResultReader:
    def __init__(self, redis: AsyncRedis, settings: Settings) -> None:
        self._redis = redis
        self._ttl_ms = settings.result_ttl_s * 1000
        self._cursors_script = Script(redis, "cursors")
        self._pending_reads: dict[str, asyncio.Task[list[Result]]] = {}

    async def get_newest_cursor(self) -> str:
        return (await self._fetch_cursor_range())[1]

    async def get_oldest_cursor(self, track: str = "") -> str:
        """Return the cursor before the oldest retained result, or at `track`'s start if later."""
        oldest, _ = await self._fetch_cursor_range()
        start_cursor = await self._fetch_track_field(track, "begun")
        return max(oldest, start_cursor or oldest, key=_parse_result_number)

    async def follow_results(self, cursor: str) -> AsyncIterator[tuple[list[Result], str]]:
        """Yield pages of the results after `cursor`, each with the cursor to resume from.

        The first page is empty and immediate. Later ones, possibly empty, are at most `BLOCK_MS`
        apart. Raises `ExpiredError` if a result after `cursor` has expired.
        """
        require_cursor(cursor)
        oldest, newest = map(_parse_result_number, await self._fetch_cursor_range())
        if not oldest <= _parse_result_number(cursor) <= newest:
            raise _create_expired_error(cursor)
        page: list[Result] = []
        while True:
            yield page, cursor
            if page := await self._read_shared_page(cursor):
                if _parse_result_number(page[0].cursor) != _parse_result_number(cursor) + 1:
                    raise _create_expired_error(cursor)
                cursor = page[-1].cursor

    async def find_result(self, track: str, frame: str) -> Result:
        """Return the result of `frame` of `track`, waiting for it if the frame is still queued."""
        newest = await self.get_newest_cursor()
        cursor = await self._fetch_track_field(track, f"frame:{frame}")
        if cursor is None:
            raise NotFoundError(
                f"track {track!r} has no frame {frame!r}: it was never accepted, "
                "or the track has ended or expired."
            )
        if cursor:
            for item in await self._redis.call("XRANGE", RESULTS, cursor, cursor):
                return decode_result_item(item)
            raise ExpiredError(f"the result of frame {frame!r} of track {track!r} has expired.")
        return await anext(
            result
            async for page, _ in self.follow_results(newest)
            for result in page
            if result.frame == frame and result.track == track
        )

    async def expire_results(self) -> None:
        """Delete the results that are older than `Settings.result_ttl_s`."""
        now_s, _ = await self._redis.call("TIME")
        await self._redis.call("XTRIM", RESULTS, "MINID", max(int(now_s) * 1000 - self._ttl_ms, 0))

    async def _read_shared_page(self, cursor: str) -> list[Result]:
        """Return the page after `cursor`, with one Redis read for all watchers at that cursor."""
        if cursor not in self._pending_reads:

            def remove_read(read: asyncio.Task[list[Result]]) -> None:
                del self._pending_reads[cursor]
                if not read.cancelled():
                    read.exception()  # marks it as retrieved, since no watcher may be left

            self._pending_reads[cursor] = asyncio.create_task(self._read_page(cursor))
            self._pending_reads[cursor].add_done_callback(remove_read)
        return await asyncio.shield(self._pending_reads[cursor])

    async def _read_page(self, cursor: str) -> list[Result]:
        reply = await self._redis.call(
            "XREAD", "COUNT", _PAGE_SIZE, "BLOCK", BLOCK_MS, "STREAMS", RESULTS, cursor
        )
        return [decode_result_item(item) for item in get_reply_items(reply)]

    async def _fetch_cursor_range(self) -> tuple[str, str]:
        """Return the cursor before the oldest retained result, and that of the newest."""
        oldest, newest = await self._cursors_script()
        return oldest.decode(), newest.decode()

    async def _fetch_track_field(self, track: str, field: str) -> str | None:
        value: bytes | None = await self._redis.call("HGET", TRACK + track, field)
        return None if value is None else value.decode()


def _parse_result_number(cursor: str) -> int:
    """Return the result number in `cursor`. Results are numbered consecutively."""
    return int(cursor.partition("-")[2])


def _create_expired_error(cursor: str) -> ExpiredError:
    return ExpiredError(
        f"results after cursor {cursor} have expired, so some may have been missed. Watch from "
        "the start for the retained results. To retain more, raise RANGELINE_RESULT_TTL_S and "
        "RANGELINE_MAX_RESULTS."
    )
