"""A streaming call that yields one reply per item, in order, across reconnections."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final, NamedTuple

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message_factory import GetMessageClass

from rangeline.services.client.connection import MIN_BYTES_PER_S, Connection, RetryPolicy
from rangeline.shared.errors import RangelineError

_TARGET_MESSAGE_BYTES: Final = 1 << 21
"""Queued items are batched into one message, up to about this size."""
_MAX_QUEUE_DELAY_S: Final = 2.0
"""Bytes without a reply are limited to what the link carries in this time. A keepalive ping is
queued behind them, and would time out on a slow link."""
_MIN_BYTE_LIMIT: Final = 128 << 10
"""That limit until the throughput is measured. A single item may exceed it."""


class _SentItem[Item](NamedTuple):
    item: Item
    request: bytes
    send_time_s: float
    queued_bytes: int
    """The bytes without a reply at `send_time_s`, up to and including this item."""


class Pipeline[Item, Reply]:
    """One thread calls `enqueue_item`, then `finish_sending`. Another iterates over the replies.

    Each item is encoded as a separate request. Concatenated protobuf requests parse as one request
    with all their items, so no chip is encoded twice.
    """

    def __init__(
        self,
        connection: Connection,
        method: MethodDescriptor,
        unpack: Callable[[Any], Iterable[Reply]],
    ) -> None:
        self._connection, self._method, self._unpack = connection, method, unpack
        self._retry_policy = RetryPolicy(connection)
        self._condition = threading.Condition()
        self._unsent: deque[tuple[Item, bytes]] = deque()
        self._in_flight: deque[_SentItem[Item]] = deque()
        self._in_flight_bytes = self._max_item_bytes = self._attempt = 0
        self._byte_limit: float = _MIN_BYTE_LIMIT
        self._is_finished = self._is_draining = self._is_cancelled = False
        self._call: Any = None

    @property
    def max_transfer_s(self) -> float:
        """The time that the largest item so far takes on the slowest supported link."""
        return self._max_item_bytes / MIN_BYTES_PER_S

    @property
    def last_error(self) -> RangelineError | None:
        """The error that is being retried, if any."""
        return self._retry_policy.last_error

    def enqueue_item(self, item: Item, request: bytes) -> None:
        with self._condition:
            self._unsent.append((item, request))
            self._max_item_bytes = max(self._max_item_bytes, len(request))
            self._condition.notify_all()

    def finish_sending(self) -> None:
        """Signal that no more items will be enqueued."""
        with self._condition:
            self._is_finished = True
            self._condition.notify_all()

    def drain_unsent(self) -> list[Item]:
        """Send nothing more, and return the unsent items. Sent items still get their replies."""
        with self._condition:
            unsent = [item for item, _ in self._unsent]
            self._unsent.clear()
            self._is_finished = self._is_draining = True
            self._condition.notify_all()
            return unsent

    def cancel_call(self) -> list[Item]:
        """End the call, and return the items that have no reply."""
        with self._condition:
            self._is_cancelled = True
            self._requeue_in_flight()
            if self._call is not None:
                self._call.cancel()
            return self.drain_unsent()

    def __iter__(self) -> Iterator[tuple[Item, Reply]]:
        while self._wait_for_item():
            with self._connection.reserve_bytes(self._max_item_bytes) as connection_bytes:
                self._open_call(connection_bytes if self._attempt else self._max_item_bytes)
                try:
                    for response in self._call:
                        self._retry_policy.record_success()
                        yield from self._match_replies(self._unpack(response))
                    return
                except grpc.RpcError as rpc_error:
                    with self._condition:
                        self._requeue_in_flight()
                    if not self._is_draining:
                        self._retry_policy.wait_or_raise(rpc_error)

    def _wait_for_item(self) -> bool:
        """Block until an item is enqueued, and return False if the stream ends first.

        No call is open until then, so an idle stream survives an outage of any length.
        """
        with self._condition:
            self._condition.wait_for(lambda: self._unsent or self._is_finished)
            return bool(self._unsent) and not self._is_draining

    def _open_call(self, queued_bytes: int) -> None:
        channel = self._connection.get_channel(queued_bytes, for_streams=True)
        method: Callable[..., Any] = channel.stream_stream(
            f"/{self._method.containing_service.full_name}/{self._method.name}",
            response_deserializer=GetMessageClass(self._method.output_type).FromString,
        )
        with self._condition:
            self._call = method(
                self._generate_requests(self._attempt), metadata=self._connection.metadata
            )

    def _match_replies(self, replies: Iterable[Reply]) -> Iterator[tuple[Item, Reply]]:
        """Pair each reply with its item, and set the byte limit from the measured throughput."""
        for reply in replies:
            with self._condition:
                if self._is_cancelled:
                    return
                item, request, send_time_s, queued_bytes = self._in_flight.popleft()
                self._in_flight_bytes -= len(request)
                bytes_per_s = queued_bytes / max(time.monotonic() - send_time_s, 1e-6)
                self._byte_limit = max(bytes_per_s * _MAX_QUEUE_DELAY_S, _MIN_BYTE_LIMIT)
                if self._unsent:
                    self._condition.notify_all()
            yield item, reply

    def _requeue_in_flight(self) -> None:
        """Start a new attempt, which first resends the items without a reply, in order."""
        self._attempt += 1
        self._unsent.extendleft((sent.item, sent.request) for sent in reversed(self._in_flight))
        self._in_flight.clear()
        self._in_flight_bytes, self._byte_limit = 0, _MIN_BYTE_LIMIT
        self._condition.notify_all()

    def _can_send_item(self) -> bool:
        """Return whether there is an unsent item that fits the limit on bytes in flight."""
        return bool(self._unsent) and (
            not self._in_flight
            or self._in_flight_bytes + len(self._unsent[0][1]) <= self._byte_limit
        )

    def _generate_requests(self, attempt: int) -> Iterator[bytes]:
        """Yield the request messages of call number `attempt`, each a batch of unsent items."""

        def should_end_stream() -> bool:
            """Return whether a retry has superseded `attempt`, or the last item has been sent."""
            return self._attempt != attempt or (self._is_finished and not self._unsent)

        while True:
            requests, remaining_bytes = list[bytes](), _TARGET_MESSAGE_BYTES
            with self._condition:
                self._condition.wait_for(lambda: self._can_send_item() or should_end_stream())
                if should_end_stream():
                    return
                now_s = time.monotonic()
                while self._can_send_item() and (
                    not requests or len(self._unsent[0][1]) <= remaining_bytes
                ):
                    item, request = self._unsent.popleft()
                    self._in_flight_bytes += len(request)
                    self._in_flight.append(_SentItem(item, request, now_s, self._in_flight_bytes))
                    requests.append(request)
                    remaining_bytes -= len(request)
            yield b"".join(requests)
