"""Sarnet, the recommended small image network."""

from typing import Annotated, Final

from msgspec import Meta

from rangeline.shared.preprocessing import ImagePreprocessor
from rangeline.shared.schema import Record
from rangeline.training.architectures.architecture import Architecture
from rangeline.training.architectures.builders import BuilderId
from rangeline.training.recipes import Augmentation, Recipe

_Width = Annotated[int, Meta(ge=1, le=16384)]


class SarnetSettings(Record, frozen=True, kw_only=True):
    channels: Annotated[tuple[_Width, ...], Meta(min_length=1, max_length=8)] = (16, 32, 64, 128)
    """Output channels of each stage. Every stage halves the height and width."""


SARNET: Final = Architecture(
    name="sarnet",
    family="sarnet",
    builder=BuilderId.SARNET,
    settings=SarnetSettings(),
    preprocessor=ImagePreprocessor(reach=8),
    recipe=Recipe(
        epochs=42,
        learning_rate=8e-3,
        weight_decay=0.05,
        optimizer="muon",
        warmup=0.05,
        augmentation=Augmentation(
            shift=5,
            clutter=0.3,
            noise=2.0,
            fading=0.15,
            contrast=0.1,
            ground_db=3,
            shade=0.3,
            scatterers=2,
            turn_deg=6,
            depression=1.0,
        ),
        refit=0.2,
        mixed_precision=True,
    ),
)
