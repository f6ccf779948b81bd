"""Bounds the bytes of the complete requests that this process has in progress."""

from typing import Final

from rangeline.shared.errors import OverloadedError

MAX_RESERVED_BYTES: Final = 128 << 20
MAX_RESERVED_BYTES_FOR_LARGE: Final = 64 << 20
"""A large request is admitted only within this total, so the rest is reserved for small ones."""
LARGE_REQUEST_BYTES: Final = 4 << 20

_READ_AHEAD_BYTES: Final = 32 << 20


class RequestBudget:
    """A byte-counting semaphore that rejects a request instead of blocking."""

    def __init__(self) -> None:
        self._reserved_bytes = 0

    @property
    def allows_read_ahead(self) -> bool:
        return self._reserved_bytes < _READ_AHEAD_BYTES

    def acquire_bytes(self, byte_count: int) -> None:
        """Reserve `byte_count` bytes for a request, or raise `OverloadedError` at the limit."""
        limit = (
            MAX_RESERVED_BYTES_FOR_LARGE if byte_count > LARGE_REQUEST_BYTES else MAX_RESERVED_BYTES
        )
        if self._reserved_bytes + byte_count > limit:
            raise OverloadedError(
                f"a request of {byte_count:,} bytes would exceed the limit of {limit >> 20} MiB "
                "of requests in progress. Try again shortly."
            )
        self._reserved_bytes += byte_count

    def release_bytes(self, byte_count: int) -> None:
        self._reserved_bytes -= byte_count


REQUEST_BUDGET: Final = RequestBudget()
"""Shared by all calls, as the process's memory is."""
