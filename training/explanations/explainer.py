"""Assembles the explanation of one target, and states why it has a label or none."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

from rangeline.shared.chips import Chip
from rangeline.shared.errors import NotFoundError
from rangeline.shared.models import DEFAULT_THRESHOLD, Manifest, PreprocessedChip, Recognition
from rangeline.shared.models.recognizer import Recognizer
from rangeline.shared.preprocessing import get_uniform_indices
from rangeline.training.explanations.neighbours import Neighbour, NeighbourIndex
from rangeline.training.explanations.occlusion import OcclusionMap, compute_occlusion_map

_MAX_EXPLAINED_CHIPS: Final = 3


class _Component(NamedTuple):
    """One of the scores whose minimum is the in-distribution score."""

    graph_output: str
    rejection_cause: str


_COMPONENTS: Final = {
    "target": _Component("familiarity_target", "no distinct target stands out from the clutter"),
    "vehicle": _Component("familiarity_vehicle", "the target does not resemble a known vehicle"),
}


@dataclass(frozen=True, kw_only=True, slots=True, eq=False)
class ChipExplanation:
    index: int
    """The chip's position in its track, from 0."""
    occlusion: OcclusionMap
    """For the track's most probable class, with this chip as the model's only input."""
    neighbours: Sequence[Neighbour]


@dataclass(frozen=True, kw_only=True, slots=True, eq=False)
class Explanation:
    """The evidence for the prediction of one target."""

    model_ref: str
    recognition: Recognition
    threshold: float
    component_scores: Mapping[str, float]
    """The `target` and `vehicle` scores on the scale of `threshold`, if the graphs output them."""
    chips: Sequence[ChipExplanation]
    missing_neighbours_cause: str
    """Empty if the chips have neighbours."""

    def describe_decision(self) -> str:
        """Return a sentence or two on why the target has a label, or which score withheld it."""
        label, score = self.recognition.label, self.recognition.in_distribution_score
        if score is None:
            return f"Labelled {label}: the model has no threshold, so it labels every target."
        outcome, relation = (f"Labelled {label}", "reaches") if label else ("No label", "is below")
        decision = (
            f"{outcome}: the in-distribution score {score:+.2f} {relation} the threshold "
            f"{self.threshold:g}."
        )
        if label or not self.component_scores:
            return decision
        name = min(self.component_scores, key=self.component_scores.__getitem__)
        if (lowest_score := self.component_scores[name]) >= self.threshold:
            # The minimum precedes the mean, and high target scores mask low ones in their mean.
            return f"{decision} The target score withheld it: it is low for some chips or members."
        decision += f" The {name} score ({lowest_score:+.2f}) withheld it"
        if score >= DEFAULT_THRESHOLD:
            return f"{decision}; the default threshold would give a label."
        return f"{decision}: {_COMPONENTS[name].rejection_cause}."


class Explainer:
    """Explains the predictions of one model. Construction embeds its stored training chips."""

    def __init__(self, recognizer: Recognizer) -> None:
        self._recognizer = recognizer
        self._neighbour_index: NeighbourIndex | None = None
        self._missing_neighbours_cause = ""
        try:
            self._neighbour_index = NeighbourIndex(recognizer)
        except NotFoundError as error:
            self._missing_neighbours_cause = str(error)

    def explain_target(self, chips: Sequence[Chip], threshold: float | None = None) -> Explanation:
        """Explain the prediction for `chips`, which are of one target, oldest first."""
        model = self._recognizer.model
        preprocessed = [model.manifest.preprocess_chip(chip) for chip in chips]
        [recognition] = self._recognizer.recognize(preprocessed, [range(len(chips))])
        return Explanation(
            model_ref=model.ref,
            recognition=recognition.apply_threshold(threshold),
            threshold=DEFAULT_THRESHOLD if threshold is None else threshold,
            component_scores=self._compute_component_scores(preprocessed),
            chips=[
                self._explain_chip(index, chips[index], recognition.most_probable_class)
                for index in _select_chips(model.manifest, preprocessed)
            ],
            missing_neighbours_cause=self._missing_neighbours_cause,
        )

    def _explain_chip(self, index: int, chip: Chip, label: str) -> ChipExplanation:
        return ChipExplanation(
            index=index,
            occlusion=compute_occlusion_map(self._recognizer, chip, label),
            neighbours=self._neighbour_index.find_neighbours(chip) if self._neighbour_index else [],
        )

    def _compute_component_scores(self, chips: Sequence[PreprocessedChip]) -> dict[str, float]:
        """Fuse and calibrate each component as if it were the in-distribution score."""
        scores = {}
        for name, (output, _) in _COMPONENTS.items():
            if all(output in graph.output_names for graph in self._recognizer.graphs):
                [recognition] = self._recognizer.recognize(chips, [range(len(chips))], output)
                if recognition.in_distribution_score is not None:
                    scores[name] = recognition.in_distribution_score
        return scores


def _select_chips(manifest: Manifest, chips: Sequence[PreprocessedChip]) -> list[int]:
    """Return a few evenly spaced indices of the `chips` that are within a member's history."""
    # `history` counts entries of a preprocessed chip's first axis: one image, or several profiles.
    history_chip_count = max(
        math.ceil(member.preprocessor.history / len(values))
        for member, values in zip(manifest.members, chips[-1], strict=True)
    )
    indices = range(len(chips))[-history_chip_count:]
    return [
        indices[position] for position in get_uniform_indices(len(indices), _MAX_EXPLAINED_CHIPS)
    ]
