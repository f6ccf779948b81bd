"""The steps that all preprocessors share: validation, resampling, cropping and centring."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Annotated, Final

import numpy as np
from msgspec import Meta

from rangeline.shared.chips import MAX_SIDE, MIN_SIDE, Chip, ChipKind, Floats, Pixels
from rangeline.shared.errors import InvalidInputError
from rangeline.shared.preprocessing.centring import centre_target, crop_centre, pad_by_reflection
from rangeline.shared.preprocessing.resampling import compute_resampling_steps, resample_rows
from rangeline.shared.schema import Record

Side = Annotated[int, Meta(ge=MIN_SIDE, le=MAX_SIDE)]

_NOISE_FLOOR_CELL_COUNT: Final = 8
_MIN_AMPLITUDE: Final = float(np.finfo(np.float32).tiny)

_KIND_DESCRIPTIONS: Final[dict[ChipKind, str]] = {
    "complex": "complex chips",
    "magnitude": "magnitude-only chips",
    "profiles": "precomputed range profiles",
}


class BasePreprocessor(Record, frozen=True, kw_only=True, tag_field="input"):
    """The geometry of a network's input window, and the kind of chip that it was trained on.

    A chip is cropped (`crop_chip`), the crop is centred and normalised to a window, and the
    subclass transforms the window (`transform_windows`).
    """

    rows: Side = 64
    """The window's size in range cells."""
    columns: Side = 64
    """The window's size in cross-range cells."""
    reach: Annotated[int, Meta(ge=0, le=32)] = 0
    """The maximum centring shift from the chip's centre, in pixels along each axis."""
    trained_on: ChipKind = "complex"
    spacing_m: tuple[float, float] | None = None
    """The (range, cross-range) pixel spacing of the training chips, if known."""

    @property
    def keeps_phase(self) -> bool:
        return self.trained_on == "complex"

    @property
    def effective_centring_shift(self) -> int:
        """`reach`, or 0 for precomputed HRRPs, whose target cannot be located in the clutter."""
        return 0 if self.trained_on == "profiles" else self.reach

    def get_crop_shape(self, margin: int = 0) -> tuple[int, int]:
        """Return the window's (rows, columns), plus the centring shift and `margin` per side."""
        padding = 2 * (margin + self.effective_centring_shift)
        return self.rows + padding, self.columns + padding

    def preprocess_chip(self, chip: Chip) -> Floats:
        """Return the image or the range profiles that `chip` contributes to a network input."""
        return self.preprocess_crops([self.crop_chip(chip)])[0]

    def preprocess_crops(self, crops: Sequence[Pixels]) -> list[Floats]:
        """Complete `preprocess_chip` for a batch of `crops` from `crop_chip`.

        Consecutive crops of equal shape are processed together; precomputed HRRPs differ in width.
        """
        return [
            preprocessed_chip
            for _, group in itertools.groupby(crops, lambda crop: crop.shape)
            for preprocessed_chip in self.transform_windows(self._extract_windows(group))
        ]

    def extract_window(self, chip: Chip, margin: int = 0) -> Pixels:
        """Return the window of `chip`, centred on the target and normalised to remove sensor gain.

        `margin` adds that many pixels per side, within which augmentation shifts the window.
        """
        window: Pixels = self._extract_windows([self.crop_chip(chip, margin)])[0]
        return window

    def crop_chip(self, chip: Chip, margin: int = 0) -> Pixels:
        """Return the centre of `chip` at `spacing_m`, with the shape `get_crop_shape(margin)`.

        Precomputed HRRPs are cropped along range only, and limited to the latest `MAX_SIDE`
        profiles. This is the only step that rejects a chip, with `InvalidInputError`.
        """
        self._validate_chip(chip)
        pixels, (rows, columns) = chip.pixels, self.get_crop_shape(margin)
        range_step, cross_range_step = compute_resampling_steps(chip, self.spacing_m)
        if chip.kind == "profiles":
            pixels = _pad_with_noise_floor(pixels[:, -MAX_SIDE:], math.ceil(rows * range_step))
            columns = pixels.shape[1]
        elif self.reach:
            required_shape = rows * range_step, columns * cross_range_step
            pixels = pad_by_reflection(pixels, required_shape, self.reach)
        if range_step != 1:
            pixels = resample_rows(pixels, rows, range_step)
        if cross_range_step != 1:
            pixels = resample_rows(pixels.T, columns, cross_range_step).T
        pixels = crop_centre(pixels, rows, columns)
        # The central pixel is nearly always non-zero, which avoids a scan of the crop.
        if (
            abs(pixels.item(rows // 2, columns // 2)) < _MIN_AMPLITUDE
            and np.abs(pixels).max() < _MIN_AMPLITUDE
        ):
            raise InvalidInputError(
                f"the central {rows}×{columns} pixels are all zero, so there is no "
                "echo to recognise. Centre the chip on its target."
            )
        return pixels

    @abstractmethod
    def transform_windows(self, windows: Pixels) -> Floats:
        """Convert `windows`, shape (chips, rows, columns), to one preprocessed chip per window."""

    def _extract_windows(self, crops: Iterable[Pixels]) -> Pixels:
        """Stack `crops` of equal shape, centre each, and divide it by the crop's peak amplitude."""
        pixels = np.array([*crops], order="C")
        amplitudes = np.abs(pixels)
        windows: Pixels = pixels if self.keeps_phase else amplitudes
        peaks = np.maximum.reduce(amplitudes, axis=(1, 2), keepdims=True)
        if self.effective_centring_shift:
            windows = centre_target(windows, amplitudes, self.effective_centring_shift)
        windows.view(np.float32)[...] *= 1 / peaks
        return windows

    def _validate_chip(self, chip: Chip) -> None:
        """Raise `InvalidInputError` if `chip` is too small, or incompatible with `trained_on`."""
        is_profiles = chip.kind == "profiles"
        shape = chip.pixels.shape[::-1] if is_profiles else chip.pixels.shape
        drops_phase = chip.kind == "complex" and self.trained_on == "magnitude"
        if chip.kind != self.trained_on and not drops_phase:
            expected, actual = _KIND_DESCRIPTIONS[self.trained_on], _KIND_DESCRIPTIONS[chip.kind]
            hint = " If it holds profiles, set `reading.content=profiles`."
            raise InvalidInputError(
                f"this model was trained on {expected} and cannot use {actual}, such as this "
                f"input of shape {shape}. Send {expected}, or use a model trained on {actual}."
                + (hint if self.trained_on == "profiles" else "")
            )
        if (shape[1] if is_profiles else min(shape)) < MIN_SIDE:
            raise InvalidInputError(
                f"shape {shape} is too small to recognise: send at least {MIN_SIDE} "
                f"{'range cells' if is_profiles else 'pixels per side'}."
            )


def _pad_with_noise_floor(profiles: Pixels, min_rows: int) -> Pixels:
    """Pad `profiles`, shape (range cells, profiles), to `min_rows` with the median of each end.

    Zero padding would add a step down from the noise floor, which would dominate the profile.
    """
    if (missing_rows := min_rows - len(profiles)) <= 0:
        return profiles
    padding = (missing_rows + 1) // 2
    return np.pad(
        profiles, [(padding, padding), (0, 0)], "median", stat_length=_NOISE_FLOOR_CELL_COUNT
    )
