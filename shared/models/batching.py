"""Batching of network inputs that differ in length."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from rangeline.shared.chips import Floats


def iterate_batches_by_length(
    inputs: Sequence[Floats], max_value_count: int
) -> Iterator[tuple[Floats, list[int]]]:
    """Yield stacked batches of `inputs` of equal length, each with its indices in `inputs`.

    A batch has at most `max_value_count` array elements, unless a single input has more.
    """
    indices_by_length = defaultdict(list)
    for index, values in enumerate(inputs):
        indices_by_length[len(values)].append(index)
    for indices in indices_by_length.values():
        batch_size = max(max_value_count // inputs[indices[0]].size, 1)
        for start in range(0, len(indices), batch_size):
            batch_indices = indices[start : start + batch_size]
            yield np.array([inputs[index] for index in batch_indices]), batch_indices
