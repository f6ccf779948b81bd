"""The search for the stored training chips whose embeddings are nearest to a chip's."""

from collections.abc import Sequence
from typing import Final, NamedTuple

import numpy as np

from rangeline.shared.chips import Chip, Floats
from rangeline.shared.errors import NotFoundError
from rangeline.shared.models.recognizer import Recognizer
from rangeline.training.data import Example
from rangeline.training.data.stored_chips import read_stored_chips

_NEIGHBOUR_COUNT: Final = 4
_FEATURES_OUTPUT: Final = "features"


class Neighbour(NamedTuple):
    example: Example
    similarity: float
    """The cosine similarity of the embeddings, after subtracting the mean training embedding."""


class NeighbourIndex:
    """The embeddings of the stored training chips of one member: the first that has any."""

    def __init__(self, recognizer: Recognizer) -> None:
        """Embed the stored chips. Raises `NotFoundError` if the model has no chips or embedding."""
        model = recognizer.model
        for member, graph in zip(model.manifest.members, recognizer.graphs, strict=True):
            if _FEATURES_OUTPUT in graph.output_names and (
                data := read_stored_chips(model, member)
            ):
                break
        else:
            raise NotFoundError(
                f"{model.ref} stores no training chips, because it was imported or trained by an "
                "earlier release."
            )
        self._graph, self._preprocessor = graph, member.preprocessor
        self._examples = data.examples
        features = self._compute_features([example.chip for example in data.examples])
        self._mean_features = features.mean(axis=0)
        self._embeddings = self._normalize_features(features)

    def find_neighbours(self, chip: Chip) -> list[Neighbour]:
        """Return the few training chips that are nearest to `chip`, nearest first."""
        [embedding] = self._normalize_features(self._compute_features([chip]))
        similarities = self._embeddings @ embedding
        return [
            Neighbour(self._examples[index], float(similarities[index]))
            for index in np.argsort(-similarities)[:_NEIGHBOUR_COUNT]
        ]

    def _compute_features(self, chips: Sequence[Chip]) -> Floats:
        preprocessor = self._preprocessor
        inputs = [
            preprocessor.build_single_chip_input(preprocessor.preprocess_chip(chip))
            for chip in chips
        ]
        return self._graph.compute_outputs(inputs, [_FEATURES_OUTPUT])

    def _normalize_features(self, features: Floats) -> Floats:
        centred = features - self._mean_features
        embeddings: Floats = centred / (np.linalg.norm(centred, axis=1, keepdims=True) + 1e-12)
        return embeddings
