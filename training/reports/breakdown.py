"""Results for one track length, grouped by class, vehicle and azimuth sector."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Final

from rangeline.training.evaluation.confidence_intervals import (
    ProportionEstimate,
    estimate_accuracy,
    get_vehicle_key,
)
from rangeline.training.evaluation.results import Evaluation, TrackResult

SECTOR_DEG: Final = 30


@dataclass(frozen=True, kw_only=True, slots=True)
class ClassRow:
    label: str
    accuracy: ProportionEstimate | None
    """None for a class that the model lacks."""
    prediction_counts: list[int]
    """The confusion matrix row: tracks by most probable class, in the manifest's class order."""
    rejected_count: int


@dataclass(frozen=True, kw_only=True, slots=True)
class VehicleRow:
    label: str
    serial: str
    accuracy: ProportionEstimate
    sector_accuracies: list[float | None]
    """Accuracy by the azimuth sector of a track's first chip; None where no track starts."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Breakdown:
    length: int
    accuracy: ProportionEstimate | None
    """Over the known classes; None if there are none."""
    classes: list[ClassRow]
    vehicles: list[VehicleRow]
    """The vehicles of the known classes."""


def compute_breakdown(evaluation: Evaluation, length: int) -> Breakdown:
    """Return the overall, per-class and per-vehicle accuracy of the tracks of `length` frames."""
    results_by_class = _group_results(evaluation.results[length], lambda result: result.true_label)
    known_results = [result for result in evaluation.results[length] if result.is_known]
    classes = []
    for label in evaluation.classes:
        class_results = results_by_class[label]
        is_known = class_results[0].is_known
        counts = Counter(result.predicted_label for result in class_results)
        classes.append(
            ClassRow(
                label=label,
                accuracy=estimate_accuracy(class_results, length) if is_known else None,
                prediction_counts=[counts[name] for name in evaluation.model.manifest.classes],
                rejected_count=sum(result.is_rejected for result in class_results),
            )
        )
    vehicle_groups = _group_results(known_results, get_vehicle_key)
    vehicles = [
        VehicleRow(
            label=label,
            serial=serial,
            accuracy=estimate_accuracy(vehicle_results, length),
            sector_accuracies=_compute_sector_accuracies(vehicle_results),
        )
        for (label, serial), vehicle_results in vehicle_groups.items()
    ]
    return Breakdown(
        length=length,
        accuracy=estimate_accuracy(known_results, length) if known_results else None,
        classes=classes,
        vehicles=vehicles,
    )


def select_worst_tracks(results: Sequence[TrackResult], count: int) -> list[TrackResult]:
    """Return `count` tracks: the most confident errors, then the least confident correct ones.

    Unknown vehicles rank by their in-distribution score, if there is one. At most one track is
    returned for each first chip.
    """
    ranked = sorted(results, key=_get_rank_key)
    results_by_first_chip = _group_results(ranked, lambda result: result.first_example)
    return [group[0] for group in results_by_first_chip.values()][:count]


def _get_rank_key(result: TrackResult) -> float:
    score = result.recognition.in_distribution_score
    if not result.is_known and score is not None:
        return -score
    return result.confidence if result.is_correct else -result.confidence


def _compute_sector_accuracies(results: Sequence[TrackResult]) -> list[float | None]:
    """Return the accuracy in each azimuth sector of `SECTOR_DEG`; None where no track starts."""

    def get_sector_index(result: TrackResult) -> int | None:
        azimuth_deg = result.first_example.truth.azimuth_deg
        return None if azimuth_deg is None else int(azimuth_deg % 360 // SECTOR_DEG)

    accuracies = {
        index: sum(result.is_correct for result in group) / len(group)
        for index, group in _group_results(results, get_sector_index).items()
    }
    return [accuracies.get(index) for index in range(360 // SECTOR_DEG)]


def _group_results[K](
    results: Sequence[TrackResult], key: Callable[[TrackResult], K]
) -> dict[K, list[TrackResult]]:
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return groups
