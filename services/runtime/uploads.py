"""Bounds the bytes of partly received requests, which gRPC's core buffers outside Python.

The core reveals a message's size only once it is complete, and buffers up to MAX_MESSAGE_BYTES for
every pending read. A limit on the number of reads would let idle streams and stalled uploads block
other calls. So a read starts at once, and `UploadMonitor` estimates what is buffered: the bytes
that the kernel received on a connection, minus those of the messages delivered from it.

That estimate is sampled, so it overshoots while the event loop is delayed. On a connection that is
known to send large messages, a read therefore waits for a lease from `ReadPacer` before it starts.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Final

import grpc

from rangeline.services.api.status_codes import MAX_MESSAGE_BYTES
from rangeline.services.runtime import sockets
from rangeline.services.runtime.read_pacer import ReadPacer
from rangeline.services.runtime.request_budget import LARGE_REQUEST_BYTES
from rangeline.shared.errors import OverloadedError

MAX_BUFFERED_BYTES: Final = 96 << 20
"""Above this total, uploads are rejected until `_RETAINED_UPLOAD_COUNT` are left."""

_RETAINED_UPLOAD_COUNT: Final = MAX_BUFFERED_BYTES // MAX_MESSAGE_BYTES - 1
"""Leaves capacity for one more message of the maximum size, even if all of these stall."""
_POLL_INTERVAL_S: Final = 0.02
_MIN_REJECTED_BYTES: Final = 1 << 19
"""No call is rejected on a connection that has less than this buffered."""
_PRIORITY_DURATION_S: Final = 10.0
"""An older read may have stalled, so it is rejected before any younger one."""
_OVERHEAD_RATIO: Final = 1.01
_OVERHEAD_BYTES: Final = 1024
"""With `_OVERHEAD_RATIO`, an upper estimate of the HTTP/2 and TLS framing of one message."""
_MAX_CONNECTIONS: Final = 4096

type _Context = grpc.aio.ServicerContext[Any, Any]
type _Abort = Callable[[OverloadedError], Coroutine[Any, Any, None]]


@dataclass(eq=False, slots=True)
class _Connection:
    peer: str
    descriptor: int | None = None
    received_bytes: int = 0
    """The kernel's counter at the last sample."""
    buffered_bytes: float = 0
    """Is negative if more was delivered since the last sample than was buffered then."""
    read_count: int = 0
    is_paced: bool = False
    """Whether its latest message was large, or was rejected during its upload."""

    def fetch_received_bytes(self) -> int:
        """Return the kernel's current counter, or 0 if the socket is not found."""
        descriptor = self.descriptor if self.read_count else None
        if descriptor is None:
            descriptor = sockets.find_descriptors([self.peer]).get(self.peer)
        return 0 if descriptor is None else sockets.get_received_bytes(descriptor) or 0

    def update_estimate(self) -> None:
        """Add the bytes received since the last sample to `buffered_bytes`."""
        if self.descriptor is None:
            return
        if (received_bytes := sockets.get_received_bytes(self.descriptor)) is not None:
            estimate = self.buffered_bytes + received_bytes - self.received_bytes
            self.buffered_bytes = min(max(estimate, 0), self.read_count * MAX_MESSAGE_BYTES)
            self.received_bytes = received_bytes

    def discard_read(self) -> None:
        """Deduct the mean size of the pending reads, since one's own size is not known."""
        self.update_estimate()
        self.buffered_bytes *= 1 - 1 / self.read_count
        self.read_count -= 1


@dataclass(slots=True)
class _Read:
    connection: _Connection
    abort: _Abort
    first_poll_time_s: float | None = None
    """A read is not rejected at its first poll, so that a small request has time to arrive."""


