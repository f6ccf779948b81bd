"""Parsing of direct recognition requests into targets whose chips are decoded lazily."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Final, NoReturn

from msgspec import Struct

from rangeline.protos.v1 import common_pb2
from rangeline.protos.v1 import inference_pb2 as pb
from rangeline.services.api.conversions import create_array_decoder, decode_chip_message
from rangeline.services.runtime import wire
from rangeline.services.runtime.preprocessing import ChipSource
from rangeline.shared.chips import Chip
from rangeline.shared.errors import InvalidInputError
from rangeline.shared.read_options import Reading

MAX_CHIPS: Final = 1024
"""The maximum number of chips, and of targets, in one request."""
_MAX_TEMPLATE_BYTES: Final = 4096
"""This bounds the memory of an idle stream, which retains its last template."""
_TARGETS_FIELD: Final = pb.RecognizeStreamRequest.TARGETS_FIELD_NUMBER
_PIXELS_FIELD_PATH: Final = (
    pb.RecognizeRequest.CHIPS_FIELD_NUMBER,
    common_pb2.Chip.ARRAY_FIELD_NUMBER,
    common_pb2.Array.DATA_FIELD_NUMBER,
)


class RecognitionTarget(Struct, frozen=True):
    model: str
    chips: Sequence[ChipSource]
    """Decoding these raises the target's validation errors, so no other target is affected."""
    threshold: float | None = None


def parse_target(request: pb.RecognizeRequest) -> RecognitionTarget:
    """Return the target of `request`, deferring all validation until its chips are decoded."""
    if not 1 <= len(request.chips) <= MAX_CHIPS:
        return RecognitionTarget(request.model, [partial(_reject_chip_count, len(request.chips))])
    chips = [partial(decode_chip_message, chip) for chip in request.chips]
    return RecognitionTarget(request.model, chips, _get_threshold(request))


def _get_threshold(request: pb.RecognizeRequest) -> float | None:
    return request.threshold if request.HasField("threshold") else None


def _reject_chip_count(chip_count: int, _: Reading) -> NoReturn:
    raise InvalidInputError(f"a target must have 1 to {MAX_CHIPS:,} chips, not {chip_count:,}.")


class _TargetTemplate(Struct, frozen=True):
    """The serialized form of a single-array target, except for its pixel bytes."""

    prefix: bytes
    pixel_slice: slice
    suffix: bytes
    size: int
    model: str
    threshold: float | None
    decode_chip: Callable[[memoryview, Reading], Chip]

    def is_match(self, encoded: memoryview) -> bool:
        """Return whether the serialized target `encoded` differs at most in its pixels."""
        return (
            len(encoded) == self.size
            and encoded[: self.pixel_slice.start] == self.prefix
            and encoded[self.pixel_slice.stop :] == self.suffix
        )


class TargetReader:
    """Parses one stream's requests, reusing a parse for targets that differ only in pixels."""

    def __init__(self) -> None:
        self._template: _TargetTemplate | None = None

    def read_targets(self, request: bytes) -> list[RecognitionTarget]:
        """Return the targets of `request`, a serialized `RecognizeStreamRequest`."""
        remainder, encoded_targets = wire.parse_excluding_field(
            pb.RecognizeStreamRequest, request, _TARGETS_FIELD
        )
        if len(encoded_targets) + len(remainder.targets) > MAX_CHIPS:
            raise InvalidInputError(f"a request may contain at most {MAX_CHIPS:,} targets.")
        return [*map(self._parse_target, encoded_targets), *map(parse_target, remainder.targets)]

    def _parse_target(self, encoded: memoryview) -> RecognitionTarget:
        if not (template := self._template) or not template.is_match(encoded):
            request = wire.parse_message(pb.RecognizeRequest, encoded)
            if not (template := _build_template(request, encoded)):
                return parse_target(request)
            self._template = template
        chip = partial(template.decode_chip, encoded[template.pixel_slice])
        return RecognitionTarget(template.model, [chip], template.threshold)


def _build_template(request: pb.RecognizeRequest, encoded: memoryview) -> _TargetTemplate | None:
    """Return a template for `request`, serialized as `encoded`, if it is one valid array."""
    is_one_array = len(request.chips) == 1 and request.chips[0].HasField("array")
    pixel_slice = wire.locate_field(encoded, _PIXELS_FIELD_PATH) if is_one_array else None
    if pixel_slice and len(encoded) - (pixel_slice.stop - pixel_slice.start) <= _MAX_TEMPLATE_BYTES:
        prefix, suffix = bytes(encoded[: pixel_slice.start]), bytes(encoded[pixel_slice.stop :])
        with suppress(InvalidInputError):  # `decode_chip_message` reports it
            decode_chip = create_array_decoder(
                request.chips[0], pixel_slice.stop - pixel_slice.start
            )
            model, threshold = request.model, _get_threshold(request)
            return _TargetTemplate(
                prefix, pixel_slice, suffix, len(encoded), model, threshold, decode_chip
            )
    return None
