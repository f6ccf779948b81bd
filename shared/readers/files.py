"""Detects a file's format from its signature, and reads the file as a chip."""

import io
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Final

import numpy as np
from msgspec.structs import replace

from rangeline.shared.chips import ChipFile
from rangeline.shared.errors import InvalidInputError, NotFoundError, RangelineError, prefix_errors
from rangeline.shared.read_options import DEFAULT_READING, PixelWindow, Reading
from rangeline.shared.readers.arrays import build_chip, validate_numeric_dtype
from rangeline.shared.readers.formats.decoded_image import (
    DAMAGED_FILE_HINT,
    MAX_FILE_BYTES,
    DecodedImage,
)
from rangeline.shared.readers.formats.registry import (
    FORMATS,
    SIGNATURE_BYTES,
    Format,
    match_signature,
)
from rangeline.shared.readers.option_resolution import resolve_options
from rangeline.shared.readers.path_metadata import parse_path_metadata

_TEXT_TABLE_PATTERN: Final = re.compile(
    rb"[-+.\deE\s]+|(?=.*[,;\t])[^\0-\x08\x0e-\x1f<{]+", re.DOTALL
)
"""Matches the first bytes of whitespace-separated numbers, or of delimited text."""


def read_chip(
    path: Path,
    explicit_options: Reading = DEFAULT_READING,
    model_defaults: Reading = DEFAULT_READING,
) -> ChipFile:
    """Read the chip file at `path`. Errors are prefixed with the path.

    `explicit_options` take precedence over `model_defaults`, the read options of the model's
    training data.
    """
    with prefix_errors(path), _open_regular_file(path) as file:
        return _read_chip_file(file, str(path.absolute()), explicit_options, model_defaults)


def decode_chip(
    data: bytes,
    name: str = "",
    explicit_options: Reading = DEFAULT_READING,
    model_defaults: Reading = DEFAULT_READING,
) -> ChipFile:
    """Decode the content of a chip file, as `read_chip` does.

    `name` is the file's original path. It is parsed for metadata and never opened.
    """
    return _read_chip_file(io.BytesIO(data), name, explicit_options, model_defaults)


def detect_format(path: Path) -> Format | None:
    """Return the format that the signature of the file at `path` matches, or None."""
    with prefix_errors(path), _open_regular_file(path) as file:
        return match_signature(file.read(SIGNATURE_BYTES))


def load_for_upload(
    path: Path, explicit_options: Reading = DEFAULT_READING
) -> tuple[bytes, Reading]:
    """Return (content, options) from which `decode_chip` on a server gets the chip at `path`.

    With a window, a seekable or self-describing file is cropped and encoded as `.npy`.
    """
    if explicit_options.window is None:
        return _load_bytes(path), explicit_options
    with _open_regular_file(path) as file:
        chip_format, image = _decode_image(file, explicit_options.window)
    if not image.radar and not chip_format.is_seekable:
        return _load_bytes(path), explicit_options  # model defaults depend on the format
    np.save(content := io.BytesIO(), image.pixels, allow_pickle=False)
    reading = (
        _get_embedded_options(image, explicit_options)
        if image.radar
        else replace(explicit_options, window=None)
    )
    return content.getvalue(), reading


def _read_chip_file(
    file: BinaryIO, name: str, explicit_options: Reading, model_defaults: Reading
) -> ChipFile:
    """Decode `file`, resolve its read options, and merge in the metadata of its path `name`."""
    chip_format, image = _decode_image(file, explicit_options.window)
    path_metadata = parse_path_metadata(name)
    if image.radar:
        reading, recorded_options = _get_embedded_options(image, explicit_options), DEFAULT_READING
    else:
        container = chip_format.name if chip_format.is_image else "array"
        if image.scaling:
            explicit_options = replace(explicit_options, scaling=image.scaling)
        reading = recorded_options = resolve_options(
            image.pixels, container, path_metadata, explicit_options, model_defaults
        )
    return ChipFile(
        format=chip_format.name,
        chip=build_chip(image.pixels, reading, image.nodata_mask),
        truth=path_metadata.merge_truth(image.truth),
        reading=recorded_options,
    )


def _get_embedded_options(image: DecodedImage, explicit_options: Reading) -> Reading:
    """Return the read options of a self-describing `image`. Only a missing spacing can be set."""
    spacing_m = image.spacing_m or explicit_options.spacing_m
    return Reading(scaling="amplitude", radar=image.radar, content="image", spacing_m=spacing_m)


def _decode_image(file: BinaryIO, window: PixelWindow | None) -> tuple[Format, DecodedImage]:
    """Detect the format of `file` and decode `window`. Bad content raises `InvalidInputError`."""
    signature = file.read(SIGNATURE_BYTES)
    if (chip_format := match_signature(signature)) is None:
        if not signature:
            raise InvalidInputError(f"is empty. {DAMAGED_FILE_HINT}")
        if _TEXT_TABLE_PATTERN.fullmatch(signature):
            raise InvalidInputError(
                "is a text table, such as CSV, which is not a supported format. Save the chip or "
                "its profiles as .npy or .mat, without label columns."
            )
        names = ", ".join(dict.fromkeys(entry.name for entry in FORMATS))
        raise InvalidInputError(
            f"is damaged, or not in a chip format ({names}). {DAMAGED_FILE_HINT}"
        )
    if not chip_format.is_seekable:
        _validate_file_size(file)
    file.seek(0)
    try:
        with np.errstate(all="ignore"):  # Chip rejects non-finite pixels
            image = chip_format.decode(file, window)
    except RangelineError, ImportError:
        raise
    except Exception as error:  # on bad input, the formats' libraries raise errors of every type
        cause = str(error)[:200].rstrip(".") or type(error).__name__
        raise InvalidInputError(
            f"is a damaged or truncated {chip_format.name} file ({cause}). {DAMAGED_FILE_HINT}"
        ) from None
    validate_numeric_dtype(image.pixels.dtype)
    return chip_format, image


def _load_bytes(path: Path) -> bytes:
    """Return the content of `path`, which must not exceed `MAX_FILE_BYTES`."""
    with _open_regular_file(path) as file:
        _validate_file_size(file)
        return file.read()


def _validate_file_size(file: BinaryIO) -> None:
    """Reject a `file` larger than `MAX_FILE_BYTES`, and rewind it."""
    if (size_bytes := file.seek(0, io.SEEK_END)) > MAX_FILE_BYTES:
        raise InvalidInputError(
            f"holds {size_bytes:,} bytes, but a chip file has at most {MAX_FILE_BYTES:,}. "
            "Save a scene as SICD or .npy, and select the target with `reading.window`."
        )
    file.seek(0)


@contextmanager
def _open_regular_file(path: Path) -> Iterator[BinaryIO]:
    """Open `path` for reading, converting an `OSError` to `NotFoundError`."""
    try:
        # Opening a pipe could block. Without read permission, `open` fails at once with the cause.
        if not stat.S_ISREG(path.stat().st_mode) and os.access(path, os.R_OK):
            raise InvalidInputError("is not a file. Specify the path of a regular file.")
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise NotFoundError(f"cannot be read ({error.strerror}). Check the path.") from None
