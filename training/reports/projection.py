"""Two-dimensional t-SNE projections of single chips' network inputs and features."""

from dataclasses import dataclass
from typing import Final

import numpy as np
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE

from rangeline.shared.chips import Floats
from rangeline.shared.models.recognizer import Recognizer
from rangeline.training.evaluation.evaluate import list_true_labels
from rangeline.training.evaluation.results import Evaluation

_MAX_CHIPS: Final = 800
_MIN_CHIPS: Final = 5
_PCA_COMPONENT_COUNT: Final = 50


@dataclass(frozen=True, kw_only=True, slots=True, eq=False)
class Projection:
    """`inputs` and `features` have shape (chip, 2); None if the chips are too few or identical."""

    labels: list[str]
    """Each chip's class, as in `TrackResult.true_label`."""
    inputs: Floats | None
    features: Floats | None


def compute_projection(evaluation: Evaluation) -> Projection:
    """Project the inputs and features of a random sample of the evaluated chips with t-SNE."""
    manifest, data = evaluation.model.manifest, evaluation.data
    data = data.select_examples(
        np.random.default_rng(0).permutation(len(data.examples))[:_MAX_CHIPS].tolist()
    )
    inputs, features = [], []
    for member, graph in zip(manifest.members, Recognizer(evaluation.model).graphs, strict=True):
        preprocessor = member.preprocessor
        member_inputs = [
            preprocessor.build_single_chip_input(preprocessor.preprocess_chip(example.chip))
            for example in data.examples
        ]
        inputs.append(np.array([values.mean(axis=0).ravel() for values in member_inputs]))
        features.append(graph.compute_outputs(member_inputs, ["features"]))
    return Projection(
        labels=list_true_labels(data, manifest),
        inputs=_project_to_plane(inputs),
        features=_project_to_plane(features),
    )


def _project_to_plane(member_vectors: list[Floats]) -> Floats | None:
    """Reduce the ensemble members' vectors, each of shape (chip, dimension), to shape (chip, 2).

    The members are scaled to equal weight and concatenated, then reduced by PCA and t-SNE. Return
    None if the chips are too few or identical.
    """
    scaled = [
        vectors / scale
        for vectors in member_vectors
        if (scale := float(np.linalg.norm(vectors - vectors[0])))
    ]
    if not scaled or min((points := np.hstack(scaled)).shape) < 2 or len(points) < _MIN_CHIPS:
        return None
    points = PCA(min(_PCA_COMPONENT_COUNT, *points.shape), random_state=0).fit_transform(points)
    perplexity = min(30.0, (len(points) - 1) / 3)
    plane: Floats = TSNE(perplexity=perplexity, max_iter=500, random_state=0).fit_transform(points)
    return plane
