"""The images of an evaluation report, as data URLs. No user-supplied text is drawn into them."""

import io
from collections.abc import Mapping, Sequence
from typing import Final

import numpy as np
from matplotlib import colormaps, colors, image
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from rangeline.shared.chips import Chip, Floats
from rangeline.shared.models import DEFAULT_THRESHOLD
from rangeline.shared.plots import BLUE, GREEN, ORANGE, SECONDARY_TEXT_COLOUR, TEXT_COLOUR
from rangeline.shared.preprocessing import crop_centre
from rangeline.training.evaluation.confidence_intervals import ProportionEstimate
from rangeline.training.evaluation.reliability import CalibrationBins
from rangeline.training.evaluation.results import Evaluation, TrackResult, list_scores
from rangeline.training.reports.page import (
    create_figure,
    encode_data_url,
    encode_figure,
    encode_fraction_chart,
)

_THUMBNAIL_SIDE: Final = 80
_SCORE_BIN_COUNT: Final = 50
_CURVE_POINT_COUNT: Final = 200
_MIN_TRACKS_PER_BIN: Final = 5
"""The accuracy of a smaller calibration bin is dominated by sampling noise."""


def get_class_colours(class_count: int) -> list[str]:
    """Return a distinct hex colour for each class."""
    if class_count <= 10:
        return [colors.to_hex(colormaps["tab10"](index)) for index in range(class_count)]
    turbo = colormaps["turbo"]
    return [colors.to_hex(turbo(index / (class_count - 1))) for index in range(class_count)]


def render_length_chart(
    evaluation: Evaluation, accuracy: Mapping[int, ProportionEstimate], unit: str
) -> str:
    """Plot `accuracy`, its interval and the fractions labelled against track length in `unit`."""
    figure, axes = create_figure(7.6, 3.2)
    lengths, estimates = list(evaluation.results), accuracy.values()
    if accuracy:
        values = [estimate.value for estimate in estimates]
        lows = [estimate.low for estimate in estimates]
        highs = [estimate.high for estimate in estimates]
        axes.plot(lengths, values, "o-", color=BLUE, lw=2.2, label="accuracy")
        axes.fill_between(lengths, lows, highs, color=BLUE, alpha=0.13, lw=0, label="95% interval")
    for label, fractions, colour in (
        ("labelled correctly", evaluation.labelled_correctly, GREEN),
        ("unknown labelled", evaluation.unknown_labelled, ORANGE),
    ):
        if fractions:
            axes.plot(lengths, list(fractions.values()), ".--", color=colour, label=label)
    axes.set_xscale("log", base=2)
    axes.set_xticks(lengths, map(str, lengths))
    axes.set_xlabel(f"track length ({unit}s)")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside upper left", ncols=4)
    return encode_fraction_chart(figure)


def render_score_histogram(evaluation: Evaluation, length: int) -> str:
    """Plot the scores of the known and unknown tracks of `length`, and mark the thresholds."""
    figure, axes = create_figure(4.9, 2.8)
    # The outer bins include the outliers, which would otherwise compress the axis.
    low, high = np.quantile(list_scores(evaluation.results[length]), [0.005, 0.995]).tolist()
    low, high = min(low, DEFAULT_THRESHOLD - 0.1), max(high, DEFAULT_THRESHOLD + 0.1)
    for label, results, colour in (
        ("known", evaluation.known_results, BLUE),
        ("unknown", evaluation.unknown_results, ORANGE),
    ):
        if scores := list_scores(results.get(length, ())):
            counts, edges = np.histogram(np.clip(scores, low, high), _SCORE_BIN_COUNT, (low, high))
            axes.stairs(
                counts / len(scores), edges, fill=True, color=colour, alpha=0.6, label=label
            )
    axes.axvline(DEFAULT_THRESHOLD, color=TEXT_COLOUR, lw=1.3, label="model's threshold")
    if evaluation.threshold:
        axes.axvline(evaluation.threshold, color=GREEN, lw=1.5, ls="--", label="requested")
    axes.set_xlabel("in-distribution score")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside upper left", ncols=4, handlelength=1.5, columnspacing=1.2)
    return encode_figure(figure)


