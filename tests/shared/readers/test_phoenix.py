import re
import tracemalloc

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from rangeline.shared.chips import GroundTruth
from rangeline.shared.errors import InvalidInputError
from rangeline.shared.readers import decode_chip, read_chip
from support import chip_files as files

PIXELS = files.generate_speckle((20, 18))
CONTENT = files.build_phoenix(
    PIXELS, label="t72_tank", serial="132", azimuth_deg=0.0, depression_deg=17
)
HEADER_BYTES = len(CONTENT) - PIXELS.nbytes
CONTENT_WITHOUT_CHECKSUM = CONTENT.replace(b"Chip_MD5_CheckSum", b"Unrecognised_Name")
KEYS = re.findall(rb"(\w+)=", CONTENT[:HEADER_BYTES])


def try_decode_chip(content):
    """Return the chip, or None on `InvalidInputError`. Fail if decoding allocates 1 MiB or more."""
    tracemalloc.start()
    try:
        return decode_chip(content).chip
    except InvalidInputError:
        return None
    finally:
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak_bytes < 1 << 20


@given(st.integers(8, 70), st.integers(12, 70), st.integers(0, 99))
def test_round_trip_at_any_size(row_count, column_count, seed):
    pixels = files.generate_speckle((row_count, column_count), seed)
    file = decode_chip(files.build_phoenix(pixels, azimuth_deg=0.0, synthetic=True))
    assert_allclose(file.chip.pixels, pixels, rtol=1e-5)
    assert file.truth == GroundTruth(azimuth_deg=0.0, synthetic=True)


@given(st.integers(0, len(CONTENT) - 1))
def test_any_truncation_is_rejected(length):
    assert try_decode_chip(CONTENT[:length]) is None


@given(st.integers(HEADER_BYTES, len(CONTENT) - 1), st.integers(0, 7))
def test_any_flipped_pixel_bit_fails_the_checksum(offset, bit):
    corrupted = bytearray(CONTENT)
    corrupted[offset] ^= 1 << bit
    with pytest.raises(InvalidInputError, match="checksum"):
        decode_chip(bytes(corrupted))


@settings(max_examples=300)
@given(st.integers(0, HEADER_BYTES), st.integers(0, 30), st.binary(max_size=30), st.booleans())
@example(CONTENT.index(b"MD5"), 0, b"\0\0", True)
def test_spliced_header_gives_the_same_pixels_or_is_rejected(
    offset, removed_bytes, inserted, has_checksum
):
    content = CONTENT if has_checksum else CONTENT_WITHOUT_CHECKSUM
    removed_bytes = min(removed_bytes, HEADER_BYTES - offset)
    if chip := try_decode_chip(content[:offset] + inserted + content[offset + removed_bytes :]):
        assert_allclose(chip.pixels, PIXELS, rtol=1e-5)


def test_header_that_differs_from_its_declared_length_is_rejected():
    for offset in range(HEADER_BYTES):
        before, after = CONTENT_WITHOUT_CHECKSUM[:offset], CONTENT_WITHOUT_CHECKSUM[offset:]
        for content in (before + b"x" + after, before + after[1:] + b"x"):
            with pytest.raises(InvalidInputError):
                decode_chip(content)


def test_shape_must_match_the_file_size_without_a_checksum():
    assert_allclose(decode_chip(CONTENT_WITHOUT_CHECKSUM).chip.pixels, PIXELS, rtol=1e-5)
    with pytest.raises(InvalidInputError, match="2,720 bytes of pixels, but 2,880 follow"):
        decode_chip(CONTENT_WITHOUT_CHECKSUM.replace(b"Columns= 18", b"Columns= 17"))


def test_unknown_radar_position_is_rejected():
    with pytest.raises(InvalidInputError, match="RadarPosition 'north'"):
        decode_chip(CONTENT.replace(b"bottom", b"north "))


@settings(max_examples=300)
@given(st.sampled_from(KEYS), st.integers().map(str) | st.floats().map(str) | st.text(max_size=20))
def test_any_field_value_gives_a_valid_chip_or_is_rejected(key, value):
    header = re.sub(key + b"=.*", lambda _: key + b"= " + value.encode(), CONTENT[:HEADER_BYTES])
    header = re.sub(rb"(?<=Length= )00\d{3}", b"%05d" % len(header), header)
    if chip := try_decode_chip(header + CONTENT[HEADER_BYTES:]):
        assert np.isfinite(chip.pixels).all()
        assert chip.spacing_m is None or min(chip.spacing_m) > 0


def test_pixels_follow_the_native_header():
    header = CONTENT[:HEADER_BYTES].replace(b"native_header_length= 0", b"native_header_length= 7")
    chip = decode_chip(header + bytes(7) + CONTENT[HEADER_BYTES:]).chip
    assert_allclose(chip.pixels, PIXELS, rtol=1e-5)


def test_radar_position_rotates_the_chip():
    chip = decode_chip(CONTENT.replace(b"bottom", b"top   ")).chip
    assert_allclose(chip.pixels, PIXELS[::-1, ::-1], rtol=1e-5)


def test_real_file_is_labelled_by_header_not_extension(real_data_directory):
    file = read_chip(real_data_directory / "formats" / "HB14931.015")
    assert (file.chip.pixels.shape, file.chip.spacing_m) == ((54, 54), files.SPACING_M)
    assert file.truth == GroundTruth(
        label="slicey", serial="1", azimuth_deg=162.952271, depression_deg=15
    )
