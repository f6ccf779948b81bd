"""The client's input types, and their encoding as protobuf messages."""

import os
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rangeline.protos.v1 import common_pb2, inference_pb2, ingest_pb2
from rangeline.services.api.conversions import convert_to_message, write_array
from rangeline.shared.errors import InvalidInputError, prefix_errors
from rangeline.shared.models import validate_threshold
from rangeline.shared.read_options import DEFAULT_READING, Reading
from rangeline.shared.readers import load_for_upload

type ChipLike = NDArray[Any] | str | os.PathLike[str] | bytes
"""An array shaped (range, cross-range), a chip file's path, or its content."""


@dataclass(frozen=True, slots=True, eq=False)
class Frame:
    """One chip of a track."""

    chip: ChipLike
    track: str
    model: str = ""
    """NAME or NAME@VERSION. Only a track's first frame requires it."""
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    """The idempotency key: a repeat in an open track is ignored, and sets `Result.duplicate`."""
    capture_time: datetime | None = None
    reading: Reading = DEFAULT_READING
    threshold: float | None = None
    """The lowest `in_distribution_score` that gets a label in this frame's result. None means 0."""


type Target = ChipLike | Sequence[ChipLike]
"""One chip, or a list of one target's chips, oldest first."""


def require_frame(frame: object) -> None:
    if not isinstance(frame, Frame):
        raise InvalidInputError(
            f"expected a Frame(chip, track, model), not {type(frame).__name__}. "
            "For a chip that has no track, call `recognize`."
        )


def require_multiple_targets(targets: object) -> None:
    """Reject a single chip, whose rows or characters would otherwise be iterated as targets."""
    if isinstance(targets, str | bytes | os.PathLike) or getattr(targets, "ndim", 3) < 3:
        raise InvalidInputError(
            "`targets` must be an iterable of targets, not one chip. For one, call `recognize`."
        )


def convert_threshold(threshold: object) -> float:
    """Return `threshold` as a float, or raise `InvalidInputError` unless it is a real number."""
    if isinstance(threshold, bool) or not isinstance(threshold, Real):
        raise InvalidInputError(f"`threshold` must be a number or None, not {threshold!r:.40}.")
    validate_threshold(float(threshold))
    return float(threshold)


def write_frame(frame: Frame, message: ingest_pb2.Frame) -> None:
    """Validate `frame` and encode it into `message`."""
    require_frame(frame)
    try:
        message.track, message.id, message.model = frame.track, frame.id, frame.model
    except TypeError, ValueError:
        raise InvalidInputError("a frame's track, id and model must be strings.") from None
    if frame.threshold is not None:
        message.threshold = convert_threshold(frame.threshold)
    write_chip(frame.chip, frame.reading, message.chip)
    if isinstance(frame.capture_time, datetime):
        message.capture_time.FromDatetime(frame.capture_time.astimezone())
    elif frame.capture_time is not None:
        raise InvalidInputError(
            f"capture_time must be a datetime, not {type(frame.capture_time).__name__}. "
            "`datetime.fromtimestamp` converts a Unix time."
        )


def write_target(
    target: Target,
    model: str,
    reading: Reading,
    message: inference_pb2.RecognizeRequest,
    threshold: float | None = None,
) -> None:
    """Encode the chips of `target`, the `model` name and the `threshold` into `message`."""
    if not isinstance(model, str):
        raise InvalidInputError(f"`model` must be NAME or NAME@VERSION, not {model!r:.80}.")
    message.model = model
    if threshold is not None:
        message.threshold = convert_threshold(threshold)
    for chip in target if isinstance(target, list | tuple | Iterator) else [target]:
        write_chip(chip, reading, message.chips.add())  # type: ignore[arg-type]


def write_chip(chip: ChipLike, reading: Reading, message: common_pb2.Chip) -> None:
    """Encode `chip` and its `reading` options into `message`. A path is read from disk."""
    if isinstance(chip, np.ndarray):
        if type(chip) is not np.ndarray and np.ma.is_masked(chip):
            raise InvalidInputError(
                "the array has masked pixels. Pass `array.filled(0)`, or `filled(-np.inf)` for "
                "decibels."
            )
        write_array(chip, message.array)
    elif isinstance(chip, bytes):
        message.file.data = chip
    elif isinstance(chip, str | os.PathLike):
        with prefix_errors(chip):
            message.file.data, reading = load_for_upload(Path(chip), reading)
        # The absolute path is sent because directory names can determine the file's scaling.
        message.file.name = os.fsencode(Path(chip).absolute()).decode(errors="replace")
    else:
        raise InvalidInputError(
            f"a chip must be a NumPy array, a path or a file's bytes, not {type(chip).__name__}."
        )
    if reading != DEFAULT_READING:
        message.reading.CopyFrom(convert_to_message(reading, common_pb2.Reading))
