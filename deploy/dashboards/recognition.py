"""The recognition dashboard: signs of distribution shift in the models' predictions."""

from typing import Final

from grafana_foundation_sdk.builders.dashboard import Dashboard

from rangeline.deploy.dashboards.panels import (
    Panel,
    build_dashboard,
    build_stat_panel,
    build_time_series_panel,
    format_mean,
    format_quantile,
    format_rate,
)

_PREDICTIONS: Final = "rangeline_recognitions_total"
_CONFIDENCE: Final = "rangeline_confidence_ratio"


def build_recognition_dashboard() -> Dashboard:
    description = "Live targets have no true label, so this shows signs of drift, not accuracy."
    return build_dashboard(
        "recognition",
        description,
        [_build_summary_row(), _build_drift_row(), _build_prediction_row()],
    )


def _format_unlabelled_ratio(group_by: str = "") -> str:
    """Return PromQL for the unlabelled fraction. It is zero where that series is absent."""
    unlabelled, total = (
        format_rate(_PREDICTIONS + '{label=""}', group_by),
        format_rate(_PREDICTIONS, group_by),
    )
    return f"({unlabelled} or 0 * {total}) / {total}"


def _build_summary_row() -> list[Panel]:
    return [
        build_stat_panel(
            "Predictions", "Streamed and direct.", format_rate(_PREDICTIONS), "suffix: /s"
        ),
        build_stat_panel(
            "Unknown",
            "The fraction of predictions rejected as out-of-distribution.",
            _format_unlabelled_ratio(),
            "percentunit",
            red_threshold=0.3,
        ),
        build_stat_panel(
            "Confidence",
            "Mean probability of the most probable class.",
            format_mean(_CONFIDENCE),
            "percentunit",
        ),
        build_stat_panel(
            "Versions loaded",
            "By any replica of inference.",
            "count(max by (model, version) (rangeline_model_loaded))",
            "none",
        ),
    ]


def _build_drift_row() -> list[Panel]:
    return [
        build_time_series_panel(
            "Out-of-distribution rate",
            "Rises with new vehicles, clutter, or chips that are scaled or oriented differently.",
            {"{{model}}": _format_unlabelled_ratio("model")},
            "percentunit",
        ).max(1),
        build_time_series_panel(
            "Confidence",
            "Probability of the most probable class. It is lowest at the start of a track.",
            {
                "{{model}} mean": format_mean(_CONFIDENCE, "model"),
                "{{model}} p10": format_quantile(0.1, _CONFIDENCE, "model"),
            },
            "percentunit",
        ).max(1),
    ]


def _build_prediction_row() -> list[Panel]:
    by_label = format_rate(_PREDICTIONS, "model, label")
    return [
        build_time_series_panel(
            "Predictions per second, by class",
            "A sudden shift to one class usually indicates an input fault.",
            {"{{model}} {{label}}": f'label_replace({by_label}, "label", "unknown", "label", "")'},
            "short",
            stacked=True,
        ),
        build_time_series_panel(
            "Predictions per second, by path",
            "Streamed through ingest, or sent directly to inference.",
            {"{{model}} {{path}}": format_rate(_PREDICTIONS, "model, path")},
            "short",
            stacked=True,
        ),
        build_time_series_panel(
            "Replicas that have each version loaded",
            "Compare with the panels above to attribute a change to a new version.",
            {"{{model}}@{{version}}": "sum by (model, version) (rangeline_model_loaded)"},
            "none",
            stacked=True,
        ),
    ]
