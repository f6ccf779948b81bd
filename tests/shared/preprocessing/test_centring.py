"""Centring shifts the window onto the target, by at most `reach` pixels."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from rangeline.shared.chips import Chip
from rangeline.shared.preprocessing import ImagePreprocessor, ProfilePreprocessor, crop_centre

IMAGE_PREPROCESSOR = ImagePreprocessor(reach=8)
PREPROCESSORS = [
    IMAGE_PREPROCESSOR,
    ProfilePreprocessor(reach=8, looks=0, strips=8),
    ProfilePreprocessor(reach=8),
]
SHIFTS = st.integers(-8, 8)


def make_chip(row_shift=0, column_shift=0, gain=1.0):
    """Return clutter with a bright block four rows below the centre, shifted by the offsets."""
    rng = np.random.default_rng(0)
    amplitudes = rng.uniform(0.5, 1, (128, 128))
    amplitudes[63:74, 60:69] *= 20
    pixels = gain * amplitudes * np.exp(2j * np.pi * rng.random(amplitudes.shape))
    return Chip(
        pixels=np.roll(pixels, (row_shift, column_shift), (0, 1)).astype(np.complex64),
        kind="complex",
    )


@pytest.mark.parametrize("preprocessor", PREPROCESSORS)
@given(row_shift=SHIFTS, column_shift=SHIFTS, gain=st.sampled_from([1e-30, 1.0, 1e36]))
def test_input_is_invariant_to_gain_and_to_shifts_within_the_limit(
    preprocessor, row_shift, column_shift, gain
):
    shifted = preprocessor.preprocess_chip(make_chip(row_shift, column_shift, gain))
    assert_allclose(shifted, preprocessor.preprocess_chip(make_chip()), atol=1e-4)


def test_centring_shift_is_clamped_to_the_limit():
    assert_array_equal(
        IMAGE_PREPROCESSOR.preprocess_chip(make_chip(11, -10)),
        ImagePreprocessor().preprocess_chip(make_chip(3, -2)),
    )


def test_batched_chips_are_centred_independently():
    chips = [make_chip(5, -3), make_chip(), make_chip(-7, 8, gain=100)]
    batched = IMAGE_PREPROCESSOR.preprocess_crops(
        [IMAGE_PREPROCESSOR.crop_chip(chip) for chip in chips]
    )
    assert_array_equal(batched, [IMAGE_PREPROCESSOR.preprocess_chip(chip) for chip in chips])


def test_window_is_not_shifted_in_pure_clutter():
    clutter = np.random.default_rng(0).uniform(0.5, 1, (128, 128)).astype(np.float32)
    chip = Chip(pixels=clutter, kind="magnitude")
    assert_allclose(
        IMAGE_PREPROCESSOR.preprocess_chip(chip),
        ImagePreprocessor().preprocess_chip(chip),
        atol=1e-4,
    )


@pytest.mark.parametrize("shape", [(64, 64), (65, 71), (128, 64)])
def test_centring_pads_small_chips_by_reflection(shape):
    small_chip = Chip(pixels=crop_centre(make_chip(6, -5).pixels, *shape), kind="complex")
    window, expected = (
        IMAGE_PREPROCESSOR.extract_window(small_chip),
        IMAGE_PREPROCESSOR.extract_window(make_chip()),
    )
    assert window.min() > 0
    assert_array_equal(window[:58, 5:], expected[:58, 5:])


def test_precomputed_profiles_are_not_centred():
    chip = Chip(pixels=np.abs(make_chip(7).pixels), kind="profiles")
    with_centring, without_centring = (
        ProfilePreprocessor(trained_on="profiles", reach=shift) for shift in (8, 0)
    )
    assert_array_equal(with_centring.preprocess_chip(chip), without_centring.preprocess_chip(chip))
