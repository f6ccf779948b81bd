"""Channels to a service, and calls that are retried across a restart or under backpressure."""

import logging
import math
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from rangeline.services.api.status_codes import (
    MAX_MESSAGE_BYTES,
    convert_rpc_error,
    encode_request,
    get_retry_hint_s,
)
from rangeline.shared.errors import (
    InvalidInputError,
    OverloadedError,
    RangelineError,
    UnavailableError,
)
from rangeline.shared.settings import ServiceName, Settings

LONG_WAIT_S: Final = 5.0
"""A wait that lasts this long logs one warning with its cause."""
LOGGER: Final = logging.getLogger("rangeline")
MIN_BYTES_PER_S: Final = 48 << 10
"""Timeouts allow for a link this slow: 512 kbit/s, less protocol overhead."""

_PING_TIMEOUTS_S: Final = (8, 32, 128, 512, 2048)
"""A ping is queued behind the data on its connection, so more data needs a longer timeout."""
_RETRY_DELAY_S: Final = 0.1
_CLOSE_TIMEOUT_S: Final = 1.0
_FIRST_RESPONSE_TIMEOUT_S: Final = 2.0
"""A service that has never responded is more likely absent than restarting."""
_CHANNEL_OPTIONS: Final = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.enable_retries", 0),  # gRPC's retries would copy every chip, so use `RetryPolicy`
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.min_reconnect_backoff_ms", 5000),  # gRPC's name for the time allowed to connect
    # A hung server with an open socket is detected after this interval plus the ping timeout.
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.http2.max_pings_without_data", 0),
)


