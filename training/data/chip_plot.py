"""Plots chips next to their range profiles."""

from collections.abc import Sequence
from pathlib import Path
from typing import Final

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rangeline.shared.chips import MAX_SIDE, MIN_SIDE, Chip, Floats
from rangeline.shared.plots import BLUE, apply_chart_style, save_figure
from rangeline.shared.preprocessing import ProfilePreprocessor, crop_centre, get_uniform_indices

_DYNAMIC_RANGE_DB: Final = 45
_MAX_PROFILES: Final = 8
_MAX_COLUMNS: Final = 2


@apply_chart_style()
def save_chip_plot(chips: Sequence[tuple[str, Chip]], path: Path) -> None:
    """Plot the image and range profiles of each (title, chip), and save the figure at `path`."""
    column_count = min(len(chips), _MAX_COLUMNS)
    row_count = -(-len(chips) // column_count)
    figure = Figure(figsize=(7.5 * column_count, 3.8 * row_count))
    panels = figure.subfigures(row_count, column_count, squeeze=False).flat
    for panel, (title, chip) in zip(panels, chips, strict=False):
        panel.suptitle(title, fontsize=10)
        image_axes, profile_axes = panel.subplots(1, 2, sharey=True)
        _draw_image(image_axes, chip)
        _draw_profiles(profile_axes, chip)
    save_figure(figure, path)


def _draw_image(axes: Axes, chip: Chip) -> None:
    """Draw the amplitude of `chip` in decibels relative to its peak."""
    amplitude = np.abs(chip.pixels)
    decibels = 20 * np.log10(
        np.maximum(amplitude / amplitude.max(), 10 ** (-_DYNAMIC_RANGE_DB / 20))
    )
    is_profiles = chip.kind == "profiles"
    axes.imshow(decibels, cmap="gray", aspect="auto" if is_profiles else "equal")
    axes.grid(False)
    axes.set(
        xlabel="profile" if is_profiles else "cross-range (pixels)",
        ylabel="range (pixels); the radar is below",
    )


def _draw_profiles(axes: Axes, chip: Chip) -> None:
    """Draw up to `_MAX_PROFILES` evenly spaced range profiles, aligned with the image's rows."""
    profiles = _compute_profiles(chip)
    range_indices = np.arange(profiles.shape[1]) + len(chip.pixels) // 2 - profiles.shape[1] // 2
    for position, index in enumerate(
        indices := get_uniform_indices(len(profiles), _MAX_PROFILES), 1
    ):
        axes.plot(
            position + 1.2 * profiles[index] / profiles.max(), range_indices, color=BLUE, lw=0.9
        )
    axes.set_xticks(range(1, len(indices) + 1), [str(index + 1) for index in indices])
    axes.set(xlabel="amplitude of each profile", ylim=(len(chip.pixels) - 0.5, -0.5))


def _compute_profiles(chip: Chip) -> Floats:
    """Return the default preprocessor's profiles of `chip`, shape (profile, range).

    They cover the chip's full range extent, without amplitude compression or mean removal.
    """
    row_count = min(max(len(chip.pixels), MIN_SIDE), MAX_SIDE)
    preprocessor = ProfilePreprocessor(
        rows=row_count, trained_on=chip.kind, exponent=1, remove_mean=False
    )
    column_count = chip.pixels.shape[1] if chip.kind == "profiles" else preprocessor.columns
    window = crop_centre(chip.pixels / np.abs(chip.pixels).max(), row_count, column_count)
    profiles: Floats = preprocessor.transform_windows(window[np.newaxis])[0]
    return profiles
