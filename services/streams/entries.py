"""The records of a frame in Redis, and their decoding from stream entries."""

import re
from typing import Final

import msgspec
import numpy as np

from rangeline.shared.chips import Floats
from rangeline.shared.errors import InvalidInputError
from rangeline.shared.models import Manifest
from rangeline.shared.results import Result
from rangeline.shared.schema import Record

MAX_NAME_LENGTH: Final = 256
_CURSOR: Final = re.compile(r"[0-9]{1,18}-[0-9]{1,18}")

type StreamItem = tuple[bytes, list[bytes]]
"""A raw stream entry: its id, and its alternating field names and values."""


class FrameHeader(Record, frozen=True, kw_only=True, omit_defaults=True):
    """The metadata of a frame. Its result repeats all but `threshold`."""

    track: str
    frame: str
    source: str = ""
    capture_time_ns: int | None = None
    accept_time_ns: int
    threshold: float | None = None
    """The lowest in-distribution score that gets a label, if the frame overrides the default."""

    def validate_fields(self) -> None:
        """Raise `InvalidInputError` for an invalid name, or a capture time out of range."""
        _validate_name("track", self.track)
        _validate_name("frame id", self.frame)
        if self.source:
            _validate_name("source", self.source)
        if not 0 <= (self.capture_time_ns or 0) < 2**63:
            raise InvalidInputError("capture_time must lie between the years 1970 and 2262.")

    @property
    def log_fields(self) -> dict[str, str]:
        return {"track": self.track[:MAX_NAME_LENGTH], "frame": self.frame[:MAX_NAME_LENGTH]}


class FrameEntry(msgspec.Struct, frozen=True, kw_only=True):
    """An accepted frame in its model's queue."""

    id: bytes
    header: FrameHeader
    track_id: bytes
    """Distinguishes successive tracks that have the same name."""
    sequence_number: int
    """The position in its track, starting at 1. It is stored in the field `place`."""
    fields: dict[bytes, bytes]
    """All stored fields, including `input:MEMBER` for each ensemble member."""
    delivery_count: int = 1

    def get_inputs(self, manifest: Manifest) -> list[Floats]:
        """Return the float32 input of each member of `manifest`, as a view of the stored bytes."""
        return [
            np.frombuffer(self.fields[f"input:{member.name}".encode()], np.float32).reshape(
                -1, *member.preprocessor.input_shape[1:]
            )
            for member in manifest.members
        ]


class FrameOutcome(Record, frozen=True, kw_only=True, omit_defaults=True):
    """The scores or the error that inference produced for one entry."""

    entry_id: bytes = msgspec.field(name="entry")
    header: FrameHeader
    scores: bytes = msgspec.field(default=b"", name="evidence")
    """float32, shape (members, classes + 1): the logits, then the in-distribution score."""
    error: str | None = None


_decode_header: Final = msgspec.msgpack.Decoder(FrameHeader).decode
_decode_result: Final = msgspec.msgpack.Decoder(Result).decode


def decode_entry(item: StreamItem, delivery_count: int = 1) -> FrameEntry:
    """Decode an `item` of a frame queue or of the dead letters."""
    entry_id, flat_fields = item
    fields = dict(zip(flat_fields[::2], flat_fields[1::2], strict=True))
    return FrameEntry(
        id=entry_id,
        header=_decode_header(fields[b"header"]),
        track_id=fields[b"track"],
        sequence_number=int(fields[b"place"]),
        fields=fields,
        delivery_count=delivery_count,
    )


def decode_result_item(item: StreamItem) -> Result:
    """Decode the result in an `item` of the results or dead letters, which is its first field."""
    entry_id, flat_fields = item
    return msgspec.structs.replace(_decode_result(flat_fields[1]), cursor=entry_id.decode())


def get_reply_items(reply: list[tuple[bytes, list[StreamItem]]] | None) -> list[StreamItem]:
    """Return the items in the `reply` to a read of one stream. A timed-out read replies nil."""
    return reply[0][1] if reply else []


def require_cursor(cursor: str) -> str:
    """Return `cursor`, or raise `InvalidInputError` unless it has the form of a stream id."""
    if not _CURSOR.fullmatch(cursor):
        raise InvalidInputError(f"{cursor[:40]!r} is not a cursor. Use one from a result.")
    return cursor


def _validate_name(field: str, name: str) -> None:
    if not name:
        raise InvalidInputError(
            f"{field} is empty. Set it to 1 to {MAX_NAME_LENGTH} printable characters."
        )
    if len(name) > MAX_NAME_LENGTH or not name.isprintable():
        raise InvalidInputError(
            f"{field} {name[:40]!r} must be at most {MAX_NAME_LENGTH} printable characters."
        )
