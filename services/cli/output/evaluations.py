"""The tables of an evaluation, whether local or queued."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Final

from rangeline.services.cli.output.console import get_console, print_table

if TYPE_CHECKING:
    from rangeline.training.evaluation.metrics import EvaluationMetrics

_CLASS_TRACK_LENGTHS: Final = (1, 16)


def print_evaluation_metrics(model_metrics: Sequence[EvaluationMetrics]) -> None:
    """Print the metrics of one model, or of several side by side."""
    first = model_metrics[0]
    refs = ", ".join(metrics.ref for metrics in model_metrics)
    kind = "synthetic chips" if first.synthetic else "chips"
    threshold = f", threshold {first.threshold:g}" if first.threshold else ""
    print(f"{refs} on {first.chips:,} {kind}, protocol `{first.protocol}`{threshold}")
    if len(model_metrics) > 1:
        _print_comparison(model_metrics)
    else:
        _print_known_metrics(first)
        _print_unknown_metrics(first)
    _print_class_outcomes(model_metrics)


def _print_known_metrics(metrics: EvaluationMetrics) -> None:
    track_counts = {
        length: metrics.tracks[length] - metrics.unknown_tracks.get(length, 0)
        for length in metrics.accuracy
    }
    columns = {
        "accuracy": metrics.accuracy,
        "rejected": metrics.rejected,
        "calibration error": metrics.calibration_error,
        "labelled\ncorrectly": metrics.labelled_correctly,
        "labelled\nwrongly": metrics.labelled_wrongly,
    }
    if track_counts:
        _print_length_table(track_counts, columns)


def _print_unknown_metrics(metrics: EvaluationMetrics) -> None:
    if metrics.unknown_classes:
        get_console().print(f"\nUnknown classes: {', '.join(metrics.unknown_classes)}")
        columns = {"labelled": metrics.unknown_labelled, "AUROC": metrics.auroc}
        _print_length_table(metrics.unknown_tracks, columns)


def _print_length_table(
    track_counts: Mapping[int, int], columns: Mapping[str, Mapping[int, float]]
) -> None:
    """Print a row for each length in `track_counts`, omitting the `columns` that are empty."""
    columns = {header: fractions for header, fractions in columns.items() if fractions}
    print_table(
        [">length", ">tracks", *(f">{header}" for header in columns)],
        (
            [length, f"{count:,}", *(f"{fractions[length]:.2%}" for fractions in columns.values())]
            for length, count in sorted(track_counts.items())
        ),
    )


def _print_comparison(model_metrics: Sequence[EvaluationMetrics]) -> None:
    """Print each metric with a row per model and a column per track length."""
    from rangeline.training.evaluation.metrics import group_by_metric

    lengths = sorted(model_metrics[0].tracks)
    rows: list[list[str | None]] = []
    for name, fractions_by_model in group_by_metric(model_metrics).items():
        rows.append([name, *[""] * len(lengths)])
        rows += (
            [f"  {ref}", *(f"{fractions[length]:.2%}" if fractions else None for length in lengths)]
            for ref, fractions in fractions_by_model.items()
        )
    print_table(["track length", *(f">{length}" for length in lengths)], rows)
    for metrics in model_metrics:
        if metrics.unknown_classes:
            get_console().print(f"Unknown to {metrics.ref}: {', '.join(metrics.unknown_classes)}")


def _print_class_outcomes(model_metrics: Sequence[EvaluationMetrics]) -> None:
    from rangeline.training.evaluation.metrics import group_by_class

    rows: list[list[str | None]] = []
    for label, outcomes_by_model in group_by_class(model_metrics).items():
        if len(model_metrics) > 1:
            rows.append([label, *[""] * 5])
        for ref, outcomes in outcomes_by_model.items():
            rows.append(
                [
                    f"  {ref}" if len(model_metrics) > 1 else label,
                    f"{outcomes.tracks:,}",
                    _format_percentages(outcomes.accuracy) if outcomes.known else "unknown",
                    _format_percentages(outcomes.labelled_correctly) if outcomes.known else None,
                    _format_percentages(outcomes.labelled_wrongly),
                    _format_percentages(outcomes.rejected),
                ]
            )
    if rows:
        print(f"\nBy class, in % at track lengths {' / '.join(map(str, _CLASS_TRACK_LENGTHS))}")
        labelled_headers = ">labelled\ncorrectly", ">labelled\nwrongly"
        print_table(["class", ">tracks", ">accuracy", *labelled_headers, ">rejected"], rows)


def _format_percentages(fractions: Mapping[int, float]) -> str:
    percentages = (f"{100 * fractions[length]:.1f}" for length in _CLASS_TRACK_LENGTHS)
    return " /".join(f"{percentage:>5}" for percentage in percentages)
