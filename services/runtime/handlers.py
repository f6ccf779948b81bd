"""Wraps each gRPC method with authorisation, limits on calls and bytes, and error mapping."""

import asyncio
import logging
import math
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Collection
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any, Final, cast

import grpc
import redis
from google.protobuf.descriptor import Descriptor, MethodDescriptor, ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from prometheus_client import Counter, Histogram

from rangeline.services.api import metric_names
from rangeline.services.api.status_codes import (
    RETRY_HINT_KEY,
    SERVICE_ERROR_TRAILER,
    get_status_code,
)
from rangeline.services.runtime import wire
from rangeline.services.runtime.auth import Role, TokenAuthorizer
from rangeline.services.runtime.redis_errors import translate_redis_error
from rangeline.services.runtime.request_budget import REQUEST_BUDGET
from rangeline.services.runtime.uploads import UploadMonitor
from rangeline.shared.errors import InvalidInputError, OverloadedError, RangelineError

type Context = grpc.aio.ServicerContext[Any, Any]

MAX_OPEN_COUNTS: Final = {"calls": 1024, "streams": 256}
"""The limits on concurrent calls with a unary response, and with a streamed response."""
MAX_TEXT_REQUEST_BYTES: Final = 1 << 20
"""The limit on a request whose type has no bytes field, and so holds no chip or graph."""
_RETRY_AFTER_MS: Final = 100

_log = logging.getLogger(__name__)
_FAILURES = Counter(metric_names.RPC_FAILURES, "Calls that ended in an error.", ["method", "code"])
_DURATION_SECONDS = Histogram(
    metric_names.RPC_DURATION,
    "Time to answer a unary call that succeeded.",
    ["method"],
    buckets=metric_names.LATENCY_BUCKETS_S,
)


@dataclass(frozen=True, slots=True)
class Api:
    """A protobuf service, and the servicer that implements its methods."""

    descriptor: ServiceDescriptor
    servicer: object
    operator_methods: Collection[str] = ()
    """The methods that a sender's token may not call."""
    unauthenticated_methods: Collection[str] = ()
    """The methods that need no token."""
    unparsed_methods: Collection[str] = ()
    """The methods that receive their requests as serialized bytes."""

    def get_required_role(self, method: str) -> Role | None:
        """Return the role that may call `method`, or None if it needs no token."""
        if method in self.unauthenticated_methods:
            return None
        return "operator" if method in self.operator_methods else "sender"

    def get_request_parser(self, method: MethodDescriptor) -> Callable[[bytes], Any]:
        if method.name in self.unparsed_methods:
            return bytes
        return partial(wire.parse_message, GetMessageClass(method.input_type))


class _Call:
    """The reads, writes and error status of one call."""

    def __init__(self, context: Context, method: str, uploads: UploadMonitor) -> None:
        self.context = context
        self._method = method
        self._peer = context.peer()
        self._uploads = uploads
        self._first_write: asyncio.Event | None = None

    def read_request(self) -> Awaitable[bytes | None]:
        return self._uploads.read_request(self.context, self._peer, self.abort)

    async def read_requests(self) -> AsyncIterator[bytes]:
        # In a list, so that no variable retains the message while the generator is suspended.
        requests: list[Any]
        while (requests := [await self.read_request()]) != [None]:
            yield requests.pop()

    async def write_responses(self, responses: AsyncGenerator[Message]) -> None:
        async with aclosing(responses):
            async for response in responses:
                self._first_write = self._first_write or asyncio.Event()
                try:
                    await self.context.write(response.SerializeToString())
                finally:
                    self._first_write.set()

    async def abort(self, error: RangelineError) -> None:
        """End the call with `error`, unless it has ended. May run concurrently with its handler."""
        if self._first_write:
            await self._first_write.wait()  # otherwise both would send the initial metadata
        if self.context.done():
            return
        code = get_status_code(error)
        _FAILURES.labels(self._method, code.name).inc()
        trailers = [SERVICE_ERROR_TRAILER]
        if isinstance(error, OverloadedError):
            trailers.append((RETRY_HINT_KEY, str(_RETRY_AFTER_MS)))
        try:
            await self.context.abort(code, str(error)[:2000], tuple(trailers))
        except grpc.aio.BaseError as abort_error:  # gRPC raises it again once the handler returns
            _drop_tracebacks(abort_error)


