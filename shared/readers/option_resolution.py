"""Resolves the scaling and orientation of pixels that are not self-describing.

The order of precedence is: explicit options, path metadata, model defaults, fallback options.
Model defaults apply only to the encodings of the model's training files, so that a model trained
on decibel PNGs does not read a linear JPEG as decibels.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Final

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from rangeline.shared.errors import InvalidInputError
from rangeline.shared.read_options import DEFAULT_READING, Reading, Scaling
from rangeline.shared.readers.path_metadata import PathMetadata

_FALLBACK_OPTIONS: Final = Reading(scaling="amplitude", radar="bottom", content="image")
_MSTAR_SPACING_M: Final = (0.202148, 0.203125)
_SAMPLE_ENCODING: Final = "SAMPLE"


def resolve_options(
    pixels: NDArray[Any],
    container: str,
    path_metadata: PathMetadata,
    explicit_options: Reading,
    model_defaults: Reading,
) -> Reading:
    """Return the complete read options for `pixels` from a `container` such as `png` or `array`.

    Raise `InvalidInputError` if the scaling or orientation is ambiguous.
    """
    is_complex = pixels.dtype.kind == "c"
    encoding = f"{_describe_sample_type(pixels)} {container}"
    defaults = model_defaults if _has_defaults_for(model_defaults, encoding) else DEFAULT_READING
    content = explicit_options.content or ("profiles" if 1 in pixels.shape else defaults.content)
    scaling = "amplitude" if is_complex else explicit_options.scaling or path_metadata.scaling
    radar = "bottom" if content == "profiles" else explicit_options.radar
    if path_metadata.is_sample:
        # Files with SAMPLE's names default to the orientation that such training files had.
        default_radar = (
            defaults.radar if _SAMPLE_ENCODING in (defaults.forms or ()) else "transposed"
        )
        radar = "transposed" if radar == "right" else radar or default_radar
        if not scaling and not path_metadata.truth.synthetic and pixels.dtype == np.uint8:
            scaling = _infer_scaling_from_clutter(pixels)
        if not scaling and not defaults.scaling:
            raise InvalidInputError(
                "SAMPLE images have two scalings, and this image's cannot be inferred. Keep it in "
                "its `decibel` or `qpm` directory, or set `reading.scaling`."
            )
    reading = Reading(
        scaling=scaling, radar=radar, content=content, spacing_m=explicit_options.spacing_m
    )
    reading = reading.apply_defaults(defaults)
    is_mstar_jpeg = path_metadata.is_mstar and container == "jpeg"
    if not is_mstar_jpeg:
        _reject_ambiguous_options(reading, encoding, model_defaults)
    has_mstar_spacing = is_mstar_jpeg or path_metadata.is_sample
    return replace(
        reading.apply_defaults(_FALLBACK_OPTIONS),
        spacing_m=reading.spacing_m or (_MSTAR_SPACING_M if has_mstar_spacing else None),
        window=None,
        forms=(encoding, _SAMPLE_ENCODING) if path_metadata.is_sample else (encoding,),
    )


def merge_model_defaults(readings: Iterable[Reading]) -> Reading:
    """Merge the `ChipFile.reading` of all training files into the defaults that a model stores.

    The first options that differ from the fallback are selected, with the encodings they apply to.
    """
    encodings_by_options: dict[Reading, set[str]] = defaultdict(set)
    for reading in dict.fromkeys(readings):
        if reading.forms:
            encodings_by_options[replace(reading, forms=None)].update(reading.forms)
    if not encodings_by_options:
        return DEFAULT_READING
    selected = max(
        encodings_by_options,
        key=lambda reading: replace(reading, spacing_m=None) != _FALLBACK_OPTIONS,
    )
    # An encoding that was read with conflicting options gets no default, so it must be explicit.
    conflicting = (
        encodings for reading, encodings in encodings_by_options.items() if reading != selected
    )
    return replace(
        selected, forms=tuple(sorted(encodings_by_options[selected].difference(*conflicting)))
    )


def _describe_sample_type(pixels: NDArray[Any]) -> str:
    """Return `complex`, `float`, or an integer depth such as `8-bit`."""
    kind = pixels.dtype.kind
    return "complex" if kind == "c" else "float" if kind == "f" else f"{8 * pixels.itemsize}-bit"


def _has_defaults_for(model_defaults: Reading, encoding: str) -> bool:
    """Return whether `model_defaults` apply to `encoding`.

    An array matches every encoding with the same sample type.
    """
    if model_defaults.forms is None:
        return True
    return any(name.startswith(encoding.removesuffix("array")) for name in model_defaults.forms)


def _reject_ambiguous_options(reading: Reading, encoding: str, model_defaults: Reading) -> None:
    """Reject an unset option whose fallback differs from the model's value for other encodings."""
    ambiguous_options = [
        f"`reading.{name}` ({model_value} as in training, or {getattr(_FALLBACK_OPTIONS, name)})"
        for name in ("scaling", "radar")
        if getattr(reading, name) is None
        and (model_value := getattr(model_defaults, name))
        not in (None, getattr(_FALLBACK_OPTIONS, name))
    ]
    if ambiguous_options:
        model_encodings = ", ".join(model_defaults.forms or ()) or "mixed"
        raise InvalidInputError(
            f"this {encoding} is not self-describing, and the model's training files had "
            f"another encoding ({model_encodings}). Set {' and '.join(ambiguous_options)}."
        )


def _infer_scaling_from_clutter(pixels: NDArray[Any]) -> Scaling | None:
    """Infer which of SAMPLE's two scalings `pixels` has, or return None if that is ambiguous.

    The top and bottom quarters of the rows are taken as clutter. In decibels, speckle is negatively
    skewed and has a small interquartile range (IQR) relative to its median. In quarter power it is
    nearly symmetric, with an IQR of about 0.45 times the median at any gain.
    """
    border_rows = max(len(pixels) // 4, 1)
    clutter = np.concatenate([pixels[:border_rows], pixels[-border_rows:]])
    p5, p25, median, p75, p95 = np.percentile(clutter, [5, 25, 50, 75, 95])
    if p5 == 0 or p5 == p95:
        return None
    relative_iqr, skew = (p75 - p25) / median, (p95 + p5 - 2 * median) / (p95 - p5)
    if relative_iqr < 0.33 and skew < -0.1:
        return "decibel"
    return "qpm" if 0.36 < relative_iqr < 0.56 and skew > -0.1 else None
