"""Synthetic outliers for outlier exposure, on pixels (chip, range, cross-range).

A network that is trained to be uncertain about them must measure a vehicle's size, which variants
of one type share and other types do not.
"""

from typing import Final

import numpy as np

from rangeline.shared.chips import Pixels
from rangeline.shared.preprocessing.centring import TARGET_ROW_OFFSET
from rangeline.training.data.chip_transforms import get_pixel_offsets, resample_chips

_LOG_SCALE_RANGE: Final = (0.17, 0.35)
"""The magnitude of the log scale factor. A smaller change could be due to the depression angle."""
_TRANSPOSITION_PROBABILITY: Final = 0.2
"""The other outliers are rescaled."""


def distort_into_outliers(pixels: Pixels, clutter: Pixels, rng: np.random.Generator) -> Pixels:
    """Rescale or transpose each chip about its target. `clutter` fills the vacated pixels."""
    shape = len(pixels), 1, 1
    log_scales = rng.uniform(*_LOG_SCALE_RANGE, shape) * rng.choice([-1, 1], shape)
    is_transposed = rng.random(shape) < _TRANSPOSITION_PROBABILITY
    scales = np.where(is_transposed, 0, np.exp(log_scales)).astype(np.float32)
    row_offsets, column_offsets = get_pixel_offsets(pixels)
    row_offsets = row_offsets - TARGET_ROW_OFFSET
    return resample_chips(
        pixels,
        scales * row_offsets + (0.5 - row_offsets[0]) + is_transposed * column_offsets,
        scales * column_offsets + (0.5 - column_offsets[0]) + is_transposed * row_offsets,
        clutter,
    )
