"""Directory naming conventions of AFRL's MSTAR discs, the SAMPLE dataset and common splits."""

import re
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Final

from rangeline.shared.chips import GroundTruth

_DEPRESSION_PATTERN: Final = re.compile(r"(\d{1,2})[ _-]?deg(?:rees?)?", re.IGNORECASE)
_SERIAL_PATTERN: Final = re.compile(
    r"(?:(?:^|[ _-])sn[ _-]|\s*\(sn[ _-]?)([^\W_]+)\)?$", re.IGNORECASE
)
_SPLIT_PATTERN: Final = re.compile(
    r"(?:mstar[ _-]?)?(?:(?P<train>train)|(?P<test>test)|(?P<validation>val(?:id|idation)?))"
    r"(?:ing)?(?:[ _-]?(?:set|data|images|\d+(?:[ _-]?deg)?))?",
    re.IGNORECASE,
)
_ENCODING_PATTERN: Final = re.compile(r"jpe?gs?|pngs?|tiffs?|raw|previews?|images", re.IGNORECASE)
_OTHER_LAYOUT_PATTERN: Final = re.compile(
    r"targets|(?:col|scene)\d+|mstar[_-]public.*|png_images|mat_files|decibel|qpm|real|synth"
    r"|synthetic|measured",
    re.IGNORECASE,
)
_LAYOUT_PATTERNS: Final = (
    _DEPRESSION_PATTERN,
    _SERIAL_PATTERN,
    _SPLIT_PATTERN,
    _ENCODING_PATTERN,
    _OTHER_LAYOUT_PATTERN,
)
_SYSTEM_PATTERN: Final = re.compile(
    r"\..*|__\w+|@eadir|\$recycle\.bin|lost\+found|system volume information", re.IGNORECASE
)
_DOCUMENTATION_PATTERN: Final = re.compile(
    r"docs?|documents?|documentation|html?|readme|tools", re.IGNORECASE
)


def is_layout_directory(name: str) -> bool:
    """Return whether `name` groups chips by something other than class, such as `17_DEG`."""
    return any(pattern.fullmatch(name) for pattern in _LAYOUT_PATTERNS)


def is_encoding_directory(name: str) -> bool:
    """Return whether `name` groups chips by file encoding, such as `jpeg` or `raw`."""
    return bool(_ENCODING_PATTERN.fullmatch(name))


def is_system_directory(name: str) -> bool:
    """Return whether `name` is hidden or belongs to an operating system, such as `__MACOSX`."""
    return bool(_SYSTEM_PATTERN.fullmatch(name))


def is_documentation_directory(name: str) -> bool:
    """Return whether `name` conventionally holds documents or software, such as `docs`."""
    return bool(_DOCUMENTATION_PATTERN.fullmatch(name))


@lru_cache(maxsize=64)
def get_split_name(root: Path, directory: Path) -> str | None:
    """Return `train`, `test` or `validation` for `directory`, or None if it is in no split.

    The innermost path component below `root` that names a split decides.
    """
    matches = filter(None, map(_SPLIT_PATTERN.fullmatch, directory.relative_to(root).parts[::-1]))
    return next((match.lastgroup for match in matches), None)


def remove_serial_suffix(name: str) -> str:
    """Return `name` without a trailing serial number: `BTR70(SN_C71)` gives `BTR70`."""
    return _SERIAL_PATTERN.sub("", name) or name


def normalize_serial(serial: str) -> str:
    """Return `serial` in lower case and without its prefix: `SN_C71` gives `c71`."""
    return (match[1] if (match := _SERIAL_PATTERN.fullmatch(serial)) else serial).casefold()


def add_directory_metadata(truth: GroundTruth, directory: Path) -> GroundTruth:
    """Return `truth` with a missing serial or depression taken from the path of `directory`.

    The serial is normalised, whatever its source.
    """
    serial, depression_deg = _parse_directory_metadata(directory.absolute())
    return replace(
        truth,
        serial=normalize_serial(truth.serial) if truth.serial else serial,
        depression_deg=truth.depression_deg or depression_deg,
    )


@lru_cache(maxsize=64)
def _parse_directory_metadata(directory: Path) -> tuple[str | None, float | None]:
    """Return the innermost (serial, depression in degrees) that the path of `directory` names.

    Only the last two components are searched for a serial.
    """
    names = directory.parts[::-1]
    serials = (match[1].casefold() for name in names[:2] if (match := _SERIAL_PATTERN.search(name)))
    depressions_deg = (
        float(match[1]) for name in names if (match := _DEPRESSION_PATTERN.fullmatch(name))
    )
    return next(serials, None), next(depressions_deg, None)
