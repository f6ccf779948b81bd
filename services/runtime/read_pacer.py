"""Limits how many reads of large messages are in progress, without relying on a timely poll."""

import asyncio
from collections.abc import Callable
from typing import Final

from rangeline.shared.errors import OverloadedError

LEASE_COUNT: Final = 2
LEASE_PERIOD_S: Final = 0.5
MAX_LEASE_PERIODS: Final = 8
MIN_PROGRESS_BYTES: Final = 1 << 19
"""A lease is renewed if its connection received at least this much during the last period."""
MAX_WAITER_COUNT: Final = 64
"""Each waiting call buffers up to one HTTP/2 flow-control window of 512 KiB."""


class ReadPacer:
    """A FIFO semaphore whose leases expire, so that an idle or stalled read cannot block others.

    Leases are granted and expire only on the event loop. While that loop is delayed, no further
    read starts, and flow control stops the senders of the waiting calls.
    """

    def __init__(self) -> None:
        self._semaphore = asyncio.Semaphore(LEASE_COUNT)
        self._waiter_count = 0

    async def acquire_lease(self, get_received_bytes: Callable[[], int]) -> Callable[[], None]:
        """Wait for a lease, and return an idempotent function that releases it early.

        `get_received_bytes` returns the byte counter of the read's connection.
        Raises `OverloadedError` if `MAX_WAITER_COUNT` calls are waiting already.
        """
        if self._waiter_count >= MAX_WAITER_COUNT:
            raise OverloadedError(
                f"{MAX_WAITER_COUNT} large requests are waiting to be read. Try again shortly."
            )
        self._waiter_count += 1
        try:
            await self._semaphore.acquire()
        finally:
            self._waiter_count -= 1

        loop, is_held = asyncio.get_running_loop(), True

        def release_lease() -> None:
            nonlocal is_held
            if is_held:
                is_held = False
                self._semaphore.release()

        def renew_lease(previous_bytes: int, period_count: int) -> None:
            if not is_held:
                return
            received_bytes = get_received_bytes()
            has_progressed = received_bytes - previous_bytes >= MIN_PROGRESS_BYTES
            if has_progressed and period_count < MAX_LEASE_PERIODS:
                loop.call_later(LEASE_PERIOD_S, renew_lease, received_bytes, period_count + 1)
            else:
                release_lease()

        loop.call_later(LEASE_PERIOD_S, renew_lease, get_received_bytes(), 1)
        return release_lease