class UploadMonitor:
    """Performs all reads of one server, and rejects uploads beyond `MAX_BUFFERED_BYTES`."""

    def __init__(self) -> None:
        self._abort_tasks: set[asyncio.Task[None]] = set()
        self._reads: dict[_Context, _Read] = {}
        self._get_connection = lru_cache(_MAX_CONNECTIONS)(_Connection)
        self._is_polling = False
        self._pacer = ReadPacer()

    async def read_request(self, context: _Context, peer: str, abort: _Abort) -> bytes | None:
        """Return the call's next message, or None if the call or its request stream has ended.

        If the upload is rejected, `abort` is called to end the call, and OverloadedError is raised.
        Do not cancel this: gRPC never frees a message that arrives for a cancelled read.
        """
        connection = self._get_connection(peer)
        release_lease = None
        if connection.is_paced:
            release_lease = await self._pacer.acquire_lease(connection.fetch_received_bytes)
        if not connection.read_count:
            connection.descriptor = None  # it may have been closed and reused
        connection.read_count += 1
        self._reads[context] = _Read(connection, abort)
        if not self._is_polling:
            self._schedule_poll()
        message = None
        try:
            message = await context.read()
        except grpc.aio.BaseError:
            return None  # the call has ended
        finally:
            if release_lease:
                release_lease()
            is_pending = self._reads.pop(context, None) is not None
            if is_pending and isinstance(message, bytes):
                connection.buffered_bytes -= len(message) * _OVERHEAD_RATIO + _OVERHEAD_BYTES
                connection.read_count -= 1
                connection.is_paced = len(message) > LARGE_REQUEST_BYTES
            elif is_pending:
                connection.discard_read()
        if isinstance(message, bytes) and len(message) > LARGE_REQUEST_BYTES:
            self._enforce_limit()  # large messages delay the event loop's timers
        if not is_pending:
            raise _create_overload_error()
        return message if isinstance(message, bytes) else None

    def _schedule_poll(self) -> None:
        """Schedule the next check, unless too few reads are pending to exceed the limit."""
        self._is_polling = len(self._reads) > _RETAINED_UPLOAD_COUNT
        if self._is_polling:
            asyncio.get_running_loop().call_later(_POLL_INTERVAL_S, self._poll_connections)

    def _poll_connections(self) -> None:
        self._schedule_poll()
        self._enforce_limit()

    def _enforce_limit(self) -> None:
        """Update the estimate of each connection, and reject uploads if the total is too high."""
        if len(self._reads) <= _RETAINED_UPLOAD_COUNT:
            return
        connections = {read.connection for read in self._reads.values()}
        unresolved = {c.peer: c for c in connections if c.descriptor is None}
        for peer, descriptor in sockets.find_descriptors(unresolved).items():
            unresolved[peer].descriptor = descriptor
        for connection in connections:
            connection.update_estimate()
        now_s = time.monotonic()
        buffered_bytes = sum(max(connection.buffered_bytes, 0) for connection in connections)
        if buffered_bytes > MAX_BUFFERED_BYTES:
            self._reject_excess_uploads(now_s)
        for read in self._reads.values():
            read.first_poll_time_s = read.first_poll_time_s or now_s

    def _reject_excess_uploads(self, now_s: float) -> None:
        """Abort all but `_RETAINED_UPLOAD_COUNT` uploads.

        The oldest uploads that have priority are retained, since they are nearest to completion.
        """
        candidates = [
            (now_s - read.first_poll_time_s > _PRIORITY_DURATION_S, context)
            for context, read in self._reads.items()
            if read.first_poll_time_s and read.connection.buffered_bytes >= _MIN_REJECTED_BYTES
        ]
        candidates.sort(key=lambda candidate: candidate[0])
        for _, context in candidates[_RETAINED_UPLOAD_COUNT:]:
            read = self._reads.pop(context)
            read.connection.discard_read()
            read.connection.is_paced = True
            task = asyncio.create_task(read.abort(_create_overload_error()), eager_start=True)
            self._abort_tasks.add(task)
            task.add_done_callback(self._abort_tasks.discard)


def _create_overload_error() -> OverloadedError:
    return OverloadedError(
        f"more than {MAX_BUFFERED_BYTES >> 20} MiB of requests are being uploaded. "
        "Try again shortly."
    )
