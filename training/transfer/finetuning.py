"""`finetune`: learns from a few labelled chips of known or new classes."""

from collections import Counter
from typing import Final

import msgspec

from rangeline.shared.errors import InvalidInputError
from rangeline.training.data import Dataset
from rangeline.training.requests import FinetuningRequest
from rangeline.training.transfer.continuation import MAX_SCARCE_CHIP_COUNT, MemberTrainer
from rangeline.training.transfer.restoration import add_logit_offset

_MIN_NEW_CLASS_CHIP_COUNT: Final = 2
_SCARCE_CLASS_ROTATION_DEG: Final = 15.0
"""Covers the gaps between a few aspects. All classes are rotated, so that it is no class cue."""
_SCARCE_CLASS_LOGIT_OFFSET: Final = 0.5
"""Favours a class whose unseen aspects score low. Both values were chosen on training chips.

In an image network, the offset would also attract unseen variants of the other classes.
"""


def finetune_member(trainer: MemberTrainer, data: Dataset, request: FinetuningRequest) -> Dataset:
    """Train the member on `data`, and return the chips that were used."""
    counts = Counter(
        example.label for example in data.examples if example.label not in trainer.classes
    )
    for label, count in counts.items():
        if count < _MIN_NEW_CLASS_CHIP_COUNT:
            raise InvalidInputError(
                f"{data.root} holds only one chip of the new class {label!r}. Provide at least "
                f"{_MIN_NEW_CLASS_CHIP_COUNT}, at different aspects."
            )
    scarce_classes = [label for label, count in counts.items() if count <= MAX_SCARCE_CHIP_COUNT]
    augmentation = trainer.architecture.recipe.augmentation
    is_image_network = trainer.architecture.input_kind == "image"
    if scarce_classes and is_image_network:
        turn_deg = max(augmentation.turn_deg, _SCARCE_CLASS_ROTATION_DEG)
        augmentation = msgspec.structs.replace(augmentation, turn_deg=turn_deg)
    trainer.train_on_chips(
        data,
        stage="finetuning",
        step_count=request.steps,
        seed=request.seed,
        augmentation=augmentation,
    )
    if not is_image_network:
        class_indices = [trainer.classes.index(label) for label in scarce_classes]
        add_logit_offset(trainer.network, class_indices, _SCARCE_CLASS_LOGIT_OFFSET)
    return data
