"""Selects the unlabelled chips that `adapt` trains on, and their labels. Imports no torch.

Chips of one vehicle at adjacent aspects resemble each other in any conditions, so they form chains
in a nearest-neighbour graph. Averaging along the chains (label propagation) turns a judgement of
single chips into one of vehicles, which is far more reliable.
"""

import math
from typing import Final

import numpy as np
from numpy.typing import NDArray

from rangeline.shared.chips import Floats

_NEIGHBOUR_COUNT: Final = 5
_CROSS_CLASS_QUANTILE: Final = 0.9
"""An edge needs more similarity than this fraction of training chips has to any other class."""
_ONE_WAY_WEIGHT: Final = 0.1
"""The weight of an edge between chips that are not each other's neighbours."""
_SELF_WEIGHT: Final = 1e-3
_CONTINUATION_PROBABILITY: Final = 0.99
"""Of the random walk that defines the average, which therefore takes about 100 steps."""
_TOP_QUANTILE: Final = 0.97
"""The top averaged score shows the domain shift, provided that some chips are of known types."""
_MIN_SCORE_BY_TOP_SCORE: Final = ((-0.1, 0.35, 1.0, 2.0), (-1.8, -0.1, 0.0, 0.5))
"""Top scores, and the score below which a vehicle is then presumed unknown.

That is normally the model's threshold. In a severe shift every known vehicle falls below it, and
without a shift the known vehicles score well above it.
"""


class PseudoLabeller:
    """Holds the neighbour graph of unlabelled chips, and the parent model's scores of them."""

    def __init__(
        self, features: Floats, in_distribution_scores: Floats, min_similarity: float
    ) -> None:
        """Link the rows of `features` whose cosine similarity is at least `min_similarity`.

        `in_distribution_scores` are calibrated. They are the parent's in every round, because the
        score of a chip rises once it has been trained on.
        """
        self._propagation = _build_propagation_matrix(features, min_similarity)
        scores = self._propagation @ in_distribution_scores
        top_score = np.quantile(scores, _TOP_QUANTILE)
        self._is_known = scores >= np.interp(top_score, *_MIN_SCORE_BY_TOP_SCORE)

    def select_labels(
        self, logits: Floats, fraction: float, min_margin: float
    ) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Return the indices and class indices of the chips to train on.

        These are the most confident `fraction` of each predicted class, without the presumed
        unknown vehicles. A chip must lead the next class by `min_margin` in probability, which an
        unknown vehicle often fails because its predictions vary by aspect. A class may get none.
        """
        log_probabilities = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        probabilities = self._propagation @ np.exp(log_probabilities)
        predictions = probabilities.argmax(axis=1)
        margins = np.diff(np.sort(probabilities, axis=1)[:, -2:]).ravel()
        order = np.argsort(-margins, kind="stable")
        order = order[self._is_known[order] & (margins[order] >= min_margin)]
        is_selected = np.zeros(len(logits), bool)
        for label, count in zip(*np.unique_counts(predictions[order]), strict=True):
            is_selected[order[predictions[order] == label][: math.ceil(fraction * count)]] = True
        return np.flatnonzero(is_selected), predictions[is_selected]


def compute_min_similarity(features: Floats, labels: NDArray[np.intp]) -> float:
    """Return a similarity that labelled `features` of different classes rarely reach.

    Without this limit, the graph of a few scattered chips would link different vehicles.
    """
    similarities = _compute_similarities(features)
    cross_class = similarities.max(axis=1, where=labels[:, np.newaxis] != labels, initial=-1)
    return float(np.quantile(cross_class, _CROSS_CLASS_QUANTILE))


def _compute_similarities(features: Floats) -> Floats:
    """Return the cosine similarities of `features`, without their mean, which is the domain's."""
    embeddings = features - features.mean(axis=0)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True) + 1e-12
    similarities: Floats = embeddings @ embeddings.T
    np.fill_diagonal(similarities, -1)
    return similarities


def _build_propagation_matrix(features: Floats, min_similarity: float) -> Floats:
    """Return the matrix whose row i is the distribution of where a walk from chip i ends."""
    similarities = _compute_similarities(features)
    neighbours = np.argpartition(-similarities, _NEIGHBOUR_COUNT)[:, :_NEIGHBOUR_COUNT]
    edges = np.zeros_like(similarities)
    np.put_along_axis(edges, neighbours, 1, axis=1)
    edges *= similarities >= min_similarity
    identity = np.eye(len(edges), dtype=np.float32)
    weights = edges * edges.T + _ONE_WAY_WEIGHT * (edges + edges.T) + _SELF_WEIGHT * identity
    transitions = weights / weights.sum(axis=1, keepdims=True)
    inverse = np.linalg.inv(identity - _CONTINUATION_PROBABILITY * transitions)
    return np.asarray((1 - _CONTINUATION_PROBABILITY) * inverse, np.float32)
