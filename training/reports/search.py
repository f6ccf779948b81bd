"""The HTML report of a search: its history, parameter importances and Pareto front."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Final

from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from rangeline.shared.plots import (
    BLUE,
    ORANGE,
    SECONDARY_TEXT_COLOUR,
    TEXT_COLOUR,
    apply_chart_style,
)
from rangeline.training.reports.page import (
    create_figure,
    encode_figure,
    encode_fraction_chart,
    format_significant,
    load_template,
)
from rangeline.training.search.records import COST_UNITS, TrialRecord
from rangeline.training.search.result import SearchResult
from rangeline.training.search.space import CategoricalDimension, Dimension

_MAX_LISTED_TRIALS: Final = 20


def render_search_report(result: SearchResult) -> str:
    """Return the report of `result` as a self-contained HTML document."""
    trained_trials = [trial for trial in result.trials if trial.is_trained]
    with apply_chart_style():
        chart_urls = {
            "history": _render_history_chart(trained_trials),
            "front": _render_pareto_chart(result),
        }
        if result.importances:
            chart_urls["importance"] = _render_importance_chart(result.importances)
    ranked_trials = sorted(
        trained_trials, key=lambda trial: (trial.state != "complete", -(trial.accuracy or 0))
    )
    dimensions = result.config.space.dimensions
    return load_template("search.html").render(
        model=result.model,
        base=result.config.base,
        summary=result.summary,
        first_trial=trained_trials[0],
        trained_count=len(trained_trials),
        best_trials=ranked_trials[:_MAX_LISTED_TRIALS],
        space={name: _format_dimension(dimension) for name, dimension in dimensions.items()},
        chart_urls=chart_urls,
    )


def _render_history_chart(trials: Sequence[TrialRecord]) -> str:
    """Return the data URL of a plot of each trial's validation accuracy and the running best."""
    figure, axes = create_figure(9.6, 3.2)
    for state, marker, colour in (
        ("complete", "o", BLUE),
        ("pruned", ".", SECONDARY_TEXT_COLOUR),
        ("failed", "x", ORANGE),
    ):
        points = [
            (position, trial.accuracy or 0)
            for position, trial in enumerate(trials, 1)
            if trial.state == state
        ]
        if points:
            axes.plot(*zip(*points, strict=True), marker, color=colour, label=state, zorder=3)
    accuracies = [
        trial.accuracy or 0 if trial.state == "complete" else -math.inf for trial in trials
    ]
    running_best = list(accumulate(accuracies, max))
    axes.step(
        range(1, len(trials) + 1),
        running_best,
        where="post",
        color=TEXT_COLOUR,
        label="best so far",
    )
    axes.set(xlabel="trials trained", ylabel="validation accuracy")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside upper left", ncols=4)
    return encode_fraction_chart(figure)


def _render_importance_chart(importances: Mapping[str, float]) -> str:
    """Return the data URL of a bar chart of `importances`, which are keyed by parameter name."""
    figure, axes = create_figure(4.9, 3.6)
    bars = axes.barh(list(importances), list(importances.values()), 0.7, color=BLUE)
    axes.bar_label(bars, fmt="{:.0%}", padding=3, color=SECONDARY_TEXT_COLOUR)
    axes.invert_yaxis()
    axes.grid(visible=False)
    axes.set_xticks([])
    axes.margins(x=0.12)
    return encode_figure(figure)


def _render_pareto_chart(result: SearchResult) -> str:
    """Return the data URL of a plot of accuracy against cost, with the Pareto front and budget."""
    figure, axes = create_figure(4.9, 3.6)
    summary = result.summary
    metric, unit = summary.measure, COST_UNITS[summary.measure]

    def get_costs_and_accuracies(trials: Sequence[TrialRecord]) -> tuple[list[float], list[float]]:
        points = [
            (trial.price.get_value(metric), trial.accuracy or 0)
            for trial in trials
            if trial.state == "complete" and trial.price
        ]
        return [cost for cost, _ in points], [accuracy for _, accuracy in points]

    complete, front, stored = map(
        get_costs_and_accuracies, (result.trials, summary.front, [summary.stored])
    )
    axes.plot(*complete, "o", color=SECONDARY_TEXT_COLOUR, alpha=0.45, mew=0, label="complete")
    axes.step(*front, "o-", where="post", color=BLUE, label="Pareto front")
    axes.plot(*stored, "o", ms=12, mfc="none", mec=TEXT_COLOUR, label="stored")
    if limit := getattr(result.config.request.budget, f"{metric}_{unit.lower()}"):
        axes.axvline(limit, color=ORANGE, linestyle="--", label="budget")
    low, high = axes.dataLim.intervalx
    if high > 10 * low:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_minor_formatter(NullFormatter())
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel=f"{metric} ({unit})", ylabel="validation accuracy")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside upper left", ncols=4, handlelength=1.5, columnspacing=1.2)
    return encode_fraction_chart(figure)


def _format_dimension(dimension: Dimension) -> str:
    if isinstance(dimension, CategoricalDimension):
        return ", ".join(map(format_significant, dimension.values))
    return f"{format_significant(dimension.low)} to {format_significant(dimension.high)}"
