"""The mapping between `RangelineError` subclasses and gRPC status codes, in both directions."""

from typing import Any, Final

import grpc
from google.protobuf.message import Message

from rangeline.protos.v1 import common_pb2
from rangeline.shared import errors

MAX_MESSAGE_BYTES: Final = 32 << 20
RETRY_HINT_KEY: Final = "grpc-retry-pushback-ms"
"""Trailing metadata of a retryable rejection: the delay in ms. gRPC's retry policies obey it."""
SERVICE_ERROR_TRAILER: Final = ("rangeline-error-origin", "service")
"""Trailing metadata of every error that a service raises. Transport and proxy errors lack it."""

_STATUS_CODES: Final = {
    errors.InvalidInputError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.NotFoundError: grpc.StatusCode.NOT_FOUND,
    errors.ConflictError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.ExpiredError: grpc.StatusCode.OUT_OF_RANGE,
    errors.OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
    errors.AccessError: grpc.StatusCode.UNAUTHENTICATED,
    errors.ForbiddenError: grpc.StatusCode.PERMISSION_DENIED,
}
_ERROR_TYPES: Final = {code: error_type for error_type, code in _STATUS_CODES.items()}


def get_status_code(error: errors.RangelineError) -> grpc.StatusCode:
    codes = (code for error_type, code in _STATUS_CODES.items() if isinstance(error, error_type))
    return next(codes, grpc.StatusCode.INTERNAL)


def encode_error(error: errors.RangelineError) -> common_pb2.Error:
    return common_pb2.Error(code=get_status_code(error).value[0], message=str(error))


def convert_rpc_error(call: grpc.RpcError, address: str) -> errors.RangelineError:
    """Return the `RangelineError` that corresponds to the failed `call` to `address`."""
    code, details = call.code(), call.details() or ""
    if code is grpc.StatusCode.RESOURCE_EXHAUSTED and get_retry_hint_s(call) is None:
        return errors.InvalidInputError(f"{details}. Send fewer or smaller chips at a time.")
    if code is grpc.StatusCode.UNAVAILABLE and is_service_error(call):
        return errors.UnavailableError(f"{address}: {details}")
    if code is grpc.StatusCode.DEADLINE_EXCEEDED:
        return errors.UnavailableError(f"{address} did not answer in time.")
    # A proxy resets the stream when its upstream replica exits, which gRPC reports as INTERNAL.
    was_reset = code is grpc.StatusCode.INTERNAL and "RST_STREAM" in details
    if was_reset or code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
        return errors.UnavailableError(
            f"{address} cannot answer. Is `rangeline up` running, with the same RANGELINE_HOST "
            f"and RANGELINE_PORT? ({details})"
        )
    return _ERROR_TYPES.get(code, errors.RangelineError)(details)


def is_service_error(call: grpc.RpcError) -> bool:
    """Return whether the service itself failed `call`, as opposed to the transport or a proxy."""
    trailers: Any = call.trailing_metadata() or ()
    return SERVICE_ERROR_TRAILER in trailers


def get_retry_hint_s(call: grpc.RpcError) -> float | None:
    """Return the retry delay that the server attached to the failed `call`, if any."""
    trailers: Any = call.trailing_metadata() or ()
    return next((int(value) / 1000 for key, value in trailers if key == RETRY_HINT_KEY), None)


def encode_request(request: Message) -> bytes:
    """Serialize `request`, rejecting an oversized one here, since it would terminate its stream."""
    encoded = request.SerializeToString()
    if len(encoded) > MAX_MESSAGE_BYTES:
        raise errors.InvalidInputError(
            f"{len(encoded):,} bytes are more than a message's {MAX_MESSAGE_BYTES:,}. "
            "Send fewer or smaller chips at a time."
        )
    return encoded
