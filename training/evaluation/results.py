"""The results of a model's tracks, and the metrics that derive from them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rangeline.shared.models import Recognition, StoredModel
from rangeline.training.data import Dataset, Example
from rangeline.training.evaluation.reliability import CalibrationBins, compute_calibration_bins
from rangeline.training.requests import TrackProtocol


@dataclass(frozen=True, kw_only=True, slots=True)
class TrackResult:
    first_example: Example
    """The track's first chip."""
    true_label: str
    """The true class, spelled as in the model's manifest if the model has it."""
    recognition: Recognition

    @property
    def is_known(self) -> bool:
        """Whether the model has the true class."""
        return self.true_label in self.recognition.probabilities

    @property
    def predicted_label(self) -> str:
        """The class with the highest probability, even if the track was rejected."""
        return self.recognition.most_probable_class

    @property
    def confidence(self) -> float:
        """The highest class probability."""
        return max(self.recognition.probabilities.values())

    @property
    def is_correct(self) -> bool:
        """Whether the most probable class is the true class, even if the track was rejected."""
        return self.predicted_label == self.true_label

    @property
    def is_rejected(self) -> bool:
        """Whether the model withheld the label because the track is out of distribution."""
        return self.recognition.label is None

    @property
    def is_labelled_correctly(self) -> bool:
        return self.recognition.label == self.true_label

    @property
    def is_labelled_wrongly(self) -> bool:
        """Whether the track has a label other than its class. For an unknown class, any label."""
        return not self.is_rejected and not self.is_labelled_correctly


type ResultsByLength = dict[int, list[TrackResult]]


@dataclass(frozen=True, kw_only=True, slots=True)
class Evaluation:
    """Each metric is keyed by track length, and is empty if there is no track to compute it from.

    A class is known if the model has it. Metrics cover the known classes unless stated otherwise.
    """

    model: StoredModel
    data: Dataset
    protocol: TrackProtocol
    results: ResultsByLength
    """By track length, in chips. Under `blocks`, a model of sub-aperture looks counts looks."""
    training_overlap_count: int
    """The number of chips of `data` that are in the training set, which inflate the metrics."""
    threshold: float | None = None
    """The requested threshold of the in-distribution score; None for the model's."""

    @property
    def known_results(self) -> ResultsByLength:
        return self.filter_results(lambda result: result.is_known)

    @property
    def unknown_results(self) -> ResultsByLength:
        return self.filter_results(lambda result: not result.is_known)

    @property
    def classes(self) -> list[str]:
        """The classes of `data`, as in `TrackResult.true_label`: the known, then the unknown."""
        labels = dict.fromkeys(result.true_label for result in self.results[min(self.results)])
        return sorted(labels, key=lambda label: label not in self.model.manifest.classes)

    @property
    def unknown_classes(self) -> list[str]:
        return [label for label in self.classes if label not in self.model.manifest.classes]

    @property
    def accuracy(self) -> dict[int, float]:
        """The fraction of tracks whose most probable class is correct."""
        return compute_fractions(self.known_results, lambda result: result.is_correct)

    @property
    def labelled_correctly(self) -> dict[int, float]:
        return compute_fractions(self.known_results, lambda result: result.is_labelled_correctly)

    @property
    def labelled_wrongly(self) -> dict[int, float]:
        return compute_fractions(self.known_results, lambda result: result.is_labelled_wrongly)

    @property
    def rejected(self) -> dict[int, float]:
        """The fraction of tracks rejected as out of distribution."""
        return compute_fractions(self.known_results, lambda result: result.is_rejected)

    @property
    def coverage(self) -> dict[int, float]:
        """The fraction of tracks that received a label."""
        return compute_fractions(self.known_results, lambda result: not result.is_rejected)

    @property
    def unknown_labelled(self) -> dict[int, float]:
        """The fraction of the unknown classes' tracks that received a label."""
        return compute_fractions(self.unknown_results, lambda result: not result.is_rejected)

    @property
    def auroc(self) -> dict[int, float]:
        """The AUROC of the in-distribution score, for known against unknown tracks."""
        return compute_auroc(self.known_results, self.unknown_results)

    @property
    def calibration_bins(self) -> dict[int, CalibrationBins]:
        """The reliability statistics."""
        return {
            length: compute_calibration_bins(
                [result.confidence for result in results], [result.is_correct for result in results]
            )
            for length, results in self.known_results.items()
        }

    @property
    def calibration_error(self) -> dict[int, float]:
        """The expected calibration error."""
        return {
            length: bins.expected_calibration_error
            for length, bins in self.calibration_bins.items()
        }

    def filter_results(self, predicate: Callable[[TrackResult], bool]) -> ResultsByLength:
        """Return the results that satisfy `predicate`, omitting the lengths that have none."""
        return {
            length: matches
            for length, results in self.results.items()
            if (matches := list(filter(predicate, results)))
        }

    def select_classes(self, *labels: str) -> Evaluation:
        """Return a copy with only the results whose true class is in `labels`."""
        return replace(
            self, results=self.filter_results(lambda result: result.true_label in labels)
        )


def compute_fractions(
    results_by_length: ResultsByLength, predicate: Callable[[TrackResult], bool]
) -> dict[int, float]:
    """Return the fraction of the results that satisfy `predicate`, by track length."""
    return {
        length: sum(map(predicate, results)) / len(results)
        for length, results in results_by_length.items()
    }


def compute_auroc(known: ResultsByLength, unknown: ResultsByLength) -> dict[int, float]:
    """Return the probability that a `known` track outscores an `unknown` one, by track length.

    A tie counts half. Lengths at which either group has no score are omitted. This does not use
    scikit-learn, which is only in the `train` extra.
    """
    auroc = {}
    for length, results in known.items():
        positives, negatives = list_scores(results), np.sort(list_scores(unknown.get(length, ())))
        if positives and negatives.size:
            lower_counts = np.searchsorted(negatives, positives, "left")
            lower_or_equal_counts = np.searchsorted(negatives, positives, "right")
            auroc[length] = (
                float(np.mean(lower_counts + lower_or_equal_counts)) / 2 / negatives.size
            )
    return auroc


def list_scores(results: Sequence[TrackResult]) -> list[float]:
    """Return the in-distribution scores of `results`; empty for a model without a score."""
    scores = (result.recognition.in_distribution_score for result in results)
    return [score for score in scores if score is not None]
