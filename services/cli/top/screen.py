"""Rendering of an overview in 80 columns. User-supplied text is never interpreted as markup."""

from collections.abc import Sequence
from typing import Final

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from rangeline.services.cli.output.flag_names import translate_parameter_names
from rangeline.services.cli.output.predictions import format_score
from rangeline.services.cli.top.diagnosis import HIGH_LATENCY_S, SATURATED_CPU_CORES, list_warnings
from rangeline.services.cli.top.overview import STAGE_LABELS, LatencyStats, Overview, ServiceStats
from rangeline.shared.results import Result

_WARNING_STYLE: Final = "bold red"
_CLASS_COLOURS: Final = ("cyan", "magenta", "yellow", "blue", "green", "bright_red")
_OUTCOME_LABELS: Final = {"refused": "rejected", "answered": "completed", "dead": "failed"}
_HIGH_MEMORY_FRACTION: Final = 0.7
_HIGH_UNKNOWN_FRACTION: Final = 0.3
_BAR_WIDTH: Final = 12
_FIXED_LINE_COUNT: Final = 14


def render_screen(
    overview: Overview, height: int, watch_error: str | None = None
) -> RenderableType:
    """Lay out `overview` in `height` lines, giving the remaining lines to the track table.

    `watch_error`, the reason why results cannot be watched, replaces that table.
    """
    header = Table.grid(padding=(0, 4))
    header.add_row(
        _render_services(overview), _render_frame_rates(overview), _render_latencies(overview)
    )
    warnings = [Text(line, _WARNING_STYLE) for line in list_warnings(overview)]
    used_line_count = _FIXED_LINE_COUNT + max(len(overview.models), 1) + len(warnings)
    if not overview.services["inference"].ready:
        watch_error = "the inference service is not ready."
    tracks = (
        Text(f"No tracks: {watch_error}", _WARNING_STYLE)
        if watch_error
        else _render_tracks(overview.tracks, max(height - used_line_count, 1))
    )
    return Group(
        header, "", _render_models(overview), "", _render_jobs(overview), *warnings, "", tracks
    )


def _create_table(*headers: str) -> Table:
    """Return an empty table. A header that starts with `>` right-aligns its column."""
    table = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        table.add_column(
            header.removeprefix(">"),
            justify="right" if header.startswith(">") else "left",
            no_wrap=True,
            max_width=24,
        )
    return table


def _render_cell(text: str, is_warning: bool) -> Text:
    return Text(text, _WARNING_STYLE if is_warning else "")


def _format_duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:,.1f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e3:.2f} ms"


def _format_rate(rate: float) -> str:
    return f"{rate:.1f}" if 0 < rate < 10 else f"{rate:,.0f}"


def _format_percentage(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.0%}"


def _render_percentage(fraction: float | None, warning_threshold: float) -> Text:
    return _render_cell(_format_percentage(fraction), (fraction or 0) > warning_threshold)


def _render_services(overview: Overview) -> Table:
    table = _create_table("service", "", ">CPU")
    for name, service in overview.services.items():
        cpu = _render_percentage(
            service.cpu_cores if service.replicas else None, SATURATED_CPU_CORES
        )
        table.add_row(name, _render_service_state(service), cpu)
    memory = overview.redis_memory_share if overview.services["inference"].ready else None
    table.add_row("Redis", "memory", _render_percentage(memory, _HIGH_MEMORY_FRACTION))
    table.add_row("host", "load", _render_percentage(overview.load, 1))
    return table


def _render_service_state(service: ServiceStats) -> Text:
    if not service.ready:
        return Text("UNREADY" if service.replicas else "DOWN", _WARNING_STYLE)
    return Text("up" if service.replicas == 1 else f"{service.replicas} up", "green")


def _render_frame_rates(overview: Overview) -> Table:
    table = _create_table("frames", ">/s")
    table.columns[1].min_width = 5
    for outcome, rate in overview.frames_per_s.items():
        is_warning = rate > 0 and outcome in ("invalid", "refused", "dead")
        label = _OUTCOME_LABELS.get(outcome, outcome)
        table.add_row(label, _render_cell(_format_rate(rate), is_warning))
    table.add_row("batch size", f"{overview.batch_size:.1f}" if overview.batch_size else "-")
    return table


