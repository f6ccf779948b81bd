"""Training hyperparameters and augmentation settings. Imports no torch."""

from typing import Annotated, Any, Final, Literal

from msgspec import Meta, field

from rangeline.shared.schema import Record

Initialization = Literal[
    "default",
    "normal",
    "uniform",
    "kaiming_normal",
    "kaiming_uniform",
    "xavier_normal",
    "xavier_uniform",
]
Optimizer = Literal["adam", "adamw", "muon", "sgd", "sgd_momentum", "rmsprop", "rmsprop_momentum"]
type Schedule = Literal["constant", "step", "exponential", "cosine", "warm_restarts"]
Preprocessing = Literal["none", "gaussian_noise", "gaussian_smoothing"]

FALSE_REJECTION_RATE: Final = 0.05

_Fraction = Annotated[float, Meta(ge=0, le=1)]
_Strength = Annotated[float, Meta(ge=0, le=10)]


class Augmentation(Record, frozen=True, kw_only=True):
    """Random augmentations, resampled for each chip in every epoch. Zero disables one."""

    shift: Annotated[int, Meta(ge=0, le=32)] = 0
    """Maximum offset of the target from the centre along each axis, in pixels."""
    clutter: _Strength = 0.0
    """Maximum amplitude of added speckle, relative to the chip's clutter level."""
    noise: _Strength = 0.0
    """Maximum amplitude of white noise added to one chip in six, relative to its clutter level."""
    fading: _Strength = 0.0
    """Standard deviation of the logarithm of each scatterer's gain."""
    interference: _Strength = 0.0
    """Standard deviation of each scatterer's phase, in radians.

    It changes the coherent sum of the scatterers in a range cell.
    """
    contrast: Annotated[float, Meta(ge=0, le=1)] = 0.0
    """Maximum deviation from 1 of an exponent that is applied to the amplitude."""
    ground_db: Annotated[float, Meta(ge=0, le=20)] = 0.0
    """Maximum gain or attenuation of the clutter, in decibels. The target is unchanged."""
    shadow: Annotated[float, Meta(ge=0, le=0.5)] = 0.0
    """Maximum relative change in shadow length, which simulates another depression angle."""
    shade: _Fraction = 0.0
    """Probability that a wide shadow, such as a tree's, occludes part of a chip."""
    scatterers: Annotated[int, Meta(ge=0, le=32)] = 0
    """Maximum number of scatterers that are attenuated, and of those copied to another position."""
    defocus: _Strength = 0.0
    """Maximum quadratic phase error along range, in radians. Also adds a sub-pixel shift."""
    turn_deg: Annotated[float, Meta(ge=0, le=30)] = 0.0
    """Maximum rotation, which simulates a neighbouring aspect."""
    mirror: _Fraction = 0.0
    """Probability of a flip in cross-range, which simulates a symmetric vehicle's other side."""
    depression: Annotated[float, Meta(ge=0, le=2)] = 0.0
    """Maximum strength of a steeper look: a shorter shadow, a brighter deck and brighter clutter.

    1 corresponds to about twice the depression angle.
    """
    outliers: Annotated[float, Meta(ge=0, le=0.5)] = 0.0
    """Probability of distorting a chip into an outlier, whose target probabilities are equal."""


class Recipe(Record, frozen=True, kw_only=True):
    """The hyperparameters of a training run. The field names are TOML keys and are stored."""

    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    epochs: Annotated[int, Meta(ge=1, le=1_000_000)] = 30
    batch_size: Annotated[int, Meta(ge=1)] = 32
    learning_rate: Annotated[float, Meta(gt=0, le=1e6)] = 1e-3
    weight_decay: _Strength = 0.0
    label_smoothing: Annotated[float, Meta(ge=0, lt=1)] = 0.1
    initialization: Initialization = "default"
    optimizer: Optimizer = "adam"
    schedule: Schedule = "cosine"
    warmup: _Fraction = 0.0
    """Fraction of the steps over which the learning rate rises linearly from zero."""
    max_gradient_norm: Annotated[float, Meta(ge=0)] = 0.0
    """Gradients are clipped to this norm. Zero disables clipping."""
    preprocessing: Preprocessing = "none"
    augmentation: Augmentation = Augmentation(shift=4)
    sequences: Literal["stream", "blocks"] = "stream"
    """A sequence model's training tracks: mixed lengths and strides, or the RLAT paper's blocks."""
    training_share: Annotated[float, Meta(gt=0, le=1)] = 1.0
    """Fraction of the training sequences or images that is used, sampled once.

    An epoch repeats these samples, so its length does not depend on the fraction.
    """
    validation_share: Annotated[float, Meta(gt=0, le=0.5)] = 0.15
    """Fraction of each vehicle's chips that is held out for validation."""
    false_rejection_rate: Annotated[float, Meta(gt=0, lt=0.5)] = FALSE_REJECTION_RATE
    """Fraction of the validation views, most of them augmented, that score below the threshold."""
    keep: Literal["last", "best"] = "last"
    """The epoch whose weights are selected. `best` has the highest validation accuracy."""
    refit: _Fraction = 0.0
    """Extra epochs on all chips, including the validation chips, as a fraction of `epochs`."""
    mixed_precision: bool = False
    """Whether to compute in bfloat16 if the hardware supports it. Stored models are float32."""
    network: dict[str, Any] = field(default_factory=dict)
    """Overrides of `Architecture.settings`, validated against its record type."""
    front_end: dict[str, Any] = field(default_factory=dict)
    """Overrides of `Architecture.preprocessor`, validated against its record type."""