def render_reliability_diagram(bins_by_length: Mapping[int, CalibrationBins], unit: str) -> str:
    """Plot accuracy against confidence for the shortest, median and longest track lengths."""
    figure, axes = create_figure(4.9, 3.6)
    lengths, min_confidence = list(bins_by_length), 0.9
    plotted_lengths = dict.fromkeys([lengths[0], lengths[(len(lengths) - 1) // 2], lengths[-1]])
    for length, colour in zip(plotted_lengths, (BLUE, ORANGE, GREEN), strict=False):
        bins = bins_by_length[length]
        is_plotted = bins.counts >= min(_MIN_TRACKS_PER_BIN, int(bins.counts.max()))
        confidences, accuracies = bins.mean_confidences[is_plotted], bins.accuracies[is_plotted]
        label = f"{length} {unit}{'s' * (length > 1)}"
        axes.plot(confidences, accuracies, color=colour, label=label)
        areas = 14 + 160 * np.sqrt(bins.counts[is_plotted] / bins.counts.sum())
        axes.scatter(
            confidences, accuracies, areas, colour, alpha=0.75, edgecolors="white", zorder=3
        )
        min_confidence = min(min_confidence, confidences.min())
    axes.plot(
        [min_confidence, 1], [min_confidence, 1], ":", color=SECONDARY_TEXT_COLOUR, label="ideal"
    )
    return _encode_percentage_plot(figure, axes, "confidence", "accuracy")


def render_rejection_chart(results: Sequence[TrackResult], threshold: float | None) -> str:
    """Plot selective accuracy against coverage, and mark the model's and any other `threshold`.

    One curve rejects tracks by the in-distribution score, and the other by confidence.
    """
    figure, axes = create_figure(4.9, 3.6)
    is_correct = np.array([result.is_correct for result in results], np.float32)
    ood_scores = np.array([result.recognition.in_distribution_score or 0.0 for result in results])
    confidences = np.array([result.confidence for result in results])
    grid = np.linspace(0.05 * len(results), len(results), _CURVE_POINT_COUNT)
    accepted_counts = np.unique(grid.astype(int))
    accepted_counts = accepted_counts[accepted_counts > 0]
    for label, scores, colour, line_style in (
        ("by score", ood_scores, BLUE, "-"),
        ("by confidence", confidences, SECONDARY_TEXT_COLOUR, "--"),
    ):
        if np.ptp(scores):  # The scores are constant for a model without a threshold.
            correct_counts = np.cumsum(is_correct[np.argsort(-scores)])[accepted_counts - 1]
            coverages, accuracies = accepted_counts / len(results), correct_counts / accepted_counts
            axes.plot(coverages, accuracies, line_style, color=colour, label=label)
    markers = [("model's threshold", DEFAULT_THRESHOLD, ORANGE)]
    markers += [("requested", threshold, GREEN)] if threshold else []
    for label, value, colour in markers:
        if (is_accepted := ood_scores >= value).any():
            point = is_accepted.mean(), is_correct[is_accepted].mean()
            axes.scatter(*point, 70, colour, edgecolors=TEXT_COLOUR, zorder=3, label=label)
    return _encode_percentage_plot(figure, axes, "coverage", "accuracy of accepted tracks")


def render_projection_chart(
    points: Floats, colours: Sequence[str], is_known: Sequence[bool]
) -> str:
    """Plot `points`, shape (chip, 2), in `colours`: circles if `is_known`, otherwise triangles."""
    figure, axes = create_figure(4.9, 3.8)
    for marker, mask in ("o", np.array(is_known)), ("^", ~np.array(is_known)):
        x, y = points[mask].T
        axes.scatter(x, y, 15, np.array(colours)[mask], marker=marker, alpha=0.85, linewidths=0)
    axes.set_axis_off()
    return encode_figure(figure, "png", "image/png")


def render_chip_thumbnail(chip: Chip) -> str:
    """Render the square root of the amplitude of the chip's centre, clipped at quantile 0.998."""
    rows, columns = (min(side, _THUMBNAIL_SIDE) for side in chip.pixels.shape)
    values = np.sqrt(np.abs(crop_centre(chip.pixels, rows, columns)))
    buffer = io.BytesIO()
    image.imsave(buffer, values, 0, float(np.quantile(values, 0.998)), "inferno", "png")
    return encode_data_url(buffer.getvalue(), "image/png")


def _encode_percentage_plot(figure: Figure, axes: Axes, x_label: str, y_label: str) -> str:
    """Format both axes as percentages, add labels and a legend, and return the SVG data URL."""
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside upper left", ncols=4, handlelength=1.5, columnspacing=1.2)
    return encode_fraction_chart(figure)
