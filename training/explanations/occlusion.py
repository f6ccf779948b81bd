"""Occlusion sensitivity (Zeiler and Fergus, 2014): how much a class depends on each pixel."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Final

import numpy as np

from rangeline.shared.chips import MAX_SIDE, Chip, Floats
from rangeline.shared.models import Manifest, PreprocessedChip
from rangeline.shared.models.recognizer import Recognizer
from rangeline.shared.preprocessing import get_uniform_indices
from rangeline.shared.preprocessing.resampling import compute_resampling_steps

_IMAGE_PATCH_FRACTION: Final = 0.1
"""A patch's side as a fraction of the region's: 8 pixels, or 1.6 m, for the default models."""
_IMAGE_POSITION_COUNT: Final = 19
"""Patch positions per axis, with which adjacent patches overlap by half."""
_PROFILE_PATCH_FRACTION: Final = 0.05
_PROFILE_POSITION_COUNT: Final = 128
_BATCH_SIZE: Final = 64
_MIN_PROBABILITY: Final = 1e-300

type _Region = tuple[slice, slice]


@dataclass(frozen=True, kw_only=True, slots=True, eq=False)
class OcclusionMap:
    chip: Chip
    """The central region of the chip that the model's preprocessors read."""
    log_odds_decrease: Floats
    """The mean decrease over the patches that cover each pixel, with the shape of `chip.pixels`.

    It is positive for evidence of the class, and constant across precomputed profiles."""


def compute_occlusion_map(recognizer: Recognizer, chip: Chip, label: str) -> OcclusionMap:
    """Occlude each patch of `chip` in turn, and measure the change in the log-odds of `label`.

    A patch is set to the clutter's amplitude, because zeros would resemble a shadow. Log-odds are
    used because a confident model's probability saturates.
    """
    manifest = recognizer.model.manifest
    region = _get_input_region(manifest, chip)
    amplitudes = np.abs(chip.pixels[region])
    fill_amplitude = estimate_clutter_amplitude(amplitudes)

    def preprocess_occluded(patch: _Region) -> PreprocessedChip:
        pixels = chip.pixels.copy()
        values = pixels[region][patch]
        phasors = np.exp(1j * np.angle(values)) if chip.kind == "complex" else 1
        values[...] = fill_amplitude * phasors
        return manifest.preprocess_chip(replace(chip, pixels=pixels))

    [baseline] = _compute_log_odds(recognizer, [manifest.preprocess_chip(chip)], label)
    sums, patch_counts = np.zeros((2, *amplitudes.shape), np.float32)
    all_patches = _list_patches(amplitudes.shape, is_profiles=chip.kind == "profiles")
    for patches in itertools.batched(all_patches, _BATCH_SIZE, strict=False):
        log_odds = _compute_log_odds(recognizer, [*map(preprocess_occluded, patches)], label)
        for patch, occluded in zip(patches, log_odds, strict=True):
            sums[patch] += baseline - occluded
            patch_counts[patch] += 1
    return OcclusionMap(
        chip=replace(chip, pixels=chip.pixels[region]), log_odds_decrease=sums / patch_counts
    )


def estimate_clutter_amplitude(amplitudes: Floats) -> float:
    """Return the median of the non-zero `amplitudes`, since most of a chip is clutter."""
    return float(np.median(amplitudes[amplitudes > 0]))


def _get_input_region(manifest: Manifest, chip: Chip) -> _Region:
    """Return the rows and columns of `chip` that cover the crop of every member."""
    crop_shapes = [
        np.multiply(
            member.preprocessor.get_crop_shape(),
            compute_resampling_steps(chip, member.preprocessor.spacing_m),
        )
        for member in manifest.members
    ]
    sizes = np.minimum(np.ceil(np.max(crop_shapes, axis=0)), chip.pixels.shape).astype(int)
    starts = np.array(chip.pixels.shape) // 2 - sizes // 2
    rows, columns = map(slice, starts, starts + sizes, strict=True)
    return rows, slice(-MAX_SIDE, None) if chip.kind == "profiles" else columns


def _list_patches(shape: tuple[int, ...], *, is_profiles: bool) -> list[_Region]:
    """Return overlapping patches that cover `shape`. For profiles, a patch spans all columns."""
    if is_profiles:
        intervals = _list_intervals(shape[0], _PROFILE_PATCH_FRACTION, _PROFILE_POSITION_COUNT)
        return [(rows, slice(None)) for rows in intervals]
    rows, columns = (
        _list_intervals(size, _IMAGE_PATCH_FRACTION, _IMAGE_POSITION_COUNT) for size in shape
    )
    return [*itertools.product(rows, columns)]


def _list_intervals(size: int, fraction: float, max_count: int) -> list[slice]:
    """Return up to `max_count` evenly spaced intervals, each a `fraction` of an axis of `size`."""
    length = math.ceil(size * fraction)
    starts = get_uniform_indices(size - length + 1, max_count)
    return [slice(start, start + length) for start in starts]


def _compute_log_odds(
    recognizer: Recognizer, chips: Sequence[PreprocessedChip], label: str
) -> list[float]:
    """Return the calibrated log-odds of `label` for each of `chips` as a separate target."""
    log_odds = []
    for recognition in recognizer.recognize(chips, [[index] for index in range(len(chips))]):
        probabilities = recognition.probabilities
        # 1 - p would round to zero for a confident prediction.
        complement = sum(value for name, value in probabilities.items() if name != label)
        log_odds.append(
            math.log(probabilities[label] + _MIN_PROBABILITY)
            - math.log(complement + _MIN_PROBABILITY)
        )
    return log_odds
