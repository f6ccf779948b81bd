"""The figure of one or more explanations."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Final, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure, SubFigure
from matplotlib.markers import CARETLEFTBASE, CARETRIGHTBASE

from rangeline.shared.chips import Chip
from rangeline.shared.models import Recognition
from rangeline.shared.plots import (
    BLUE,
    GREEN,
    ORANGE,
    SECONDARY_TEXT_COLOUR,
    TEXT_COLOUR,
    apply_chart_style,
    save_figure,
)
from rangeline.training.explanations.explainer import ChipExplanation, Explanation
from rangeline.training.explanations.neighbours import Neighbour
from rangeline.training.explanations.occlusion import OcclusionMap, estimate_clutter_amplitude

_WIDTH_IN: Final = 12.0
_HEADING_HEIGHT_IN: Final = 0.75
_CHIP_ROW_HEIGHT_IN: Final = 2.55
_CHARTS_HEIGHT_IN: Final = 1.75
_IMAGE_SIDE_IN: Final = 1.7
_IMAGE_PITCH_IN: Final = 1.8
_MARGIN_IN: Final = 0.2
_NEIGHBOURS_LEFT_IN: Final = 4.7
_DISPLAY_RANGE_DB: Final = (-10, 24)
"""Relative to the clutter, so that a bright scatterer does not darken the rest of its chip."""
_MAX_CLASS_COUNT: Final = 5
_SCORE_AXIS_RADIUS: Final = 3.0
"""The score axis extends this far from the threshold. A longer bar ends in an arrowhead."""
_MIN_LOG_ODDS_RANGE: Final = 0.5
"""The colour scale covers at least this, so that a negligible effect does not look strong."""
_OCCLUSION_COLOURS: Final = LinearSegmentedColormap.from_list("occlusion", [BLUE, "white", ORANGE])


@apply_chart_style()
def save_explanation_figure(explanations: Sequence[tuple[str, Explanation]], path: Path) -> None:
    """Draw each (title, explanation) below the previous one, and save the figure at `path`."""
    heights_in = []
    for _, explanation in explanations:
        chip_heights_in = [_CHIP_ROW_HEIGHT_IN] * len(explanation.chips)
        heights_in += [_HEADING_HEIGHT_IN, *chip_heights_in, _CHARTS_HEIGHT_IN]
    # Axes have fixed positions, because constrained layout would double the rendering time.
    figure = Figure(figsize=(_WIDTH_IN, sum(heights_in)))
    figure.set_layout_engine("none")
    rows = iter(
        figure.subfigures(len(heights_in), height_ratios=heights_in, hspace=0, squeeze=False).flat
    )
    for title, explanation in explanations:
        _draw_heading(next(rows), title, explanation)
        for chip in explanation.chips:
            _draw_chip_row(next(rows), chip, explanation)
        row = next(rows)
        _draw_probabilities(_add_axes(row, 1.2, 0.35, 3.3, 1.1), explanation.recognition)
        _draw_scores(_add_axes(row, 5.4, 0.35, 6.4, 1.1), explanation)
    save_figure(figure, path)


def _add_axes(row: SubFigure, *bounds_in: float) -> Axes:
    """Add axes at (left, bottom, width, height), in inches from the lower left corner of `row`."""
    left, bottom, width, height = np.multiply(bounds_in, row.dpi) / np.tile(row.bbox.size, 2)
    return row.add_axes((left, bottom, width, height))


def _add_image_axes(row: SubFigure, left_in: float) -> Axes:
    axes = _add_axes(row, left_in, 0.55, _IMAGE_SIDE_IN, _IMAGE_SIDE_IN)
    axes.set(xticks=[], yticks=[], anchor="W")
    return axes


def _draw_heading(row: SubFigure, title: str, explanation: Explanation) -> None:
    label, left = explanation.recognition.label, _MARGIN_IN / _WIDTH_IN
    heading = f"{_abbreviate_text(title, 70)}: {_abbreviate_text(label or 'unknown', 20)}"
    row.text(left, 0.5, heading, size=12, weight="bold")
    model_ref = _abbreviate_text(explanation.model_ref, 20)
    row.text(1 - left, 0.5, model_ref, ha="right", color=SECONDARY_TEXT_COLOUR)
    row.text(left, 0.18, explanation.describe_decision(), color=GREEN if label else ORANGE)


def _draw_chip_row(row: SubFigure, chip: ChipExplanation, explanation: Explanation) -> None:
    """Draw a chip, its occlusion map, and its neighbours or the reason why it has none."""
    chip_count = explanation.recognition.chips
    _draw_chip(axes := _add_image_axes(row, _MARGIN_IN), chip.occlusion.chip)
    axes.set_title("Chip" if chip_count == 1 else f"Chip {chip.index + 1} of {chip_count}")
    is_profiles = chip.occlusion.chip.kind == "profiles"
    axes.set_xlabel("one profile per column" if is_profiles else "the radar is below", size=8)

    _draw_occlusion(axes := _add_image_axes(row, _MARGIN_IN + _IMAGE_PITCH_IN), chip.occlusion)
    label = _abbreviate_text(explanation.recognition.most_probable_class, 14)
    axes.set_title(f"Occlusion map for {label}")
    axes.set_xlabel("decrease in log-odds;\norange supports the class", size=8)

    for rank, neighbour in enumerate(chip.neighbours):
        axes = _add_image_axes(row, _NEIGHBOURS_LEFT_IN + rank * _IMAGE_PITCH_IN)
        axes.set_title("" if rank else "Nearest training chips")
        _draw_neighbour(axes, neighbour)
    if cause := explanation.missing_neighbours_cause:
        text = textwrap.fill(f"No nearest training chips: {cause}", 70)
        row.text(0.69, 0.55, text, ha="center", va="center", color=SECONDARY_TEXT_COLOUR)


def _draw_chip(axes: Axes, chip: Chip, opacity: float = 1.0) -> None:
    amplitudes = np.abs(chip.pixels)
    decibels = 20 * np.log10(amplitudes / estimate_clutter_amplitude(amplitudes) + 1e-6)
    min_db, max_db = _DISPLAY_RANGE_DB
    aspect: Literal["auto", "equal"] = "auto" if chip.kind == "profiles" else "equal"
    axes.imshow(decibels, "gray", vmin=min_db, vmax=max_db, aspect=aspect, alpha=opacity)


def _draw_occlusion(axes: Axes, occlusion: OcclusionMap) -> None:
    """Draw the map over its chip, or for precomputed HRRPs as a curve along range."""
    values = occlusion.log_odds_decrease
    limit = max(float(np.abs(values).max()), _MIN_LOG_ODDS_RANGE)
    ticks = np.array([-0.8, 0, 0.8]) * limit
    tick_labels = [f"{tick:.2g}" for tick in ticks]
    if occlusion.chip.kind == "profiles":
        for part, colour in (values.clip(min=0), ORANGE), (values.clip(max=0), BLUE):
            axes.fill_betweenx(range(len(values)), part[:, 0], color=colour, linewidth=0)
        axes.set(xlim=(-limit, limit), ylim=(len(values) - 0.5, -0.5))
        axes.set_xticks(ticks, tick_labels, size=8)
        return
    _draw_chip(axes, occlusion.chip, opacity=0.6)
    opacities = 0.9 * np.sqrt(np.abs(values) / limit).clip(0, 1)
    image = axes.imshow(values, _OCCLUSION_COLOURS, vmin=-limit, vmax=limit, alpha=opacities)
    colour_bar = axes.figure.colorbar(image, axes.inset_axes((1.04, 0, 0.05, 1)))
    colour_bar.set_ticks(ticks.tolist(), labels=tick_labels, size=8)


def _draw_neighbour(axes: Axes, neighbour: Neighbour) -> None:
    example = neighbour.example
    _draw_chip(axes, example.chip)
    file_name = textwrap.fill(_abbreviate_text(example.path.name, 48), 24)
    label = _abbreviate_text(example.label, 12)
    axes.set_xlabel(f"{label}, similarity {neighbour.similarity:.2f}\n{file_name}", size=8)


def _draw_probabilities(axes: Axes, recognition: Recognition) -> None:
    ranked = sorted(recognition.probabilities.items(), key=lambda item: -item[1])
    labels, probabilities = zip(*ranked[:_MAX_CLASS_COUNT], strict=True)
    bars = axes.barh(
        range(len(labels)),
        probabilities,
        tick_label=[_abbreviate_text(label, 14) for label in labels],
        color=BLUE if recognition.label else SECONDARY_TEXT_COLOUR,
    )
    axes.bar_label(bars, fmt="{:.1%}", padding=3)
    axes.set(title="Probabilities", xlim=(0, 1.2), xticks=[], ylim=(len(labels) - 0.5, -0.5))
    axes.grid(False)


def _draw_scores(axes: Axes, explanation: Explanation) -> None:
    """Draw the in-distribution score and its components as bars from the threshold."""
    if (score := explanation.recognition.in_distribution_score) is None:
        axes.set_visible(False)
        return
    scores = {"overall": score, **explanation.component_scores}
    values = np.array([*scores.values()])
    lengths = (values - explanation.threshold).clip(-_SCORE_AXIS_RADIUS, _SCORE_AXIS_RADIUS)
    colours = np.where(lengths >= 0, GREEN, ORANGE)
    bars = axes.barh([*scores], lengths, color=colours)
    axes.bar_label(bars, [f"{value:+.2f}" for value in values], padding=9)
    for index in np.flatnonzero(np.abs(lengths) == _SCORE_AXIS_RADIUS):
        marker = CARETRIGHTBASE if lengths[index] > 0 else CARETLEFTBASE
        axes.plot(lengths[index], index, marker=marker, markersize=9, color=colours[index])
    axes.axvline(0, color=TEXT_COLOUR, linewidth=1)
    axes.set_xticks([0], [f"threshold {explanation.threshold:g}"])
    limit = 1.35 * _SCORE_AXIS_RADIUS
    axes.set(title="In-distribution score", xlim=(-limit, limit), ylim=(2.5, -0.5))
    axes.grid(False)


def _abbreviate_text(text: str, max_length: int) -> str:
    """Return `text` with its middle elided to fit `max_length`, and invalid characters replaced."""
    text = text.encode(errors="replace").decode()
    if len(text) <= max_length:
        return text
    return f"{text[: max_length // 2]}…{text[-((max_length - 1) // 2) :]}"
