"""The HTML report of an evaluation."""

from collections.abc import Sequence
from typing import Any, Final

from rangeline.costmodel import model_layers
from rangeline.shared.errors import InvalidInputError
from rangeline.shared.models import StoredModel
from rangeline.shared.plots import apply_chart_style
from rangeline.training.evaluation.metrics import (
    EvaluationMetrics,
    compute_metrics,
    group_by_class,
    group_by_metric,
)
from rangeline.training.evaluation.results import Evaluation, TrackResult, list_scores
from rangeline.training.reports import charts
from rangeline.training.reports.breakdown import SECTOR_DEG, compute_breakdown, select_worst_tracks
from rangeline.training.reports.page import load_template
from rangeline.training.reports.projection import compute_projection
from rangeline.training.selection import Selection

_GALLERY_SIZE: Final = 12
_UNKNOWN_GALLERY_SIZE: Final = 6


def render_evaluation_report(*evaluations: Evaluation) -> str:
    """Return a self-contained HTML document of `evaluations`, which cover the same chips."""
    first, model_metrics = evaluations[0], list(map(compute_metrics, evaluations))
    with apply_chart_style():
        sections = [
            _render_model_section(evaluation, model_metrics[index], index)
            for index, evaluation in enumerate(evaluations)
        ]
    return load_template("evaluation.html").render(
        models=[evaluation.model for evaluation in evaluations],
        data=first.data,
        selection=_describe_selection(first.data.selection),
        threshold=first.threshold,
        lengths=list(first.results),
        metric_groups=group_by_metric(model_metrics),
        class_groups=group_by_class(model_metrics),
        sections=sections,
    )


def _render_model_section(
    evaluation: Evaluation, metrics: EvaluationMetrics, model_index: int
) -> str:
    """Return one model's escaped HTML. `model_index` makes its element ids unique."""
    manifest, results = evaluation.model.manifest, evaluation.results
    has_profiles = any(member.preprocessor.input_kind == "sequence" for member in manifest.members)
    unit = "profile" if evaluation.protocol == "blocks" and has_profiles else "chip"
    breakdowns = [compute_breakdown(evaluation, length) for length in results]
    shortest, longest = min(results), max(results)
    labels = [*manifest.classes, *metrics.unknown_classes]
    colours = dict(zip(labels, charts.get_class_colours(len(labels)), strict=True))

    accuracy = {row.length: row.accuracy for row in breakdowns if row.accuracy}
    chart_urls = {"accuracy": charts.render_length_chart(evaluation, accuracy, unit)}
    if accuracy:
        chart_urls |= {
            "calibration": charts.render_reliability_diagram(evaluation.calibration_bins, unit),
            "rejection": charts.render_rejection_chart(results[shortest], evaluation.threshold),
        }
    projection = compute_projection(evaluation)
    point_colours = [colours[label] for label in projection.labels]
    is_known = [label in manifest.classes for label in projection.labels]
    for name, points in ("inputs", projection.inputs), ("features", projection.features):
        if points is not None:
            chart_urls[name] = charts.render_projection_chart(points, point_colours, is_known)
    has_score = bool(list_scores(results[shortest]))

    return load_template("evaluation_model.html").render(
        model=evaluation.model,
        model_index=model_index,
        data=evaluation.data,
        protocol=evaluation.protocol,
        metrics=metrics,
        metric_groups=group_by_metric([metrics]),
        unit=unit,
        breakdowns=breakdowns,
        sector_deg=SECTOR_DEG,
        colours=colours,
        chart_urls=chart_urls,
        has_score=has_score,
        score_chart_urls={
            length: charts.render_score_histogram(evaluation, length)
            for length in (shortest, longest)
            if has_score
        },
        projected_chip_count=len(projection.labels),
        gallery=_build_gallery(evaluation.known_results.get(shortest, ()), _GALLERY_SIZE),
        unknown_gallery=_build_gallery(
            evaluation.unknown_results.get(shortest, ()), _UNKNOWN_GALLERY_SIZE
        ),
        parameter_count=sum(member.n_parameters for member in manifest.members),
        macs=_count_macs(evaluation.model),
    )


def _describe_selection(selection: Selection) -> str:
    """Return a phrase such as `class T72; depression 15°, 17°`."""
    criteria = {
        "class": selection.classes,
        "depression": [f"{angle_deg}°" for angle_deg in selection.depressions_deg],
        "serial": selection.serials,
        "origin": [selection.origin] if selection.origin else [],
    }
    phrases = (f"{name} {', '.join(values)}" for name, values in criteria.items() if values)
    return "; ".join(phrases) or "all chips"


def _build_gallery(results: Sequence[TrackResult], size: int) -> list[dict[str, Any]]:
    """Return the `size` worst of `results`, each with a thumbnail of its first chip."""
    return [
        {"result": result, "thumbnail_url": charts.render_chip_thumbnail(result.first_example.chip)}
        for result in select_worst_tracks(results, size)
    ]


def _count_macs(model: StoredModel) -> int | None:
    """Return the MACs of one inference, or None if the cost model cannot analyse the graph."""
    try:
        return model_layers(model).macs
    except InvalidInputError:  # An imported graph may contain an unsupported operator.
        return None