class Connection:
    """The gRPC channels, credentials and retry state for one service."""

    def __init__(
        self, service: ServiceName, settings: Settings, timeout_s: float, address: str | None = None
    ) -> None:
        self._service, self._address = service, address or settings.get_address(service)
        self.timeout_s = timeout_s
        token = settings.token or settings.sender_token
        self.metadata = (("authorization", f"Bearer {token}"),) if token else ()
        self.has_responded = False
        self.closed = threading.Event()
        self._certificate = settings.tls_certificate
        self._lock = threading.Lock()
        self._channels: dict[tuple[int, bool], grpc.Channel] = {}
        self._reserved_bytes = 0

    @property
    def channel(self) -> grpc.Channel:
        return self.get_channel(0)

    def get_channel(self, queued_bytes: int, *, for_streams: bool = False) -> grpc.Channel:
        """Return a channel whose ping timeout allows for `queued_bytes` on a slow link.

        Ctrl-C inside a blocking call can leave its channel locked, so streams use other channels.
        """
        transfer_s = min(queued_bytes / MIN_BYTES_PER_S, _PING_TIMEOUTS_S[-1])
        ping_timeout_s = next(timeout for timeout in _PING_TIMEOUTS_S if timeout >= transfer_s)
        if (key := (ping_timeout_s, for_streams)) not in self._channels:
            self._channels.setdefault(key, self._open_channel(ping_timeout_s))
        return self._channels[key]

    def _open_channel(self, ping_timeout_s: int) -> grpc.Channel:
        options = (
            *_CHANNEL_OPTIONS,
            ("grpc.http2.ping_timeout_ms", 1000 * ping_timeout_s),
            # gRPC derives TCP_USER_TIMEOUT and the timeout of SETTINGS frames from this one.
            ("grpc.keepalive_timeout_ms", 2000 * ping_timeout_s),
        )
        if self._certificate is None:
            return grpc.insecure_channel(self._address, options)
        try:
            credentials = grpc.ssl_channel_credentials(Path(self._certificate).read_bytes())
        except OSError as error:
            raise InvalidInputError(
                f"the TLS certificate {self._certificate} cannot be read ({error.strerror})."
            ) from None
        return grpc.secure_channel(self._address, credentials, options)

    @contextmanager
    def reserve_bytes(self, byte_count: int) -> Iterator[int]:
        """Count `byte_count` as in transit, and yield the total over all calls."""
        with self._lock:
            self._reserved_bytes += byte_count
        try:
            yield self._reserved_bytes
        finally:
            with self._lock:
                self._reserved_bytes -= byte_count

    def call[T](self, method: Callable[..., T], request: Any, *, is_idempotent: bool = True) -> T:
        """Call the unary `method` with retries. Unless `is_idempotent`, retry only on overload."""
        return self._retry_call(
            lambda _: self._call_once(method, request, 0), is_idempotent=is_idempotent
        )

    def call_bulk(self, method: MethodDescriptor, request: Message, response_bytes: int = 0) -> Any:
        """Make a unary call whose request, or response of up to `response_bytes`, may be large.

        The first attempt has the shortest ping timeout, to detect a hung server. That also
        expires on a slow link, so retries have one that allows for all the bytes in transit.
        """
        encoded = encode_request(request)

        def try_call(is_retry: bool) -> Any:
            queued_bytes = self._reserved_bytes
            channel = self.get_channel(queued_bytes if is_retry else 0)
            bound_method: Callable[..., Any] = channel.unary_unary(
                f"/{method.containing_service.full_name}/{method.name}",
                response_deserializer=GetMessageClass(method.output_type).FromString,
            )
            return self._call_once(bound_method, encoded, queued_bytes)

        with self.reserve_bytes(len(encoded) + response_bytes):
            return self._retry_call(try_call)

    def _call_once[T](self, method: Callable[..., T], request: Any, queued_bytes: int) -> T:
        """Call `method` with a timeout that is extended by the transfer time of `queued_bytes`."""
        timeout_s = self.timeout_s + queued_bytes / MIN_BYTES_PER_S
        timeout = None if math.isinf(timeout_s) else timeout_s
        return method(request, timeout=timeout, metadata=self.metadata)

    def _retry_call[T](self, try_call: Callable[[bool], T], *, is_idempotent: bool = True) -> T:
        """Repeat `try_call(is_retry)` until it succeeds or the `RetryPolicy` raises."""
        retry_policy = RetryPolicy(self)
        while True:
            try:
                response = try_call(retry_policy.last_error is not None)
            except grpc.RpcError as rpc_error:
                if not is_idempotent and get_retry_hint_s(rpc_error) is None:
                    raise self.convert_rpc_error(rpc_error) from None
                retry_policy.wait_or_raise(rpc_error)
            else:
                self.has_responded = True
                return response

    def convert_rpc_error(self, rpc_error: grpc.RpcError) -> RangelineError:
        if rpc_error.code() is grpc.StatusCode.UNIMPLEMENTED:
            return InvalidInputError(
                f"{self._address} is not Rangeline's {self._service}, or is too old for this call. "
                "Set `port` to ingest's port, the first of the four."
            )
        return convert_rpc_error(rpc_error, f"{self._service} at {self._address}")

    def close(self) -> None:
        self.closed.set()
        for channel in list(self._channels.values()):
            close_thread = threading.Thread(target=channel.close, daemon=True)
            close_thread.start()
            close_thread.join(_CLOSE_TIMEOUT_S)  # a channel that Ctrl-C left locked never closes


class RetryPolicy:
    """Retries transient errors until they have persisted for the timeout without a success."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.last_error: RangelineError | None = None
        self._failing_since_s: float | None = None
        self._warning_time_s = time.monotonic() + LONG_WAIT_S

    def record_success(self) -> None:
        self._failing_since_s = self.last_error = None
        self._warning_time_s = time.monotonic() + LONG_WAIT_S
        self._connection.has_responded = True

    def wait_or_raise(self, rpc_error: grpc.RpcError) -> None:
        """Sleep before the next retry, or raise if `rpc_error` is permanent or time has run out."""
        connection, error = self._connection, self._connection.convert_rpc_error(rpc_error)
        self.last_error = error
        connection.has_responded |= isinstance(error, OverloadedError)
        self._failing_since_s = self._failing_since_s or time.monotonic()
        timeout_s = min(
            connection.timeout_s,
            math.inf if connection.has_responded else _FIRST_RESPONSE_TIMEOUT_S,
        )
        if (
            not isinstance(error, UnavailableError | OverloadedError)
            or rpc_error.code() is grpc.StatusCode.DEADLINE_EXCEEDED
            or time.monotonic() - self._failing_since_s > timeout_s
            or connection.closed.wait(
                (get_retry_hint_s(rpc_error) or _RETRY_DELAY_S) * random.uniform(1, 1.5)
            )
        ):
            raise error from None
        if time.monotonic() > self._warning_time_s:
            self._warning_time_s = math.inf
            LOGGER.warning("Still retrying: %s", error)
