"""Converts files and arrays to chips."""

from rangeline.shared.readers.arrays import convert_array_to_chip
from rangeline.shared.readers.files import decode_chip, detect_format, load_for_upload, read_chip
from rangeline.shared.readers.formats.phoenix import encode_phoenix
from rangeline.shared.readers.formats.registry import FORMATS, Format
from rangeline.shared.readers.option_resolution import merge_model_defaults
from rangeline.shared.readers.path_metadata import parse_path_metadata

__all__ = [
    "FORMATS",
    "Format",
    "convert_array_to_chip",
    "decode_chip",
    "detect_format",
    "encode_phoenix",
    "load_for_upload",
    "merge_model_defaults",
    "parse_path_metadata",
    "read_chip",
]
