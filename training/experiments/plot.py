"""Plots a reproduction: a dot plot that compares networks, or curves over a variable."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Final

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rangeline.shared.files import replace_atomically
from rangeline.shared.plots import BLUE, GREEN, ORANGE, SECONDARY_TEXT_COLOUR, apply_chart_style
from rangeline.training.experiments.experiment import Experiment
from rangeline.training.experiments.results import RunResult
from rangeline.training.experiments.specs import RunSpec, TestSetName

type _FinishedRun = tuple[RunSpec, RunResult]

_WIDTH_IN: Final = 10
_PANELS_PER_ROW: Final = 4
_PANEL_TITLES: Final = {"standard": "standard vehicles", "variants": "with variants"}
_X_LABELS: Final = {"length": "sequence length (profiles)", "percent": "training sequences (%)"}
_ACCURACY_LABEL: Final = "accuracy (%)"


def plot_experiment(experiment: Experiment, results: Sequence[RunResult], path: Path) -> None:
    """Plot `results`, those of the first runs of `experiment`, against the paper's, into `path`."""
    spec = experiment.spec
    finished_runs = list(zip(spec.runs, results, strict=False))
    plot_runs = _plot_curves if spec.runs[0].variables else _plot_dots
    with apply_chart_style():
        figure = plot_runs(finished_runs, list(experiment.test_sets))
        figure.suptitle(f"{spec.title} ({spec.source})", x=0.01, ha="left", fontsize=13)
        handles_by_label: dict[str, Artist] = {}
        for axes in figure.axes:
            handles, labels = axes.get_legend_handles_labels()
            handles_by_label |= dict(zip(labels, handles, strict=True))
        figure.legend(handles_by_label.values(), handles_by_label, loc="outside right center")
        if caveats := experiment.list_caveats():
            warning = textwrap.fill(" ".join(["Not comparable with the paper:", *caveats]), 140)
            figure.supxlabel(warning, x=0.01, ha="left", color=ORANGE, fontsize=9)
        with replace_atomically(path) as temporary_path:
            figure.savefig(temporary_path)


def _plot_dots(runs: Sequence[_FinishedRun], test_set_names: Sequence[TestSetName]) -> Figure:
    """Return a dot plot of accuracy, with one row per run and one panel per test set."""
    figure = Figure((_WIDTH_IN, 2 + 0.27 * len(runs)))
    panels = figure.subplots(1, len(test_set_names), sharex=True, sharey=True, squeeze=False)[0]
    for axes, name in zip(panels, test_set_names, strict=True):
        for row, (run, result) in enumerate(runs):
            if accuracy := result.accuracy.get(name):
                interval = [100 * accuracy.low, 100 * accuracy.high]
                axes.plot(interval, [row, row], color=BLUE, alpha=0.3, lw=4, label="95% interval")
                axes.plot(100 * accuracy.value, row, "o", color=BLUE, label="Rangeline")
            if paper_percent := run.paper_accuracy.get(name):
                axes.plot(paper_percent, row, "D", color=ORANGE, mfc="none", label="paper")
            if searched_percent := run.paper_searched_accuracy:
                axes.plot(
                    searched_percent, row, "x", color=SECONDARY_TEXT_COLOUR, label="paper, searched"
                )
        title = _PANEL_TITLES[name] if len(test_set_names) > 1 else ""
        axes.set(xlabel=_ACCURACY_LABEL, title=title)
    panels[0].set_yticks(range(len(runs)), [run.name for run, _ in runs])
    panels[0].set_ylim(len(runs) - 0.4, -0.6)
    return figure


def _plot_curves(runs: Sequence[_FinishedRun], test_set_names: Sequence[TestSetName]) -> Figure:
    """Return a figure of accuracy against a variable, with one panel per series and variable."""
    runs_by_panel = defaultdict(list)
    for run, result in runs:
        for variable in run.variables:
            runs_by_panel[run.series, variable].append((run, result))
    row_count = math.ceil(len(runs_by_panel) / _PANELS_PER_ROW)
    column_count = min(len(runs_by_panel), _PANELS_PER_ROW)
    figure = Figure((_WIDTH_IN, 1.2 + 2.4 * row_count))
    for index, ((series, variable), panel_runs) in enumerate(runs_by_panel.items()):
        first_axes = figure.axes[0] if index else None
        axes = figure.add_subplot(row_count, column_count, index + 1, sharey=first_axes)
        values = sorted({run.variables[variable] for run, _ in panel_runs})
        positions = [values.index(run.variables[variable]) for run, _ in panel_runs]
        for name, colour in zip(test_set_names, (BLUE, GREEN), strict=False):
            estimates = [result.accuracy.get(name) for _, result in panel_runs]
            measured = [100 * estimate.value if estimate else None for estimate in estimates]
            published = [run.paper_accuracy.get(name) for run, _ in panel_runs]
            _draw_maxima(axes, positions, measured, "o-", colour, f"Rangeline, {name}")
            _draw_maxima(axes, positions, published, "x--", colour, f"paper, {name}")
        axes.set_xticks(range(len(values)), map(str, values))
        is_grid = len(panel_runs[0][0].variables) > 1
        x_label = f"{variable} (best over other variables)" if is_grid else _X_LABELS[variable]
        y_label = "" if index % column_count else _ACCURACY_LABEL
        axes.set(title=series, xlabel=x_label, ylabel=y_label)
    return figure


def _draw_maxima(
    axes: Axes,
    positions: Iterable[int],
    values: Iterable[float | None],
    style: str,
    colour: str,
    label: str,
) -> None:
    """Draw a line through the maximum of `values` at each distinct x position, ignoring None."""
    points = zip(positions, values, strict=True)
    maxima = dict(sorted((position, value) for position, value in points if value is not None))
    axes.plot(list(maxima), list(maxima.values()), style, color=colour, ms=5, lw=1.3, label=label)
