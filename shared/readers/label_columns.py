"""Detection of class-label columns in a table of precomputed profiles."""

from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from rangeline.shared.chips import MIN_SIDE
from rangeline.shared.errors import InvalidInputError

_MAX_CHANCE_PROBABILITY: Final = 1e-4
_MAX_ONE_HOT_CELLS: Final = 3
"""Cells counted per row: a wide one-hot code resembles zero padding beside a sample of 1."""
_MIN_INTEGER_TABLE_ROWS: Final = 8
"""Fewer rows of integer samples can have a one-hot pattern in their noise floor by chance."""


def reject_label_columns(table: NDArray[Any]) -> None:
    """Raise if the first or last columns of `table`, shape (profile, range), are class labels."""
    if table.shape[1] <= MIN_SIDE:
        return
    for edge, columns in ("first", table), ("last", table[:, ::-1]):
        if columns.item(0).real % 1 == 0 and (label_count := _count_label_columns(columns)):
            subject = f"{label_count} columns hold" if label_count > 1 else "column holds"
            raise InvalidInputError(
                f"its {edge} {subject} class labels or indices, not range cells, and label columns "
                "are not supported. Save each class's profiles without labels in a directory "
                "named for the class, or select the range cells with `reading.window`."
            )


def _count_label_columns(table: NDArray[Any]) -> int:
    """Return how many leading columns are one-hot codes, or integers beside non-integer samples."""
    is_integer = table == np.round(table)
    integer_count = int(np.argmin(is_integer.all(axis=0)))  # 0 if every column is integer
    if integer_count == 0:
        return _count_one_hot_columns(table) if len(table) >= _MIN_INTEGER_TABLE_ROWS else 0
    # Zero padding and a floor in decibels are integers too, so only positive values count.
    label_count = _count_one_hot_columns(table[:, :integer_count])
    cell_count = min(label_count, _MAX_ONE_HOT_CELLS) * len(table)
    if not label_count:
        columns = table[:, :integer_count].real
        # A constant column of ones or of the minimum is a normalised peak, a floor or padding.
        is_sample = (columns == 1).all(axis=0) | (columns == table.real.min()).all(axis=0)
        label_count, cell_count = integer_count, int((columns[:, ~is_sample] > 0).sum())
    samples = is_integer[:, integer_count:][table[:, integer_count:] != 0]
    integer_probability = (samples.sum() + 1) / (samples.size + 2)
    return label_count if integer_probability**cell_count < _MAX_CHANCE_PROBABILITY else 0


def _count_one_hot_columns(table: NDArray[Any]) -> int:
    """Return the width of the leading block in which each row has a single 1 among zeros."""
    is_one = table == 1
    is_binary = np.logical_and.accumulate((is_one | (table == 0)).all(axis=0))
    width = int(np.count_nonzero(is_binary & (is_one.cumsum(axis=1) <= 1).all(axis=0)))
    return width if width > 1 and is_one[:, :width].any(axis=1).all() else 0
