"""RLAT (Wang et al., 2024): the published and recommended variants, and each position encoding."""

from dataclasses import replace
from typing import Annotated, Final, Literal, get_args

import msgspec
from msgspec import Meta

from rangeline.shared.preprocessing import ProfilePreprocessor
from rangeline.shared.schema import Record
from rangeline.training.architectures.architecture import Architecture
from rangeline.training.architectures.builders import BuilderId
from rangeline.training.recipes import Augmentation, Recipe

Position = Literal["rope", "lape", "t5", "xlnet", "deberta"]


class RlatSettings(Record, frozen=True, kw_only=True):
    """RLAT's hyperparameters. The defaults are those of the paper."""

    embedding: Annotated[int, Meta(ge=16, le=8192, multiple_of=16)] = 128
    """Embedding dimension, E in the paper."""
    blocks: Annotated[int, Meta(ge=1, le=64)] = 2
    """Number of encoder blocks, M in the paper."""
    depth: Annotated[int, Meta(ge=2, le=64)] = 6
    """Number of grouped linear layers in each block, L in the paper."""
    expansion: Annotated[float, Meta(ge=0.5, le=16)] = 3.0
    """Width of the widest grouped layer, as a multiple of `embedding`.

    The paper omits this value; 3 reproduces its parameter count.
    """
    position: Position = "rope"
    stem: tuple[Annotated[int, Meta(ge=1, le=1024)], ...] = ()
    """Output channels of the initial convolutions along range. Each halves the range axis."""


STREAM_RECIPE: Final = Recipe(
    epochs=200,
    learning_rate=3e-3,
    max_gradient_norm=1.0,
    weight_decay=0.05,
    optimizer="adamw",
    warmup=0.05,
    augmentation=Augmentation(
        shift=6,
        clutter=0.3,
        noise=2.0,
        fading=0.15,
        interference=0.7,
        contrast=0.1,
        ground_db=4,
        shadow=0.25,
        scatterers=2,
        defocus=0.5,
        turn_deg=8,
        mirror=0.5,
    ),
    refit=0.3,
    mixed_precision=True,
)

_PAPER: Final = Architecture(
    name="rlat-paper",
    family="rlat",
    builder=BuilderId.RLAT,
    settings=RlatSettings(),
    preprocessor=ProfilePreprocessor(
        rows=128,
        columns=128,
        looks=10,
        bins_per_look=10,
        exponent=1.0,
        remove_mean=False,
        history=32,
    ),
    recipe=Recipe(
        epochs=6,
        batch_size=64,
        schedule="constant",
        augmentation=Augmentation(),
        sequences="blocks",
        refit=0.5,
    ),
    paper_parameters=430_000,
)

_RECOMMENDED_SETTINGS: Final = RlatSettings(
    embedding=64, blocks=1, depth=2, expansion=1.0, stem=(16, 32, 64)
)
_RECOMMENDED: Final = Architecture(
    name="rlat",
    family="rlat",
    builder=BuilderId.RLAT,
    settings=_RECOMMENDED_SETTINGS,
    # `bins_per_look` applies only if a recipe enables sub-aperture looks.
    preprocessor=ProfilePreprocessor(
        reach=8, looks=0, bins_per_look=8, strips=8, sequence_length=64
    ),
    recipe=msgspec.structs.replace(
        STREAM_RECIPE,
        optimizer="muon",
        learning_rate=6e-3,
        batch_size=64,
        augmentation=msgspec.structs.replace(
            STREAM_RECIPE.augmentation,
            fading=0.25,
            ground_db=3.5,
            shadow=0.1,
            scatterers=4,
            depression=0.5,
            outliers=0.25,
        ),
        false_rejection_rate=0.25,
    ),
)

RLAT_VARIANTS: Final = (
    _RECOMMENDED,
    _PAPER,
    *(
        replace(
            _RECOMMENDED,
            name=f"rlat-{position}",
            settings=msgspec.structs.replace(_RECOMMENDED_SETTINGS, position=position),
        )
        for position in get_args(Position)
        if position != _RECOMMENDED_SETTINGS.position
    ),
)
