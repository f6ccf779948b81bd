"""Conversion of chips to high-resolution range profiles (HRRPs), and of tracks to sequences."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from msgspec import Meta
from msgspec.structs import replace
from numpy.typing import NDArray

from rangeline.shared.chips import MIN_SIDE, Floats, Pixels
from rangeline.shared.preprocessing.base import BasePreprocessor, Side
from rangeline.shared.preprocessing.image import clip_amplitudes

_Count = Annotated[int, Meta(ge=1, le=1024)]


class SequenceLayout(NamedTuple):
    """The sizes with which a track's stored profiles are subsampled to a network input."""

    values_per_step: int
    history_step_count: int
    sequence_step_count: int


class ProfilePreprocessor(BasePreprocessor, frozen=True, kw_only=True, tag="sequence"):
    """Converts a chip to a few HRRPs, shape (profiles, range cells).

    A profile is either a sub-aperture look of a complex chip, in which the scatterers of a range
    cell interfere, or a cross-range band, whose power is summed per range cell as at the output of
    one Doppler filter. Bands need no phase, and preserve a scatterer's approximate position.
    """

    columns: Side = 40
    looks: Annotated[int, Meta(ge=0, le=1024)] = 8
    """Sub-aperture looks per complex chip. With 0, or without phase, cross-range bands are used."""
    bins_per_look: _Count = 4
    """The number of adjacent bins of the cross-range spectrum that are averaged into a look."""
    strips: Annotated[int, Meta(ge=1, le=MIN_SIDE)] = 1
    """Cross-range bands per chip."""
    exponent: Annotated[float, Meta(gt=0, le=2)] = 0.5
    """The amplitude's power law. Below 1 it stops one glint from masking the other scatterers."""
    remove_mean: bool = True
    sequence_length: _Count = 32
    """The maximum number of profiles in a network input."""
    history: _Count = 256
    """The number of a track's latest profiles from which a sequence is subsampled."""

    def __post_init__(self) -> None:
        if self.looks * self.bins_per_look > self.columns:
            raise ValueError("looks × bins_per_look must not exceed columns")

    @property
    def keeps_phase(self) -> bool:
        return self.trained_on == "complex" and self.looks > 0

    @property
    def profiles_per_step(self) -> int:
        """The profiles that subsampling treats as a unit: a chip's bands if they fit, or else 1."""
        has_bands = self.trained_on != "profiles" and not self.keeps_phase
        bands_fit = self.strips <= min(self.sequence_length, self.history)
        return self.strips if has_bands and bands_fit else 1

    @property
    def sequence_step_count(self) -> int:
        return self.sequence_length // self.profiles_per_step

    @property
    def history_step_count(self) -> int:
        return self.history // self.profiles_per_step

    @property
    def input_kind(self) -> Literal["sequence"]:
        return "sequence"

    @property
    def input_shape(self) -> tuple[int, int]:
        """The shape of one full-length network input: (profiles, range cells)."""
        return self.sequence_length, self.rows

    @property
    def fusion_window(self) -> int:
        """1, because a sequence already spans its track, so its scores are not averaged."""
        return 1

    @property
    def sequence_layout(self) -> SequenceLayout:
        return SequenceLayout(
            self.rows * self.profiles_per_step, self.history_step_count, self.sequence_step_count
        )

    def resize_input(self, *, sequence_length: int | None, pixels: int | None) -> Self:
        """Return a copy with `sequence_length`, if set. `pixels` is ignored."""
        return replace(self, sequence_length=sequence_length or self.sequence_length)

    def transform_windows(self, windows: Pixels) -> Floats:
        """Convert `windows`, shape (chips, rows, columns), to HRRPs (chips, profiles, range cells).

        Profiles are normalised to unit energy. The bands of a chip are normalised jointly, because
        their relative levels are informative.
        """
        amplitudes = np.ascontiguousarray(self._compute_profile_amplitudes(windows))
        profiles: Floats = amplitudes**self.exponent
        steps = profiles.reshape(-1, self.profiles_per_step * profiles.shape[2])
        if self.remove_mean:
            steps -= np.add.reduce(steps, axis=1, keepdims=True) / steps.shape[1]
        steps /= np.sqrt(np.vecdot(steps, steps) / self.profiles_per_step + 1e-20)[:, np.newaxis]
        return profiles

    def build_sequence(self, track: Sequence[Floats]) -> Floats:
        """Return the network input for the preprocessed chips of `track`, oldest first.

        The latest `history` profiles are subsampled uniformly to at most `sequence_length`.
        """
        profiles = np.concatenate(track[-self.history :]) if len(track) > 1 else track[0]
        if len(profiles) <= min(self.sequence_length, self.history):
            return profiles
        cell_count = profiles.shape[1]
        steps = profiles.reshape(-1, self.profiles_per_step, cell_count)[-self.history_step_count :]
        if len(steps) > (step_count := self.sequence_step_count):
            steps = steps[get_uniform_indices(len(steps), step_count)]
        return steps.reshape(-1, cell_count)

    def build_single_chip_input(self, preprocessed_chip: Floats) -> Floats:
        """Return the network input for a track of one chip."""
        return self.build_sequence([preprocessed_chip])

    def split_into_steps(self, preprocessed_chip: Floats) -> list[Floats]:
        """Split a chip's profiles into arrays of `profiles_per_step` profiles."""
        return np.split(preprocessed_chip, len(preprocessed_chip) // self.profiles_per_step)

    def _compute_profile_amplitudes(self, windows: Pixels) -> Floats:
        """Return the unnormalised HRRPs of `windows`, shape (chips, profiles, range cells)."""
        if self.trained_on == "profiles":
            return windows.swapaxes(1, 2)[:, -self.history :]
        if self.keeps_phase:
            spectrum = np.abs(np.fft.ifft(windows)).swapaxes(1, 2)
            looks: Floats = (
                _build_look_matrix(self.looks, self.bins_per_look, self.columns) @ spectrum
            )
            return looks
        power = clip_amplitudes(windows)
        power *= power
        bands: Floats = np.sqrt(
            _build_band_matrix(self.strips, self.columns) @ power.swapaxes(1, 2)
        )
        return bands


@lru_cache(maxsize=32)
def _build_band_matrix(band_count: int, columns: int) -> Floats:
    """Return the matrix, shape (bands, columns), that sums the columns of each cross-range band."""
    return np.eye(band_count, dtype=np.float32)[:, np.arange(columns) * band_count // columns]


@lru_cache(maxsize=32)
def _build_look_matrix(look_count: int, bins_per_look: int, bin_count: int) -> Floats:
    """Return the matrix, shape (looks, bins), that averages the spectral bins of each look.

    The looks are centred on zero frequency; the outer bins contain only the zero padding of image
    formation.
    """
    matrix = np.zeros((look_count, bin_count), np.float32)
    bins = np.arange(look_count * bins_per_look)
    matrix[bins // bins_per_look, bins - len(bins) // 2] = 1 / bins_per_look
    return matrix


def get_uniform_indices(size: int, max_count: int) -> NDArray[np.intp]:
    """Return at most `max_count` evenly spaced indices from 0 to `size` - 1, ending at the last.

    `streams/lua/accept.lua` repeats this formula inside Redis; a test checks that the two agree.
    """
    count = min(size, max_count)
    return size - 1 - np.arange(count - 1, -1, -1) * (size - 1) // max(count - 1, 1)