def _render_latencies(overview: Overview) -> Table:
    table = _create_table("latency", ">mean", ">p99")
    table.columns[1].min_width = table.columns[2].min_width = 7
    for stage, latency in overview.latency.items():
        cells = _render_latency_cells(latency) if latency else [Text("-")] * 2
        style = "bold" if stage == "whole_way" else ""
        table.add_row(STAGE_LABELS.get(stage, stage), *cells, style=style)
    return table


def _render_latency_cells(latency: LatencyStats) -> list[Text]:
    p99 = ">" * latency.p99_is_floor + _format_duration(latency.p99_s)
    return [
        _render_cell(_format_duration(latency.mean_s), latency.mean_s > HIGH_LATENCY_S),
        _render_cell(p99, latency.p99_s > HIGH_LATENCY_S),
    ]


def _render_models(overview: Overview) -> Table:
    table = _create_table("model", ">results/s", ">unknown", ">confidence", ">backlog", ">oldest")
    for name, model in overview.models.items():
        is_delayed = model.oldest_s > HIGH_LATENCY_S
        table.add_row(
            Text(name),
            _format_rate(model.answers_per_s),
            _render_percentage(model.unknown_share, _HIGH_UNKNOWN_FRACTION),
            _format_percentage(model.confidence),
            _render_cell(f"{model.backlog:,}", is_delayed),
            _render_cell(_format_duration(model.oldest_s) if model.backlog else "-", is_delayed),
        )
    if not overview.models:
        table.add_row(Text("none in use", "dim"))
    return table


def _render_jobs(overview: Overview) -> Text:
    counts = ", ".join(f"{count:,} {state}" for state, count in overview.jobs.items() if count)
    progress = ", ".join(map(_format_percentage, overview.training_progress))
    counts = counts or ("none" if overview.services["jobs"].ready else "unknown")
    line = Text.assemble(("jobs  ", "bold"), counts, no_wrap=True, overflow="ellipsis")
    return line.append(f"; training at {progress}" if progress else "")


def _render_tracks(results: Sequence[Result], max_row_count: int) -> RenderableType:
    """Tabulate the first `max_row_count` of `results` (newest first), sorted by track."""
    if not results:
        return Text("No tracks. Try: rangeline send DIRECTORY --model NAME --rate 50 --loop", "dim")
    visible = sorted(results[:max_row_count], key=lambda result: result.track)
    count = f" ({len(visible)} of {len(results):,})" if len(results) > max_row_count else ""
    table = _create_table(
        f"track{count}", ">chips", "label", ">score", "probability", "", "runner-up"
    )
    for column, width in zip(table.columns, (19, 5, 9, 6, _BAR_WIDTH, 4, 13), strict=True):
        column.max_width = width
    for result in visible:
        table.add_row(Text(result.track), *_render_prediction_cells(result))
    return table


def _render_prediction_cells(result: Result) -> list[RenderableType]:
    """Return the chip count, label, score and the two highest probabilities, or else the error."""
    if result.error is not None:
        error = translate_parameter_names(result.error)
        return ["", Text("error", _WARNING_STYLE), "", Text(error)]
    probabilities = result.probabilities
    top_class, *other_classes = sorted(probabilities, key=lambda name: -probabilities[name])
    class_colour = _CLASS_COLOURS[list(probabilities).index(top_class) % len(_CLASS_COLOURS)]
    colour = class_colour if result.label else "bright_black"
    return [
        f"{result.chips:,}",
        Text(result.label, colour) if result.label else Text("unknown", "dim"),
        format_score(result.in_distribution_score),
        ProgressBar(
            1, probabilities[top_class], _BAR_WIDTH, complete_style=colour, finished_style=colour
        ),
        _format_percentage(probabilities[top_class]).rjust(4),
        *(Text(f"{probabilities[name]:3.0%} {name}", "dim") for name in other_classes[:1]),
    ]
