import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from rangeline.shared.chips import Chip
from rangeline.shared.errors import InvalidInputError
from rangeline.shared.preprocessing import ProfilePreprocessor

PREPROCESSOR = ProfilePreprocessor(spacing_m=(0.2, 0.2))


def make_chip(shape, spacing_m):
    """Return three fixed point scatterers at 0.45 m resolution, sampled at `spacing_m`."""
    range_m, cross_range_m = (
        (np.arange(size) - size // 2) * step for size, step in zip(shape, spacing_m, strict=True)
    )
    pixels = sum(
        echo * np.outer(np.sinc((range_m - y) / 0.9) ** 2, np.sinc((cross_range_m - x) / 0.9) ** 2)
        for echo, y, x in [(1, 0, 0), (0.7j, 3.1, -1.3), (-0.5, -4.4, 2.2)]
    )
    return Chip(pixels=pixels.astype(np.complex64), kind="complex", spacing_m=spacing_m)


@pytest.mark.parametrize(
    ("shape", "spacing_m"),
    [((301, 300), (0.06, 0.1)), ((64, 71), (0.3, 0.25)), ((193, 192), (0.2, 0.15))],
)
def test_different_spacing_is_resampled(shape, spacing_m):
    expected = PREPROCESSOR.extract_window(make_chip((128, 128), (0.2, 0.2)))
    assert_allclose(PREPROCESSOR.extract_window(make_chip(shape, spacing_m)), expected, atol=0.005)


def test_spacing_within_tolerance_is_not_resampled():
    pixels = make_chip((128, 128), (0.2, 0.2)).pixels
    similar, unknown = (
        Chip(pixels=pixels, kind="complex", spacing_m=spacing_m)
        for spacing_m in [(0.202, 0.2), None]
    )
    assert_array_equal(PREPROCESSOR.extract_window(similar), PREPROCESSOR.extract_window(unknown))


@pytest.mark.parametrize("cross_range_spacing_m", [0.01, 0.4, 7])
def test_unsupported_spacing_error_names_both_spacings(cross_range_spacing_m):
    message = f"0.2 × {cross_range_spacing_m} m, but the model's is 0.2 × 0.2"
    with pytest.raises(InvalidInputError, match=message):
        PREPROCESSOR.preprocess_chip(make_chip((64, 64), (0.2, cross_range_spacing_m)))
