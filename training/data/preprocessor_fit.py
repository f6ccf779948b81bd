"""Adaptation of a preprocessor to the chips that its model is trained on."""

import msgspec
import numpy as np

from rangeline.shared.chips import MAX_SIDE, MIN_SIDE
from rangeline.shared.errors import InvalidInputError
from rangeline.shared.preprocessing import ImagePreprocessor, ProfilePreprocessor
from rangeline.training.data import Dataset


def fit_preprocessor[P: ProfilePreprocessor | ImagePreprocessor](
    data: Dataset, preprocessor: P, *, keep_rows: bool = False
) -> P:
    """Return `preprocessor` set to the common chip kind and the median pixel spacing of `data`.

    Unless `keep_rows` is set, `rows` is set to the length of the longest precomputed HRRP, because
    the target's position in such a profile is unknown.
    """
    chips = [example.chip for example in data.examples]
    kinds = {chip.kind for chip in chips}
    if "profiles" in kinds and (len(kinds) > 1 or preprocessor.input_kind != "sequence"):
        raise InvalidInputError(
            f"{data.root} holds precomputed range profiles, which only a sequence model such as "
            "`rlat` can learn from, and which cannot be mixed with images."
        )
    kind = kinds.pop() if len(kinds) == 1 else "magnitude"
    if kind == "complex" and not preprocessor.keeps_phase:
        kind = "magnitude"

    spacing_m = preprocessor.spacing_m
    spacings_m = [chip.spacing_m for chip in chips if chip.spacing_m]
    if spacings_m and not spacing_m:
        range_m, cross_range_m = np.quantile(spacings_m, 0.5, axis=0, method="lower").tolist()
        spacing_m = range_m, cross_range_m
    rows = preprocessor.rows
    if kind == "profiles" and not keep_rows:
        rows = min(max(MIN_SIDE, *(len(chip.pixels) for chip in chips)), MAX_SIDE)
    return msgspec.structs.replace(preprocessor, rows=rows, trained_on=kind, spacing_m=spacing_m)
