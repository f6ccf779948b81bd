"""Conversions between protobuf messages and domain types, so domain code needs no protobuf."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Final

import msgspec
import numpy as np
from google.protobuf import json_format
from google.protobuf.message import Message
from numpy.typing import NDArray

from rangeline.protos.v1 import common_pb2, inference_pb2
from rangeline.services.api.status_codes import encode_error
from rangeline.shared.chips import Chip
from rangeline.shared.errors import InvalidInputError, RangelineError, prefix_errors
from rangeline.shared.read_options import DEFAULT_READING, Reading
from rangeline.shared.readers import convert_array_to_chip, decode_chip
from rangeline.shared.results import Answer, Result
from rangeline.shared.schema import to_record

_Array = common_pb2.Array
_DTYPES: Final[Mapping[int, np.dtype[Any]]] = {
    _Array.COMPLEX64: np.dtype("<c8"),
    _Array.FLOAT32: np.dtype("<f4"),
    _Array.COMPLEX128: np.dtype("<c16"),
    _Array.FLOAT64: np.dtype("<f8"),
    _Array.UINT8: np.dtype("u1"),
    _Array.UINT16: np.dtype("<u2"),
    _Array.UINT32: np.dtype("<u4"),
    _Array.UINT64: np.dtype("<u8"),
    _Array.INT8: np.dtype("i1"),
    _Array.INT16: np.dtype("<i2"),
    _Array.INT32: np.dtype("<i4"),
    _Array.INT64: np.dtype("<i8"),
}
_TYPE_CODES: Final[Mapping[np.dtype[Any], Any]] = {dtype: code for code, dtype in _DTYPES.items()}
_TIMESTAMP_FIELDS: Final = ("capture_time", "accept_time", "answer_time")


def convert_to_record[R](message: Message, record_type: type[R]) -> R:
    """Convert `message` to a validated `record_type`, matching fields by name."""
    return to_record(to_plain_values(message), record_type)


def convert_to_message[M: Message](record: object, message_type: type[M]) -> M:
    """Convert a record or a dict to a `message_type`, matching fields by name."""
    try:
        return json_format.ParseDict(
            msgspec.json.decode(msgspec.json.encode(record)), message_type()
        )
    except (json_format.ParseError, TypeError) as error:
        raise InvalidInputError(str(error)) from None


def to_plain_values(message: Message) -> dict[str, Any]:
    """Return the set fields of `message` as JSON-compatible values, by protobuf field name."""
    try:
        values = json_format.MessageToDict(message, preserving_proto_field_name=True)
    except (json_format.Error, ValueError) as error:
        raise InvalidInputError(str(error)) from None
    restored: dict[str, Any] = _restore_integers(values)
    return restored


def _restore_integers(value: Any) -> Any:
    """Convert integral floats to ints recursively, since a protobuf Struct has only floats."""
    if isinstance(value, dict):
        return {key: _restore_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_restore_integers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def decode_chip_message(message: common_pb2.Chip, model_defaults: Reading) -> Chip:
    """Decode the array or file in `message`. Its reading options override `model_defaults`."""
    if message.HasField("array"):
        data = message.array.data
        return create_array_decoder(message, len(data))(data, model_defaults)
    if message.HasField("file"):
        explicit_options, name = _get_explicit_options(message), message.file.name[-1024:]
        with prefix_errors(name[-200:] or "the file"):
            return decode_chip(message.file.data, name, explicit_options, model_defaults).chip
    raise InvalidInputError("the chip is empty. Set its array or its file.")


def create_array_decoder(
    message: common_pb2.Chip, byte_count: int
) -> Callable[[bytes | memoryview, Reading], Chip]:
    """Return a function of (pixel bytes, model defaults) that decodes them as a chip.

    It uses the dtype, shape and reading options of `message`, which are validated once against
    `byte_count`, and so can be reused for all arrays of that size.
    """
    explicit_options, array = _get_explicit_options(message), message.array
    dtype, shape = _DTYPES.get(array.type), tuple(array.shape)
    if dtype is None:
        raise InvalidInputError("the array has no type. Set it, for example to COMPLEX64.")
    validate_array_size(byte_count, dtype, shape)
    return lambda data, model_defaults: convert_array_to_chip(
        np.ndarray(shape, dtype, data), explicit_options, model_defaults
    )


def _get_explicit_options(message: common_pb2.Chip) -> Reading:
    if not message.HasField("reading"):
        return DEFAULT_READING
    with prefix_errors("reading"):
        return convert_to_record(message.reading, Reading)


def validate_array_size(byte_count: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
    """Raise `InvalidInputError` unless `shape` is valid and takes `byte_count` bytes as `dtype`."""
    if len(shape) > 8 or min(shape, default=0) < 1:
        raise InvalidInputError(f"{shape[:9]} is not the shape of a chip. Use (rows, columns).")
    if byte_count != (expected_byte_count := math.prod(shape) * dtype.itemsize):
        raise InvalidInputError(
            f"an array of shape {shape} and type {dtype} takes {expected_byte_count:,} bytes, but "
            f"{byte_count:,} were sent. Check the shape and the type."
        )


def write_array(array: NDArray[Any], message: common_pb2.Array) -> None:
    """Copy `array` into `message`, as float64 or complex128 if its dtype has no `Array.Type`."""
    if array.dtype not in _TYPE_CODES:
        if array.dtype.kind not in "cfiu":
            raise InvalidInputError(f"pixels must be real or complex numbers, not {array.dtype}.")
        little_endian = array.dtype.newbyteorder("<")
        fallback_dtype = "<c16" if array.dtype.kind == "c" else "<f8"
        array = array.astype(little_endian if little_endian in _TYPE_CODES else fallback_dtype)
    message.type, message.data = _TYPE_CODES[array.dtype], array.tobytes()
    message.shape.extend(array.shape)


def write_recognition(answer: Answer, message: common_pb2.Recognition) -> None:
    """Copy the fields of `answer` into the empty `message`."""
    message.model, message.version, message.chips = answer.model, answer.version, answer.chips
    if answer.label is not None:
        message.label = answer.label
    if answer.in_distribution_score is not None:
        message.in_distribution_score = answer.in_distribution_score
    message.classes.extend(answer.probabilities)
    message.probabilities.extend(answer.probabilities.values())


def extract_answer_fields(message: common_pb2.Recognition) -> dict[str, Any]:
    """Return the keyword arguments of the `Answer` that `message` encodes."""
    return {
        "model": message.model,
        "version": message.version,
        "label": message.label if message.HasField("label") else None,
        "probabilities": dict(zip(message.classes, message.probabilities, strict=True)),
        "chips": message.chips,
        "in_distribution_score": (
            message.in_distribution_score if message.HasField("in_distribution_score") else None
        ),
    }


def encode_result(result: Result) -> inference_pb2.Result:
    message = inference_pb2.Result(
        track=result.track, frame=result.frame, source=result.source, cursor=result.cursor
    )
    if result.error is None:
        write_recognition(result, message.recognition)
    else:
        message.error.CopyFrom(encode_error(RangelineError(result.error)))
    for field in _TIMESTAMP_FIELDS:
        if (time_ns := getattr(result, f"{field}_ns")) is not None:
            timestamp = getattr(message, field)
            timestamp.seconds, timestamp.nanos = divmod(time_ns, 10**9)
    return message


def decode_result(message: inference_pb2.Result) -> Result:
    fields = extract_answer_fields(message.recognition)
    for field in _TIMESTAMP_FIELDS:
        if message.HasField(field):
            timestamp = getattr(message, field)
            fields[f"{field}_ns"] = timestamp.seconds * 10**9 + timestamp.nanos
    return Result(
        track=message.track,
        frame=message.frame,
        source=message.source,
        cursor=message.cursor,
        error=message.error.message if message.HasField("error") else None,
        **fields,
    )
