"""Lanczos resampling of a chip to the pixel spacing that a model was trained on."""

from functools import lru_cache
from typing import Final

import numpy as np

from rangeline.shared.chips import Chip, Floats, Pixels
from rangeline.shared.errors import InvalidInputError
from rangeline.shared.preprocessing.centring import crop_centre

_SPACING_TOLERANCE: Final = 0.02
"""Relative. This difference moves the end of a 10 m vehicle by half of a 0.2 m pixel."""
_MIN_SPACING_RATIO: Final = 0.25
_MAX_SPACING_RATIO: Final = 1.5
"""Chip spacing / model spacing. Chips are oversampled about this much; coarser ones lack detail."""
_LANCZOS_LOBE_COUNT: Final = 8


def compute_resampling_steps(
    chip: Chip, model_spacing_m: tuple[float, float] | None
) -> tuple[float, float]:
    """Return the pixels of `chip` per model pixel, in (range, cross-range).

    A step is 1 if a spacing is unknown or the two agree within `_SPACING_TOLERANCE`. Raises
    `InvalidInputError` if they differ too much to resample.
    """
    if not model_spacing_m or not chip.spacing_m or chip.spacing_m == model_spacing_m:
        return 1, 1
    ratios = np.divide(chip.spacing_m, model_spacing_m)
    if chip.kind == "profiles":
        ratios[1] = 1
    if ratios.min() < _MIN_SPACING_RATIO or ratios.max() > _MAX_SPACING_RATIO:
        raise InvalidInputError(
            "its pixel spacing is {:.3g} × {:.3g} m, but the model's is {:.3g} × {:.3g} m, "
            "and only {:g} to {:g} times that can be resampled. Use a model trained at this "
            "spacing.".format(
                *chip.spacing_m, *model_spacing_m, _MIN_SPACING_RATIO, _MAX_SPACING_RATIO
            )
        )
    steps = np.where(np.abs(ratios - 1) <= _SPACING_TOLERANCE, 1, 1 / ratios)
    return float(steps[0]), float(steps[1])


def resample_rows(pixels: Pixels, row_count: int, step: float) -> Pixels:
    """Interpolate `row_count` rows around the centre of `pixels`, `step` input rows apart."""
    support = round(row_count * step + 2 * _LANCZOS_LOBE_COUNT * max(step, 1))
    input_row_count = min(len(pixels), support)
    input_rows = crop_centre(pixels, input_row_count, pixels.shape[1])
    resampled: Pixels = _build_lanczos_matrix(row_count, input_row_count, step) @ input_rows
    return resampled


@lru_cache(maxsize=4)
def _build_lanczos_matrix(output_size: int, input_size: int, step: float) -> Floats:
    """Return the weights, shape (output_size, input_size). They anti-alias if `step` > 1."""
    positions = (np.arange(output_size) - output_size // 2) * step + input_size // 2
    offsets = (positions[:, np.newaxis] - np.arange(input_size)) / max(step, 1)
    is_in_support = np.abs(offsets) < _LANCZOS_LOBE_COUNT
    weights = np.sinc(offsets) * np.sinc(offsets / _LANCZOS_LOBE_COUNT) * is_in_support
    return np.asarray(weights, np.float32)
