"""Locates fields in protobuf's wire format, so that pixels can be used without copying.

The protobuf runtime would copy them twice. It still parses and validates all other fields.
"""

from collections.abc import Iterator, Sequence
from typing import Final

from google.protobuf.message import DecodeError, Message

from rangeline.shared.errors import InvalidInputError

_VARINT: Final = 0
_FIXED_64: Final = 1
_LENGTH_DELIMITED: Final = 2
_MAX_FIELDS: Final = 2048
"""Later fields are left to the protobuf runtime, which parses many small fields far faster."""


def parse_message[M: Message](message_type: type[M], encoded: bytes | memoryview) -> M:
    """Parse `encoded` as a `message_type`, or raise `InvalidInputError`."""
    try:
        return message_type.FromString(encoded)  # type: ignore[arg-type]  # it accepts views
    except DecodeError:
        type_name = message_type.DESCRIPTOR.full_name
        raise InvalidInputError(f"the request is not a {type_name}.") from None


def parse_excluding_field[M: Message](
    message_type: type[M], encoded: bytes, field_number: int
) -> tuple[M, list[memoryview]]:
    """Parse `encoded`, but return the items of the repeated field `field_number` as views.

    Returns the message and those views. Items that follow the point where `_iterate_fields` stops
    are rare, and remain in the message.
    """
    view, other_fields, items, offset = memoryview(encoded), [], [], 0
    for number, start, end in _iterate_fields(view, 0, len(view)):
        if number == field_number:
            items.append(view[start:end])
        else:
            other_fields.append(view[offset:end])
        offset = end
    return parse_message(message_type, b"".join([*other_fields, view[offset:]])), items


def locate_field(encoded: memoryview, path: Sequence[int]) -> slice | None:
    """Return the byte range of the nested field that the field numbers in `path` lead to.

    Returns None unless every field on the path is known to occur exactly once.
    """
    start, end = 0, len(encoded)
    for number in path:
        fields = list(_iterate_fields(encoded, start, end))
        matches = [field for field in fields if field[0] == number]
        if len(matches) != 1 or fields[-1][2] != end:
            return None
        _, start, end = matches[0]
    return slice(start, end)


def _iterate_fields(
    encoded: memoryview, offset: int, end: int
) -> Iterator[tuple[int | None, int, int]]:
    """Yield (field number, value start, value end) for each field in `encoded[offset:end]`.

    A scalar field has the number None and an empty range at its end. Iteration stops after
    `_MAX_FIELDS`, or before a field that is malformed or has an encoding that requests do not use.
    """
    for _ in range(_MAX_FIELDS):
        if offset == end or (tag := encoded[offset]) > 0x7F:
            return
        if tag & 7 == _FIXED_64 and offset + 9 <= end:
            offset += 9
            yield None, offset, offset
            continue
        varint = 0
        for shift in 0, 7, 14, 21:
            if (offset := offset + 1) == end:
                return
            varint |= (encoded[offset] & 0x7F) << shift
            if encoded[offset] <= 0x7F:
                break
        else:
            return
        start = offset = offset + 1
        if tag & 7 == _VARINT:
            yield None, start, offset
        elif tag & 7 == _LENGTH_DELIMITED and (offset := start + varint) <= end:
            yield tag >> 3, start, offset
        else:
            return
