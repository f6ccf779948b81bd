"""The metrics of an evaluation, as serializable records. Imports no torch."""

from collections.abc import Mapping, Sequence
from typing import Any, Final

import msgspec
from msgspec import field

from rangeline.shared.models import DEFAULT_THRESHOLD
from rangeline.shared.schema import Record
from rangeline.training.data import normalize_class_name
from rangeline.training.evaluation.results import Evaluation, compute_auroc, compute_fractions
from rangeline.training.selection import SELECT_ALL, Selection

_OTHER_MODELS_KEY: Final = "other_models"
_COMPARED_FIELDS: Final = {
    "accuracy": "accuracy",
    "labelled correctly": "labelled_correctly",
    "labelled wrongly": "labelled_wrongly",
    "rejected": "rejected",
    "calibration error": "calibration_error",
    "unknown labelled": "unknown_labelled",
    "AUROC": "auroc",
}
"""Fields of `EvaluationMetrics`, by display name."""


class ClassOutcomes(Record, frozen=True, kw_only=True):
    """The metrics of one class's tracks. The `dict[int, ...]` fields are keyed by track length."""

    known: bool
    tracks: int
    """The number of tracks of each length."""
    accuracy: dict[int, float]
    """Empty for an unknown class."""
    labelled_correctly: dict[int, float]
    labelled_wrongly: dict[int, float]
    """For an unknown class, every label is wrong."""
    rejected: dict[int, float]
    auroc: dict[int, float]
    """A known class against all unknown tracks, or all known tracks against an unknown class."""


class EvaluationMetrics(Record, frozen=True, kw_only=True):
    """One model's metrics, as `Evaluation` defines them.

    The `dict[int, ...]` fields are keyed by track length. Jobs of 0.3.0 stored only the fields
    that have no default.
    """

    model: str
    version: int
    protocol: str
    chips: int
    skipped: dict[str, int]
    """The number of skipped files, by reason."""
    synthetic: bool
    seen_in_training: int
    """The number of test chips that are also in the training set."""
    tracks: dict[int, int]
    """Includes `unknown_tracks`."""
    accuracy: dict[int, float]
    rejected: dict[int, float]
    calibration_error: dict[int, float]
    labelled_correctly: dict[int, float] = field(default_factory=dict)
    labelled_wrongly: dict[int, float] = field(default_factory=dict)
    unknown_classes: tuple[str, ...] = ()
    unknown_tracks: dict[int, int] = field(default_factory=dict)
    unknown_labelled: dict[int, float] = field(default_factory=dict)
    auroc: dict[int, float] = field(default_factory=dict)
    by_class: dict[str, ClassOutcomes] = field(default_factory=dict)
    threshold: float = DEFAULT_THRESHOLD
    selection: Selection = SELECT_ALL

    @property
    def ref(self) -> str:
        return f"{self.model}@{self.version}"


def compute_metrics(evaluation: Evaluation) -> EvaluationMetrics:
    return EvaluationMetrics(
        model=evaluation.model.name,
        version=evaluation.model.version,
        protocol=evaluation.protocol,
        chips=len(evaluation.data.examples),
        skipped=dict(evaluation.data.skipped),
        synthetic=evaluation.data.synthetic,
        seen_in_training=evaluation.training_overlap_count,
        tracks={length: len(results) for length, results in evaluation.results.items()},
        accuracy=evaluation.accuracy,
        rejected=evaluation.rejected,
        calibration_error=evaluation.calibration_error,
        labelled_correctly=evaluation.labelled_correctly,
        labelled_wrongly=evaluation.labelled_wrongly,
        unknown_classes=tuple(evaluation.unknown_classes),
        unknown_tracks={
            length: len(results) for length, results in evaluation.unknown_results.items()
        },
        unknown_labelled=evaluation.unknown_labelled,
        auroc=evaluation.auroc,
        by_class=_compute_class_outcomes(evaluation),
        threshold=DEFAULT_THRESHOLD if evaluation.threshold is None else evaluation.threshold,
        selection=evaluation.data.selection,
    )


def _compute_class_outcomes(evaluation: Evaluation) -> dict[str, ClassOutcomes]:
    known, unknown = evaluation.known_results, evaluation.unknown_results
    outcomes = {}
    for label in evaluation.classes:
        class_evaluation = evaluation.select_classes(label)
        results, is_known = class_evaluation.results, label in evaluation.model.manifest.classes
        outcomes[label] = ClassOutcomes(
            known=is_known,
            tracks=len(results[min(results)]),
            accuracy=class_evaluation.accuracy,
            labelled_correctly=compute_fractions(
                results, lambda result: result.is_labelled_correctly
            ),
            labelled_wrongly=compute_fractions(results, lambda result: result.is_labelled_wrongly),
            rejected=compute_fractions(results, lambda result: result.is_rejected),
            auroc=compute_auroc(results, unknown) if is_known else compute_auroc(known, results),
        )
    return outcomes


def group_by_metric(
    model_metrics: Sequence[EvaluationMetrics],
) -> dict[str, dict[str, dict[int, float]]]:
    """Return values by metric name, model ref and length, for the metrics that any model has."""
    groups = {
        name: {metrics.ref: getattr(metrics, field_name) for metrics in model_metrics}
        for name, field_name in _COMPARED_FIELDS.items()
    }
    return {name: values for name, values in groups.items() if any(values.values())}


def group_by_class(
    model_metrics: Sequence[EvaluationMetrics],
) -> dict[str, dict[str, ClassOutcomes]]:
    """Return outcomes by class and model ref, with the classes that any model has first."""
    spellings: dict[str, str] = {}
    groups: dict[str, dict[str, ClassOutcomes]] = {}
    for metrics in model_metrics:
        for label, outcomes in metrics.by_class.items():
            spelling = spellings.setdefault(normalize_class_name(label), label)
            groups.setdefault(spelling, {})[metrics.ref] = outcomes

    def get_sort_key(label: str) -> tuple[bool, str]:
        return not any(outcomes.known for outcomes in groups[label].values()), label

    return {label: groups[label] for label in sorted(groups, key=get_sort_key)}


def build_job_result(model_metrics: Sequence[EvaluationMetrics]) -> dict[str, Any]:
    """Return the first model's fields, with the metrics of any others under `other_models`."""
    first, *others = msgspec.to_builtins(list(model_metrics), str_keys=True)
    return {**first, _OTHER_MODELS_KEY: others} if others else dict(first)


def parse_job_result(result: Mapping[str, Any]) -> list[EvaluationMetrics]:
    """Return each model's metrics from a `result` of `build_job_result`."""
    first = dict(result)
    others = first.pop(_OTHER_MODELS_KEY, ())
    return msgspec.convert([first, *others], list[EvaluationMetrics], str_keys=True)