class HandlerFactory:
    """Builds the method handlers of one server, and counts their open calls."""

    def __init__(self, authorizer: TokenAuthorizer) -> None:
        self._authorizer = authorizer
        self.open_counts = dict.fromkeys(MAX_OPEN_COUNTS, 0)
        self._uploads = UploadMonitor()

    def build_service_handler(self, api: Api) -> grpc.GenericRpcHandler:
        handlers = {
            method.name: self._build_method_handler(api, method)
            for method in api.descriptor.methods
        }
        return grpc.method_handlers_generic_handler(api.descriptor.full_name, handlers)

    def _build_method_handler(
        self, api: Api, method: MethodDescriptor
    ) -> grpc.RpcMethodHandler[Any, Any]:
        """Wrap the servicer's `method` with authorisation, limits, parsing and error mapping."""
        implementation = getattr(api.servicer, method.name)
        role = api.get_required_role(method.name)
        parse = api.get_request_parser(method)

        is_text_only = not _has_bytes_field(method.input_type, set())
        kind = "streams" if method.server_streaming else "calls"
        duration_histogram = (
            None if method.server_streaming else _DURATION_SECONDS.labels(method.name)
        )

        async def serve_call(call: _Call) -> bytes | None:
            """Return the serialized unary response, or None after writing a streamed one."""
            if method.client_streaming:
                requests = call.read_requests()
                if method.name not in api.unparsed_methods:
                    requests = (parse(request) async for request in requests)
                await call.write_responses(implementation(requests, call.context))
                return None
            if (request := await call.read_request()) is None:
                raise InvalidInputError("the call ended without a request message.")
            started_s, byte_count = time.perf_counter(), len(request)
            if is_text_only and byte_count > MAX_TEXT_REQUEST_BYTES:
                raise InvalidInputError(
                    f"a {method.name} request may hold {MAX_TEXT_REQUEST_BYTES:,} bytes, "
                    f"not {byte_count:,}."
                )
            REQUEST_BUDGET.acquire_bytes(byte_count)
            try:
                request = parse(request)
                if duration_histogram is None:
                    await call.write_responses(implementation(request, call.context))
                    return None
                response = await implementation(request, call.context)
                duration_histogram.observe(time.perf_counter() - started_s)
                return cast("bytes", response.SerializeToString())
            finally:
                REQUEST_BUDGET.release_bytes(byte_count)

        async def handle_call(_: object, context: Context) -> bytes | None:
            call = _Call(context, method.name, self._uploads)
            self.open_counts[kind] += 1
            try:
                self._check_admission(context, role, kind)
                return await serve_call(call)
            except grpc.aio.BaseError as cause:  # a write failed, because the call has ended
                _drop_tracebacks(cause)
                raise
            except Exception as cause:
                error = to_public_error(cause)
            finally:
                self.open_counts[kind] -= 1
            await call.abort(error)
            return None

        # A unary request is the same on the wire as a stream of one message. gRPC would read it
        # before the token is checked, and without the upload monitor.
        if method.server_streaming:
            return grpc.stream_stream_rpc_method_handler(handle_call)
        return grpc.stream_unary_rpc_method_handler(handle_call)

    def _check_admission(self, context: Context, role: Role | None, kind: str) -> None:
        """Raise if the call's token lacks `role`, or if too many calls of `kind` are open."""
        if role is None:
            return
        if self._authorizer.requires_token:
            metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
            self._authorizer.require_role(metadata.get("authorization", ""), role)
        if self.open_counts[kind] > MAX_OPEN_COUNTS[kind]:
            raise OverloadedError(
                f"{MAX_OPEN_COUNTS[kind]} {kind} are open already. Try again shortly."
            )


def _has_bytes_field(message: Descriptor, visited: set[Descriptor]) -> bool:
    """Return whether `message` has a bytes field at any depth, skipping the `visited` types."""
    visited.add(message)
    children = {field.message_type for field in message.fields if field.message_type} - visited
    return any(field.type == field.TYPE_BYTES for field in message.fields) or any(
        _has_bytes_field(child, visited) for child in children
    )


def get_deadline_s(context: Context) -> float:
    """Return the call's deadline on the monotonic clock, or infinity if it has none."""
    remaining_s = context.time_remaining()
    return math.inf if remaining_s is None else time.monotonic() + remaining_s


def to_public_error(error: Exception) -> RangelineError:
    """Return the error to report to the caller. An unexpected error's text is only logged.

    The result references no stack frame, so storing it does not retain the request.
    """
    public_error = _translate_error(error)
    _drop_tracebacks(error)
    return public_error


def _translate_error(error: Exception) -> RangelineError:
    if isinstance(error, RangelineError):
        return error
    if isinstance(error, redis.RedisError):
        translated = translate_redis_error(error)
        if type(translated) is not RangelineError:  # otherwise the command is faulty
            return translated
    incident = uuid.uuid4().hex[:12]
    _log.error("unexpected error", exc_info=error, extra={"incident": incident})
    return RangelineError(f"an unexpected error, logged by the server as incident {incident}.")


def _drop_tracebacks(error: BaseException) -> None:
    """Detach `error` and the errors chained to it from their stack frames.

    A frame that holds both a request and an error raised through it forms a reference cycle, and
    the garbage collector, which counts objects rather than bytes, frees that far too late.
    """
    pending: list[BaseException | None] = [error]
    while pending:
        if (current := pending.pop()) is not None:
            pending += current.__cause__, current.__context__
            current.__traceback__ = current.__cause__ = current.__context__ = None
