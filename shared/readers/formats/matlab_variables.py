"""Selection of the chip among a MATLAB file's variables: SAMPLE's image, or the only matrix."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Final

from numpy.typing import NDArray

from rangeline.shared.chips import MIN_SIDE, GroundTruth
from rangeline.shared.errors import InvalidInputError
from rangeline.shared.read_options import PixelWindow
from rangeline.shared.readers.formats.decoded_image import (
    DecodedImage,
    get_window_slices,
    parse_spacing,
)

MAX_VARIABLES: Final = 256
"""The limit on top-level variables, and separately on all the members of containers."""
MAX_NAME_CHARACTERS: Final = 63
_SAMPLE_IMAGE_NAMES: Final = "complex_img", "complex_img_unshifted"
_MAX_LABEL_CHARACTERS: Final = 256


@dataclass(frozen=True, slots=True)
class Variable:
    """A MATLAB array whose values are read only when `load` is called."""

    name: str
    shape: tuple[int, ...]
    is_numeric: bool
    """False for text and logical arrays."""
    load: Callable[[], NDArray[Any]]


@dataclass(frozen=True, slots=True)
class Container:
    """A struct or cell array or, without `list_members`, a type that cannot be read."""

    name: str
    list_members: Callable[[], Iterable[Variable | Container]] | None = None
    """Member names are suffixes of `name`, such as `.image` or `{2}`."""


def select_chip_variable(
    contents: Iterable[Variable | Container], window: PixelWindow | None
) -> DecodedImage:
    """Load `window` of the variable in `contents` that holds the chip.

    SAMPLE's image variable is preferred. Otherwise there must be exactly one candidate matrix or,
    in a file without matrices, one vector.
    """
    top_level, nested, unread_names = _flatten_containers(contents)
    for image_name in _SAMPLE_IMAGE_NAMES:
        for scope in top_level, nested:
            images = [
                variable for variable in scope if variable.name.rpartition(".")[2] == image_name
            ]
            if len(images) == 1:
                prefix = images[0].name.removesuffix(image_name)
                fields = {
                    variable.name.removeprefix(prefix): variable
                    for variable in scope
                    if variable.name.startswith(prefix)
                }
                return _load_sample_chip(images[0], fields, window)

    candidates = _list_candidates(top_level, nested, has_unread_variables=bool(unread_names))
    if len(candidates) != 1:
        names = [variable.name[:40] for variable in candidates[:5]]
        unread_hint = (
            f" It also has {unread_names[0][:40]!r}, whose type or size is not supported."
            if unread_names
            else ""
        )
        raise InvalidInputError(
            f"has no single {_SAMPLE_IMAGE_NAMES[0]}, as SAMPLE's files do, and "
            f"{len(candidates)} other matrices {names}.{unread_hint} Save the chip alone in a file."
        )
    return DecodedImage(pixels=_load_window(candidates[0], window))


def _list_candidates(
    top_level: list[Variable], nested: list[Variable], *, has_unread_variables: bool
) -> list[Variable]:
    """Return the variables that could be the chip, as opposed to its metadata."""
    arrays = [array for array in top_level + nested if array.is_numeric and _count_axes(array, 2)]
    # An array without a long axis, such as a rotation matrix, is metadata.
    arrays = [array for array in arrays if _count_axes(array, MIN_SIDE)] or arrays
    matrices = [array for array in arrays if _count_axes(array, 2) > 1]
    if not matrices:
        return [] if has_unread_variables else arrays  # a vector may describe an unread image
    # A nested matrix that is too narrow for an image may be metadata, such as positions.
    preferred = [
        matrix for matrix in matrices if matrix in top_level or _count_axes(matrix, MIN_SIDE) > 1
    ]
    return preferred or matrices + [array for array in arrays if array in top_level]


def _flatten_containers(
    contents: Iterable[Variable | Container],
) -> tuple[list[Variable], list[Variable], list[str]]:
    """Return the top-level variables, the nested variables and the names of unread containers."""
    entries = list(islice(contents, MAX_VARIABLES + 1))
    top_level = [entry for entry in entries if isinstance(entry, Variable)]
    unread_names = [entries[-1].name] if len(entries) > MAX_VARIABLES else []
    pending = [entry for entry in entries if isinstance(entry, Container)]
    members: list[Variable | Container] = []
    while pending:
        container = pending.pop()
        if container.list_members is None:
            unread_names.append(container.name)
            continue
        for member in container.list_members():
            if len(members) == MAX_VARIABLES:  # a partial listing could hide a second image
                return top_level, [], [container.name]
            members.append(renamed := replace(member, name=container.name + member.name))
            if isinstance(renamed, Container):
                pending.append(renamed)
    return top_level, [entry for entry in members if isinstance(entry, Variable)], unread_names


def _count_axes(variable: Variable, min_length: int) -> int:
    """Return how many axes of `variable` have at least `min_length` elements."""
    return sum(length >= min_length for length in variable.shape)


def _load_window(variable: Variable, window: PixelWindow | None) -> NDArray[Any]:
    region = get_window_slices(variable.shape, window)
    return variable.load()[region]


def _load_sample_chip(
    image: Variable, fields: dict[str, Variable], window: PixelWindow | None
) -> DecodedImage:
    """Load a SAMPLE `image`, with the spacing and ground truth in its sibling `fields`."""

    def load_number(name: str) -> float | None:
        if name not in fields or math.prod(fields[name].shape) != 1:
            return None
        value = float(fields[name].load().item())
        return value if math.isfinite(value) else None

    def load_text(name: str) -> str | None:
        if name not in fields or math.prod(fields[name].shape) > _MAX_LABEL_CHARACTERS:
            return None
        return "".join(map(chr, fields[name].load().ravel())).strip() or None

    return DecodedImage(
        pixels=_load_window(image, window),
        radar="transposed",
        spacing_m=parse_spacing(
            load_number("range_pixel_spacing"), load_number("xrange_pixel_spacing")
        ),
        truth=GroundTruth(
            label=load_text("target_name"),
            azimuth_deg=load_number("azimuth"),
            depression_deg=load_number("elevation"),
        ),
    )
