"""Sampling and weighting that give every class of an imbalanced dataset equal influence.

For a nearly balanced set, each function returns the neutral result: no repeats or margins.
"""

from typing import Final

import numpy as np
from numpy.typing import NDArray

IMBALANCE_RATIO: Final = 2
"""A set is imbalanced if its largest class has at least this many times its smallest's samples."""

_MARGIN_SCALE: Final = 4.0
"""In logits, chosen on MSTAR training chips. A larger value biases undertrained networks."""


def is_imbalanced(labels: NDArray[np.intp]) -> bool:
    """Return whether the class sizes in `labels` differ by `IMBALANCE_RATIO` or more."""
    counts = np.unique_counts(labels).counts
    return bool(counts.max() >= IMBALANCE_RATIO * counts.min())


def get_sample_weights(labels: NDArray[np.intp]) -> NDArray[np.float64]:
    """Return a weight for each sample, such that every class has the same total weight."""
    if not is_imbalanced(labels):
        return np.ones(len(labels))
    return 1 / np.bincount(labels)[labels]


def get_class_margins(labels: NDArray[np.intp]) -> NDArray[np.float32]:
    """Return the amount to subtract from each class's logit in the training loss.

    Oversampling alone leaves a small class with a low recall, since the network memorises its few
    samples. A margin proportional to count^(-1/4) (Cao et al., 2019) enlarges its decision region.
    """
    counts = np.bincount(labels)
    if not is_imbalanced(labels):
        return np.zeros(len(counts), np.float32)
    return (_MARGIN_SCALE * counts**-0.25).astype(np.float32)


def get_oversampled_indices(labels: NDArray[np.intp]) -> NDArray[np.intp]:
    """Return every index, repeated so that each class reaches about the mean class size.

    The result is at most about twice as long as `labels`, whatever the imbalance.
    """
    indices = np.arange(len(labels))
    if not is_imbalanced(labels):
        return indices
    mean_class_size = len(labels) / len(np.unique(labels))
    repeat_counts = np.round(mean_class_size / np.bincount(labels)[labels]).astype(np.intp)
    return indices.repeat(repeat_counts.clip(1))


def sample_equally_by_class(
    indices: NDArray[np.intp], labels: NDArray[np.intp], rng: np.random.Generator
) -> NDArray[np.intp]:
    """Return `len(indices)` of `indices`, equally many of each class. `labels[i]` is i's class."""
    classes = np.unique(labels[indices])
    sample_count = -(-len(indices) // len(classes))
    samples = [
        np.resize(rng.permutation(indices[labels[indices] == label]), sample_count)
        for label in classes
    ]
    return np.column_stack(samples).ravel()[: len(indices)]


def shuffle_interleaving_classes(
    labels: NDArray[np.intp], rng: np.random.Generator
) -> NDArray[np.intp]:
    """Return a permutation of the indices of which any prefix includes the minority classes."""
    order = rng.permutation(len(labels))
    if not is_imbalanced(labels):
        return order
    rank_in_class = np.empty_like(order)
    for label, count in zip(*np.unique_counts(labels), strict=True):
        rank_in_class[labels[order] == label] = np.arange(count)
    return order[np.argsort(rank_in_class, kind="stable")]
