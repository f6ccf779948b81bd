import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from rangeline.shared.chips import Chip
from rangeline.shared.preprocessing import (
    ImagePreprocessor,
    ProfilePreprocessor,
    get_uniform_indices,
)
from rangeline.training.architectures import ARCHITECTURES

PIXELS = np.random.default_rng(0).standard_normal((128, 256), np.float32).view(np.complex64)
BAND_PREPROCESSOR = ARCHITECTURES["rlat"].preprocessor
MAGNITUDE_PREPROCESSORS = [
    ImagePreprocessor(),
    ProfilePreprocessor(trained_on="magnitude"),
    BAND_PREPROCESSOR,
]


def test_paper_preprocessor_averages_100_profiles_in_groups_of_10():
    profiles = np.abs(np.fft.fftshift(np.fft.ifft(PIXELS, axis=1), axes=1)).T[14:114]
    averaged = profiles.reshape(10, 10, 128).mean(axis=1)
    expected = averaged / np.linalg.norm(averaged, axis=1, keepdims=True)
    actual = ARCHITECTURES["rlat-paper"].preprocessor.preprocess_chip(
        Chip(pixels=PIXELS, kind="complex")
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_rlat_sums_power_in_eight_bands_and_normalises_them_jointly():
    window = np.abs(PIXELS[:64, :40])
    without_centring = replace(BAND_PREPROCESSOR, reach=0)
    bands = np.hsplit(np.minimum(window, np.quantile(window, 0.97, method="higher")), 8)
    expected = np.sqrt(np.linalg.norm(bands, axis=-1))
    _, actual = without_centring.preprocess_crops([PIXELS[64:, :40], PIXELS[:64, :40]])
    np.testing.assert_allclose(actual, (expected - expected.mean()) / expected.std() / 8, atol=1e-5)


@given(st.integers(1, 16), st.integers(1, 300))
def test_subsampling_keeps_the_bands_of_a_chip_together(band_count, chip_count):
    preprocessor = ProfilePreprocessor(looks=0, strips=band_count)
    track = [np.float32([[chip, band] for band in range(band_count)]) for chip in range(chip_count)]
    chips = preprocessor.build_sequence(track).reshape(-1, band_count, 2)
    assert len(chips) == min(chip_count, 32 // band_count)
    assert (chips[0, 0, 0], chips[-1, 0, 0]) == (
        max(chip_count - 256 // band_count, 0),
        chip_count - 1,
    )
    np.testing.assert_array_equal(chips, [track[int(chip)] for chip in chips[:, 0, 0]])


@pytest.mark.parametrize("preprocessor", [ProfilePreprocessor(), *MAGNITUDE_PREPROCESSORS])
@given(st.floats(-20, 20), st.floats(0, 6.3))
def test_preprocessing_is_invariant_to_gain_and_phase(preprocessor, log10_gain, phase):
    gain = np.complex64(10**log10_gain * np.exp(1j * phase))
    original, scaled = (Chip(pixels=pixels, kind="complex") for pixels in (PIXELS, PIXELS * gain))
    np.testing.assert_allclose(
        preprocessor.preprocess_chip(scaled), preprocessor.preprocess_chip(original), atol=1e-4
    )


@pytest.mark.parametrize("preprocessor", MAGNITUDE_PREPROCESSORS)
def test_preprocessing_is_invariant_to_saturation(preprocessor):
    raw = np.abs(PIXELS) ** 3
    original, clipped = (
        preprocessor.preprocess_chip(Chip(pixels=pixels.astype(np.complex64), kind="complex"))
        for pixels in (raw, np.minimum(raw, np.quantile(raw, 0.985)))
    )
    np.testing.assert_allclose(clipped, original, atol=1e-4)


@pytest.mark.parametrize("preprocessor", [ProfilePreprocessor(), *MAGNITUDE_PREPROCESSORS])
def test_single_point_is_preserved_and_constant_chip_is_finite(preprocessor):
    pixels = np.zeros((64, 64), np.complex64)
    pixels[30, 33] = 1
    assert preprocessor.preprocess_chip(Chip(pixels=pixels, kind="complex")).max() > 0.9
    flat = preprocessor.preprocess_chip(Chip(pixels=np.ones_like(pixels), kind="complex"))
    assert np.abs(flat).max() <= 1


@given(st.integers(1, 300), st.integers(2, 32))
def test_uniform_indices_are_evenly_spaced_from_first_to_last(size, max_count):
    indices = get_uniform_indices(size, max_count)
    assert (len(indices), indices[0], indices[-1]) == (min(size, max_count), 0, size - 1)
    steps = np.diff(indices)
    assert size == 1 or 1 <= steps.min() >= steps.max() - 1


@pytest.mark.parametrize(
    ("preprocessor", "expected_shapes"),
    [
        (ImagePreprocessor(), [(1, 64, 64)]),
        (ProfilePreprocessor(), [(1, 64)] * 8),
        (BAND_PREPROCESSOR, [(8, 64)]),
    ],
)
def test_only_sub_aperture_looks_split_into_steps(preprocessor, expected_shapes):
    preprocessed_chip = preprocessor.preprocess_chip(Chip(pixels=PIXELS, kind="complex"))
    steps = preprocessor.split_into_steps(preprocessed_chip)
    assert [step.shape for step in steps] == expected_shapes
    np.testing.assert_array_equal(np.concatenate(steps), preprocessed_chip)
