"""Batched preprocessing of the chips in requests, with errors isolated per chip."""

from collections.abc import Callable, Sequence
from typing import Final

from rangeline.services.runtime.handlers import to_public_error
from rangeline.shared.chips import Chip
from rangeline.shared.errors import RangelineError
from rangeline.shared.models import Manifest, PreprocessedChip
from rangeline.shared.read_options import Reading

type ChipSource = Callable[[Reading], Chip]
"""Decodes one chip, given the model's default reading options."""

_BATCH_SIZE: Final = 32
"""Large enough to amortise NumPy's call overhead, and small enough for the CPU cache."""


def preprocess_sources(
    manifest: Manifest, sources: Sequence[ChipSource]
) -> list[PreprocessedChip | RangelineError]:
    """Decode and preprocess `sources`, and return each one's model inputs or error, in order."""
    outcomes: list[PreprocessedChip | RangelineError] = []
    for start in range(0, len(sources), _BATCH_SIZE):
        crops, errors = [], []
        for index, source in enumerate(sources[start : start + _BATCH_SIZE], start):
            try:
                crops.append(manifest.crop_chip(source(manifest.reading)))
            except Exception as error:
                errors.append((index, to_public_error(error)))
        outcomes += manifest.preprocess_crops(crops)
        for index, public_error in errors:
            outcomes.insert(index, public_error)
    return outcomes
