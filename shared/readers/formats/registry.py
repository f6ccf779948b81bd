"""The table of chip formats. Each decoder imports its library on first use."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import BinaryIO, Final

from rangeline.shared.read_options import PixelWindow
from rangeline.shared.readers.formats.decoded_image import DecodedImage
from rangeline.shared.readers.formats.images import decode_jpeg_or_png
from rangeline.shared.readers.formats.matlab import decode_matlab
from rangeline.shared.readers.formats.matlab_hdf5 import decode_matlab_hdf5
from rangeline.shared.readers.formats.npy import decode_npy
from rangeline.shared.readers.formats.phoenix import decode_phoenix
from rangeline.shared.readers.formats.sicd import decode_sicd
from rangeline.shared.readers.formats.tiff import decode_tiff

SIGNATURE_BYTES: Final = 64


@dataclass(frozen=True, slots=True)
class Format:
    """A chip file format: how to recognise it, and its decoder."""

    name: str
    signature_pattern: bytes
    """A regular expression for the first bytes, which alone determine a file's format."""
    suffix_pattern: str
    """Matches the usual extensions. Such a file without the signature is a damaged chip."""
    decode: Callable[[BinaryIO, PixelWindow | None], DecodedImage]
    is_seekable: bool = False
    """Whether `decode` reads a window without loading the rest of the file."""
    is_image: bool = False
    """Whether this is a general-purpose image format, which may also hold previews and plots."""


FORMATS: Final = (
    Format("phoenix", rb"(?s).{0,15}\[PhoenixHeaderVer", r"0\d{2,3}", decode_phoenix),
    Format("sicd", rb"NITF0\d\.\d\d|NSIF01\.00", "nitf|ntf|sicd", decode_sicd, is_seekable=True),
    Format("mat", rb"MATLAB 5\.0 MAT-file", "mat", decode_matlab),
    Format("mat", rb"MATLAB 7\.3 MAT-file", "mat", decode_matlab_hdf5),
    Format("npy", rb"\x93NUMPY", "npy", decode_npy, is_seekable=True),
    Format("tiff", rb"II[*+]\0|MM\0[*+]", "tiff?", decode_tiff, is_image=True),
    Format("png", rb"\x89PNG\r\n\x1a\n", "png", decode_jpeg_or_png, is_image=True),
    Format("jpeg", rb"\xff\xd8\xff", "jpe?g", decode_jpeg_or_png, is_image=True),
)
"""In descending fidelity. Of several encodings of one chip, a dataset uses the earliest."""


_SIGNATURE_MATCHERS: Final = [
    (re.compile(chip_format.signature_pattern).match, chip_format) for chip_format in FORMATS
]


def match_signature(first_bytes: bytes) -> Format | None:
    """Return the format whose signature matches a file's `first_bytes`, or None."""
    return next(
        (chip_format for matches, chip_format in _SIGNATURE_MATCHERS if matches(first_bytes)), None
    )
