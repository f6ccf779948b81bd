"""Read options: metadata overrides for files and arrays that are not self-describing."""

import math
from typing import Literal, get_args

import msgspec

from rangeline.shared.errors import InvalidInputError, suggest_choice
from rangeline.shared.schema import Record

Scaling = Literal["amplitude", "power", "qpm", "decibel"]
Radar = Literal["bottom", "top", "left", "right", "transposed"]
Content = Literal["image", "profiles"]
type Spacing = tuple[float, float]
type PixelWindow = tuple[int, int, int, int]

_CHOICES = {"scaling": get_args(Scaling), "radar": get_args(Radar), "content": get_args(Content)}


class Reading(Record, frozen=True, kw_only=True, omit_defaults=True):
    """Options for interpreting pixels.

    A field that is None is resolved from the file, then from the model's defaults.
    """

    scaling: Scaling | None = None
    """The scale of real pixel values. `qpm` is quarter power: the square root of amplitude."""
    radar: Radar | None = None
    """The image edge that is nearest the radar. `transposed` is `right`, mirrored."""
    content: Content | None = None
    """`profiles` for an array of precomputed range profiles, shape (profile, range)."""
    spacing_m: Spacing | None = None
    """Pixel spacing in (range, cross-range)."""
    window: PixelWindow | None = None
    """The region to read, in stored coordinates: (first row, first column, rows, columns)."""
    forms: tuple[str, ...] | None = None
    """In a model's defaults, the encodings that the other fields apply to, such as `8-bit png`."""

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) and value not in choices:
                raise InvalidInputError(
                    f"unknown {name} {value!r}. {suggest_choice(value, choices)}"
                )
        if self.spacing_m and not all(0 < spacing_m < math.inf for spacing_m in self.spacing_m):
            raise InvalidInputError(
                f"`reading.spacing_m` must be two positive, finite distances, not {self.spacing_m}."
            )
        if self.window and (min(self.window[:2]) < 0 or min(self.window[2:]) < 1):
            raise InvalidInputError(
                "`reading.window` must be a zero-based first row and column, then positive row "
                f"and column counts, not {self.window}."
            )

    def apply_defaults(self, defaults: Reading) -> Reading:
        """Return these options, with each field that is None taken from `defaults`."""
        explicit_options = {
            name: value for name, value in msgspec.structs.asdict(self).items() if value is not None
        }
        return msgspec.structs.replace(defaults, **explicit_options)

    def conflicts_with(self, other: Reading) -> bool:
        """Return whether both set `scaling`, `radar` or `content`, to different values."""
        pairs = ((getattr(self, name), getattr(other, name)) for name in _CHOICES)
        return any(value and other_value and value != other_value for value, other_value in pairs)


DEFAULT_READING = Reading()
