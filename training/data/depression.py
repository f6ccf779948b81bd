"""Simulates a larger depression angle, on pixels (chip, range, cross-range).

At a steeper look, a vehicle's shadow is shorter, and its deck scatters diffusely, which fills the
dark region between the near side and the shadow.
"""

from typing import Final

import numpy as np

from rangeline.shared.chips import Floats, Pixels
from rangeline.shared.preprocessing.centring import TARGET_ROW_OFFSET
from rangeline.training.data.chip_transforms import (
    compute_local_mean,
    get_pixel_offsets,
    resample_chips,
)

CLUTTER_GAIN_DB: Final = 2.0
"""The rise of the clutter level at strength 1."""
_SHADOW_COMPRESSION: Final = 1.2
"""At strength 1, a shadow is shorter by a factor of up to 1 plus this value."""
_DECK_GAIN: Final = 0.8
"""The deck's maximum amplitude at strength 1, relative to the target's local mean."""
_MAX_DECK_LEVEL: Final = 4.0
"""The limit on that local mean, as a multiple of the clutter level, so that glints do not smear."""
_DECK_OFFSET_RANGE: Final = (-1, 6)
"""Rows between the bright near side and the deck, towards the shadow."""
_MIN_RELATIVE_STRENGTH: Final = -0.3
"""A negative strength lengthens the shadow, as a shallower look does, and adds no deck."""
_TARGET_HALF_LENGTH: Final = 20
"""Only rows within this distance of the target's nominal row locate its far edge."""
_EDGE_OFFSET: Final = 3
"""Rows between a column's target centroid and the start of its shadow."""
_EDGE_SMOOTHING_COLUMNS: Final = 9


class DepressionSimulator:
    """Holds the deck envelope and the shadow's starting rows of fixed chips."""

    def __init__(self, windows: Pixels, target_masks: Floats, clutter_levels: Floats) -> None:
        """Analyse `windows`, given soft `target_masks` and `clutter_levels`, shape (chip, 1, 1)."""
        self._deck_envelopes = np.minimum(
            compute_local_mean(np.abs(windows) * target_masks), _MAX_DECK_LEVEL * clutter_levels
        )
        offsets = get_pixel_offsets(windows)[0] - TARGET_ROW_OFFSET
        weights = compute_local_mean(target_masks**2, (1, _EDGE_SMOOTHING_COLUMNS))
        weights *= np.abs(offsets) < _TARGET_HALF_LENGTH
        # The added 1 puts the centroid of a column without target pixels at the nominal row.
        centroids = (weights * offsets).sum(axis=1) / (weights.sum(axis=1) + 1)
        self._edge_offsets = centroids[:, np.newaxis] + (TARGET_ROW_OFFSET - _EDGE_OFFSET)

    def transform_chips(
        self,
        pixels: Pixels,
        chunk: slice,
        strength: float,
        *,
        deck_texture: Pixels,
        clutter: Pixels,
        rng: np.random.Generator,
    ) -> Pixels:
        """Add a deck to `pixels`, the chips in `chunk`, and scale their shadows column by column.

        `deck_texture` is speckle of about unit amplitude. `clutter` fills the vacated rows.
        """
        row_offsets, column_offsets = get_pixel_offsets(pixels)
        rows, columns = row_offsets - row_offsets[0] + 0.5, column_offsets - column_offsets[0]
        deck_strengths, shadow_strengths = strength * rng.uniform(
            _MIN_RELATIVE_STRENGTH, 1, (2, len(pixels), 1, 1)
        ).astype(np.float32)
        deck_offsets = rng.uniform(*_DECK_OFFSET_RANGE, (len(pixels), 1)).round().astype(np.intp)
        deck_rows = (np.arange(len(rows)) + deck_offsets).clip(0, len(rows) - 1)
        envelopes = self._deck_envelopes[chunk][np.arange(len(pixels))[:, np.newaxis], deck_rows]
        decks = envelopes * (_DECK_GAIN * deck_strengths.clip(0)) * deck_texture
        pixels = pixels + decks if np.iscomplexobj(pixels) else np.sqrt(pixels**2 + decks**2)

        shadow_depths = np.minimum(row_offsets - self._edge_offsets[chunk], 0)
        source_rows = rows + shadow_depths * (_SHADOW_COMPRESSION * shadow_strengths)
        return resample_chips(pixels, source_rows, columns, clutter)
