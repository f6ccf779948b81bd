"""Draws Melzer et al.'s Figures 4 and 5 for networks on one accelerator. Requires Matplotlib."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter

from rangeline.costmodel.comparison import ComparisonRow
from rangeline.shared.errors import InvalidInputError
from rangeline.shared.files import replace_atomically
from rangeline.shared.plots import BLUE, GREEN, ORANGE, TEXT_COLOUR, apply_chart_style


class _Point(NamedTuple):
    latency_ms: float
    accuracy: float
    row: ComparisonRow


@apply_chart_style()
def draw_relative_costs(rows: Sequence[ComparisonRow], path: Path) -> None:
    """Save a bar chart of the relative energy and latency of `rows` to `path` (Figure 4).

    A second panel shows the fraction of energy spent on activation functions.
    """
    figure = Figure(figsize=(9, 1.5 + 0.19 * len(rows)))
    cost_axes, activation_axes = figure.subplots(1, 2, sharey=True, width_ratios=(3, 1))
    positions = np.arange(len(rows))
    energies, latencies = [r.relative_energy for r in rows], [r.relative_latency for r in rows]
    cost_axes.barh(positions - 0.2, energies, 0.4, color=BLUE, label="energy")
    cost_axes.barh(positions + 0.2, latencies, 0.4, color=ORANGE, label="latency")
    cost_axes.set_yticks(positions, [_truncate_name(row.network) for row in rows])
    cost_axes.set(xscale="log", ylim=(len(rows) - 0.4, -0.6), xlabel="Relative to the largest")
    _format_log_axis(cost_axes, (1,))
    activations = [row.activation_energy_mj / (row.energy_mj or 1) for row in rows]
    activation_axes.barh(positions, activations, 0.6, color=GREEN)
    activation_axes.set(xlabel="Activation energy fraction")
    activation_axes.locator_params(axis="x", nbins=2)
    activation_axes.xaxis.set_major_formatter(lambda fraction, _: f"{100 * fraction:g}%")
    for axes in (cost_axes, activation_axes):
        axes.grid(False, axis="y")
    cost_axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2)
    figure.suptitle(f"Energy and latency on {_format_configuration(rows[0])}")
    _save_figure(figure, path)


@apply_chart_style()
def draw_tradespace(rows: Sequence[ComparisonRow], path: Path) -> None:
    """Save a scatter plot of accuracy against latency to `path`, with its Pareto front (Figure 5).

    Marker area grows with energy. `rows` without an accuracy are omitted; the others must have the
    same `accuracy_source`.
    """
    points = [_Point(row.latency_ms, row.accuracy, row) for row in rows if row.accuracy is not None]
    points.sort(key=lambda point: -point.row.energy_mj)  # so that no marker hides a smaller one
    front = sorted((point for point in points if point.row.pareto), key=lambda point: point[:2])
    families = dict.fromkeys(row.family for row in rows if row.accuracy is not None)
    palette = matplotlib.colormaps["tab20"]
    colours = {name: palette((2 * n + n // 10) % 20) for n, name in enumerate(families)}
    max_energy_mj = points[0].row.energy_mj or 1
    steps = [p.latency_ms for p in front], np.maximum.accumulate([p.accuracy for p in front])
    source, *other_sources = dict.fromkeys(point.row.accuracy_source for point in points)
    if other_sources:
        raise InvalidInputError(
            f"rows must have one accuracy_source, but has {source!r} and {other_sources[0]!r}."
        )

    figure = Figure(figsize=(10, 8.5))
    overview_axes, detail_axes = figure.subplots(2, 1)
    for axes in (overview_axes, detail_axes):
        axes.scatter(
            [point.latency_ms for point in points],
            [point.accuracy for point in points],
            s=[30 + 900 * point.row.energy_mj / max_energy_mj for point in points],
            c=[colours[point.row.family] for point in points],
            edgecolors=[TEXT_COLOUR if point.row.pareto else "white" for point in points],
            alpha=0.85,
        )
        (line,) = axes.step(*steps, "--", color=TEXT_COLOUR, where="post", lw=0.8)
        axes.set(xlabel="Latency (ms)", ylabel=f"Accuracy ({source})")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    overview_axes.set(
        xscale="log", title=f"A marker's area grows with energy, up to {max_energy_mj:.3g} mJ"
    )
    overview_axes.margins(y=0.08)
    _format_log_axis(overview_axes, (1, 2, 5))
    _draw_front_detail(detail_axes, front)
    legend_markers = [
        Line2D([], [], ls="", marker="o", color=colour) for colour in colours.values()
    ]
    labels = [*map(_truncate_name, families), "Pareto front"]
    figure.legend([*legend_markers, line], labels, loc="outside right center")
    figure.suptitle(f"Accuracy, latency and energy on {_format_configuration(rows[0])}")
    _save_figure(figure, path)


def _save_figure(figure: Figure, path: Path) -> None:
    with replace_atomically(path) as temporary_path:
        figure.savefig(temporary_path)


def _draw_front_detail(axes: Axes, front: Sequence[_Point]) -> None:
    """Zoom `axes` to `front`, which is sorted by latency, and label its points.

    The labels form a column on the left, because the markers often overlap.
    """
    by_accuracy = sorted(front, key=lambda point: point.accuracy)
    fastest_ms, slowest_ms = front[0].latency_ms, front[-1].latency_ms
    lowest, highest = by_accuracy[0].accuracy, by_accuracy[-1].accuracy
    width, height = max(slowest_ms - fastest_ms, fastest_ms / 10), max(highest - lowest, 0.01)
    axes.set(
        title="The Pareto front, enlarged",
        xlim=(fastest_ms - 0.5 * width, slowest_ms + 0.15 * width),
        ylim=(lowest - 0.15 * height, highest + 0.15 * height),
    )
    axes.set_xticks([tick for tick in axes.get_xticks()[1:-1] if tick >= 0])
    for index, point in enumerate(by_accuracy):
        axes.annotate(
            _truncate_name(point.row.network),
            point[:2],
            xytext=(0.22, (index + 0.5) / len(front)),
            textcoords="axes fraction",
            ha="right",
            va="center",
            arrowprops={"arrowstyle": "-", "color": "0.7", "relpos": (1, 0.5), "shrinkB": 4},
        )


def _format_log_axis(axes: Axes, ticks: Sequence[int]) -> None:
    """Label the logarithmic x axis with decimal numbers at the multiples `ticks` of each decade."""
    axes.xaxis.set_major_locator(LogLocator(subs=ticks))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())


def _format_configuration(row: ComparisonRow) -> str:
    return f"{_truncate_name(row.accelerator)}, {row.dataflow} dataflow"


def _truncate_name(name: str) -> str:
    return name if len(name) <= 32 else f"…{name[-31:]}"
