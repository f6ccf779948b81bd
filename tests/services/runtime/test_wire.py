"""Zero-copy parsing of requests agrees with the protobuf runtime's parser."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rangeline.protos.v1.common_pb2 import Chip
from rangeline.protos.v1.inference_pb2 import RecognizeRequest, RecognizeStreamRequest
from rangeline.services.client.frames import write_target
from rangeline.services.inference.targets import MAX_CHIPS, TargetReader, parse_target
from rangeline.services.runtime import wire
from rangeline.shared.errors import InvalidInputError
from rangeline.shared.read_options import DEFAULT_READING, Reading


def encode_field(number, value, padding=0):
    """Encode a length-delimited field, with `padding` redundant bytes in its length varint."""
    digits = [len(value) >> shift & 0x7F for shift in range(0, len(value).bit_length() or 1, 7)]
    digits += [0] * padding
    return bytes([number << 3 | 2, *(digit | 0x80 for digit in digits[:-1]), digits[-1]]) + value


def build_field_strategy(number, values):
    """Return a strategy for field `number` with one of `values`, and sometimes a padded length."""
    return st.builds(encode_field, st.just(number), values, st.sampled_from([0] * 9 + [1, 3, 5]))


# A varint, fixed-width fields, a group that contains a field 3, a long tag, and a truncated field.
UNUSUAL_FIELDS = st.sampled_from(
    [b"\x78\x05", b"\x7dabcd", b"\x19abcdefgh", b"\x7b\x1a\x01x\x7c", b"\x82\x01\x00", b"\x1a"]
)


@st.composite
def draw_message(draw, *usual, rare=UNUSUAL_FIELDS):
    """Draw the `usual` fields in any order, sometimes with a repeated or a `rare` field."""
    parts = [draw(strategy) for strategy in usual]
    if draw(st.integers(0, 5)) == 5:
        parts.append(draw(st.one_of(*usual, rare, UNUSUAL_FIELDS)))
    return b"".join(draw(st.permutations(parts)))


PIXELS = b"pixels"
ARRAYS = draw_message(
    st.just(b"\x08\x05"),
    build_field_strategy(2, st.just(b"\x02\x03")),
    build_field_strategy(3, st.just(PIXELS)),
)
READINGS = build_field_strategy(
    3, build_field_strategy(2, st.sampled_from([b"top", b"left", b"nowhere"]))
)
CHIPS = draw_message(build_field_strategy(1, ARRAYS), rare=READINGS | st.just(encode_field(2, b"")))
TARGETS = draw_message(
    build_field_strategy(1, st.sampled_from([b"a", b"b", PIXELS])), build_field_strategy(2, CHIPS)
)


@st.composite
def draw_request(draw):
    """Draw a request with copies of a target that have other pixels or one changed byte."""
    target, copies = draw(TARGETS), []
    for _ in range(draw(st.integers(1, 4))):
        copy = bytearray(target.replace(PIXELS, draw(st.binary(min_size=6, max_size=6)), 1))
        if draw(st.booleans()):
            copy[draw(st.integers(0, len(copy) - 1))] = draw(st.integers(0, 127))
        copies.append(build_field_strategy(1, st.sampled_from([target, bytes(copy)])))
    return draw(draw_message(*copies))


def call_or_get_error(function, *arguments):
    """Return the result of `function`, or the message of its `InvalidInputError`."""
    try:
        return function(*arguments)
    except InvalidInputError as error:
        return str(error)


def read_pixels(source):
    return source(DEFAULT_READING).pixels.tolist()


def decode_targets(read, request):
    """Return each model, threshold and chip that `read` finds in `request`, or None if invalid."""
    if isinstance(targets := call_or_get_error(read, request), str):
        return None
    return [
        (t.model, repr(t.threshold), [call_or_get_error(read_pixels, chip) for chip in t.chips])
        for t in targets
    ]


def parse_with_protobuf(request):
    return [*map(parse_target, wire.parse_message(RecognizeStreamRequest, request).targets)]


def encode_single_chip(after_pixels=b"", after_array=b""):
    array = b"\x08\x05" + encode_field(2, b"\x02\x03") + encode_field(3, PIXELS) + after_pixels
    return encode_field(
        1, encode_field(1, b"a") + encode_field(2, encode_field(1, array) + after_array)
    )


@settings(max_examples=300)
@example(encode_single_chip(after_pixels=encode_field(3, b"others")), b"")
@example(encode_single_chip(after_pixels=b"\x7dabcd" + encode_field(3, b"others")), b"")
@example(encode_single_chip(after_array=encode_field(1, encode_field(3, b"others"))), b"")
@example(encode_single_chip(after_array=encode_field(2, encode_field(1, b"a file"))), b"")
@given(draw_request(), st.binary(max_size=12))
def test_stream_request_parses_as_with_protobuf(request, noise):
    target_reader = TargetReader()
    for encoded in request, request[: -len(noise)], request + noise, noise, request:
        assert decode_targets(target_reader.read_targets, encoded) == decode_targets(
            parse_with_protobuf, encoded
        )


@given(
    st.lists(
        build_field_strategy(2, CHIPS)
        | build_field_strategy(1, st.just(b"a"))
        | UNUSUAL_FIELDS
        | st.binary(max_size=3)
    )
)
def test_repeated_field_is_extracted_completely_and_in_order(parts):
    def reassemble_request(encoded):
        request, items = wire.parse_excluding_field(RecognizeRequest, encoded, 2)
        chips = [*(wire.parse_message(Chip, item) for item in items), *request.chips]
        request.ClearField("chips")
        request.chips.extend(chips)
        return request

    encoded = b"".join(parts)
    actual, expected = (
        call_or_get_error(reassemble_request, encoded),
        call_or_get_error(wire.parse_message, RecognizeRequest, encoded),
    )
    assert actual == expected or type(actual) is type(expected) is str


@pytest.mark.parametrize("reading", [DEFAULT_READING, Reading(spacing_m=(0.2, 0.2))])
@pytest.mark.parametrize("threshold", [None, 0.5])
def test_pixels_are_not_copied(reading, threshold):
    chips = np.random.default_rng(0).random((5, 64, 128), np.float32).view(np.complex64)
    request = RecognizeStreamRequest()
    for chip in chips:
        write_target(chip, "rlat", reading, request.targets.add(), threshold)
    encoded = request.SerializeToString()
    for chip, target in zip(chips, TargetReader().read_targets(encoded), strict=True):
        [source] = target.chips
        np.testing.assert_array_equal(source(DEFAULT_READING).pixels, chip)
        assert np.shares_memory(source(DEFAULT_READING).pixels, np.frombuffer(encoded, np.uint8))


def test_fields_beyond_the_limit_are_parsed_by_protobuf():
    encoded = encode_field(1, b"") * 100_000
    remainder, items = wire.parse_excluding_field(RecognizeStreamRequest, encoded, 1)
    assert MAX_CHIPS < len(items) == 100_000 - len(remainder.targets) < 10_000
    with pytest.raises(InvalidInputError, match="at most 1,024 targets"):
        TargetReader().read_targets(encoded)
