"""Fits the embedding and the prototypes of the nearest-neighbour score. Imports no torch."""

from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rangeline.shared.chips import Floats

_MAX_COMPONENT_COUNT: Final = 96
"""Weaker components describe single scatterers, which differ between variants of one type."""
_SHRINKAGE: Final = 4.0
"""Multiple of the mean variance added to each component's, so low variances do not dominate."""
_SCALE_NEIGHBOUR_COUNT: Final = 6
_MIN_LOCAL_SCALE: Final = 0.25
"""Duplicate chips have zero distance, which must not reduce their local scale to zero."""
_PROTOTYPE_SIZE: Final = 3
"""References per prototype. An unknown vehicle often matches one by chance, but rarely several."""


class Prototypes(NamedTuple):
    """An embedding is `features` @ `whitening` + `offset`, scaled to unit length."""

    whitening: Floats
    offset: Floats
    centres: Floats
    """Shape (prototype, component): the mean of a reference and its nearest ones of that class."""
    local_scales: Floats
    """The divisor of each prototype's squared distance, which is larger in sparse regions."""


def fit_prototypes(
    features: Floats,
    labels: NDArray[np.intp],
    source_indices: NDArray[np.intp],
    *,
    subtract_mean: bool,
) -> Prototypes:
    """Return one prototype for each row of `features`, a view of the chip in `source_indices`.

    `subtract_mean` suits image features, whose mean is mostly clutter. Without it, an embedding
    retains how closely a chip resembles vehicles in general.
    """
    mean_features = features.mean(axis=0) * subtract_mean
    whitening = _fit_whitening_matrix(features - mean_features, labels)
    # The scale is arbitrary, and the rounding is that of the stored graph.
    whitening = (whitening / np.abs(whitening).max()).astype(np.float16).astype(np.float32)
    embeddings = (features - mean_features) @ whitening
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True) + 1e-12
    squared_distances = np.abs(2 - 2 * embeddings @ embeddings.T)
    local_scales = _compute_local_scales(squared_distances, source_indices)

    squared_distances[labels[:, np.newaxis] != labels] = np.inf
    size = min(_PROTOTYPE_SIZE, int(np.unique_counts(labels).counts.min()))
    members = np.argpartition(squared_distances, size - 1)[:, :size]
    return Prototypes(
        whitening=whitening,
        offset=-mean_features @ whitening,
        centres=embeddings[members].mean(axis=1),
        local_scales=local_scales[members].mean(axis=1),
    )


def _fit_whitening_matrix(features: Floats, labels: NDArray[np.intp]) -> Floats:
    """Return a matrix (feature, component) that whitens the within-class covariance.

    `features` has shape (sample, feature). Training gives a few directions a high
    variance, while an OOD sample often differs only in the others.
    """
    components = _compute_principal_components(features)
    residuals = (features @ components).astype(np.float64)
    for label in np.unique(labels):
        residuals[labels == label] -= residuals[labels == label].mean(axis=0)
    variances, directions = np.linalg.eigh(residuals.T @ residuals / len(residuals))
    standard_deviations = np.sqrt(np.abs(variances) + _SHRINKAGE * variances.mean() + 1e-12)
    whitening: Floats = (components @ directions / standard_deviations).astype(np.float32)
    return whitening


def _compute_principal_components(features: Floats) -> Floats:
    """Return an orthonormal basis (feature, component) of the principal subspace of `features`.

    Subspace iteration is used, because a full SVD of a few thousand features takes many seconds.
    """
    basis = features[:_MAX_COMPONENT_COUNT].T
    for _ in range(3):
        basis = np.linalg.qr(features.T @ np.linalg.qr(features @ basis).Q).Q
    return basis


def _compute_local_scales(squared_distances: Floats, source_indices: NDArray[np.intp]) -> Floats:
    """Return each reference's mean distance to its nearest neighbours, relative to the average.

    Views of the same chip, by `source_indices`, are not neighbours. At aspects where a signature
    changes quickly, in-distribution samples are also far from every reference.
    """
    is_same_chip = source_indices[:, np.newaxis] == source_indices
    candidates = np.where(is_same_chip, np.inf, squared_distances)
    neighbour_count = min(_SCALE_NEIGHBOUR_COUNT, int(source_indices.max()))
    candidates.partition(neighbour_count)
    mean_distances = np.sqrt(candidates[:, :neighbour_count]).mean(axis=1) + 1e-12
    local_scales: Floats = np.maximum(mean_distances / mean_distances.mean(), _MIN_LOCAL_SCALE)
    return local_scales
