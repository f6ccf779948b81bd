"""MSTAR's Phoenix format: a `key= value` header, then big-endian magnitudes and phases."""

import hashlib
import math
from typing import BinaryIO, Final, cast, get_args

import numpy as np

from rangeline.shared.chips import Chip, GroundTruth
from rangeline.shared.errors import InvalidInputError
from rangeline.shared.read_options import PixelWindow, Radar
from rangeline.shared.readers.formats.decoded_image import (
    DAMAGED_FILE_HINT,
    DecodedImage,
    get_window_slices,
    parse_spacing,
)

_START_MARKER: Final = b"[PhoenixHeaderVer"
_END_MARKER: Final = b"[EndofPhoenixHeader]"
_MAX_HEADER_BYTES: Final = 1 << 16
_SIMULATED_SENSOR: Final = "Rangeline simulator"
_RADAR_POSITIONS: Final = get_args(Radar)


def decode_phoenix(file: BinaryIO, window: PixelWindow | None) -> DecodedImage:
    """Decode `window` of a Phoenix file, verifying its MD5 checksum if it has one."""
    data = file.read()
    header = _Header(data)
    shape = header.get_integer("NumberOfRows"), header.get_integer("NumberOfColumns")
    region = get_window_slices(shape, window)
    start = header.get_length_bytes() + header.get_integer("native_header_length")
    expected_bytes = 8 * math.prod(shape)
    payload = memoryview(data)[start : start + expected_bytes]
    if len(payload) < expected_bytes:
        raise InvalidInputError(
            f"is truncated: its header declares {expected_bytes:,} bytes of pixels "
            f"but only {len(payload):,} follow. {DAMAGED_FILE_HINT}"
        )
    checksum = header.get_text("Chip_MD5_CheckSum")
    if checksum and checksum.lower() != _compute_checksum(payload):
        raise InvalidInputError(f"is damaged: its pixels fail their checksum. {DAMAGED_FILE_HINT}")
    if not checksum and len(data) - start != expected_bytes:  # the only other check of the shape
        raise InvalidInputError(
            f"is damaged: its header declares {expected_bytes:,} bytes of pixels, "
            f"but {len(data) - start:,} follow. {DAMAGED_FILE_HINT}"
        )

    magnitude, phase = np.frombuffer(payload, ">f4").astype(np.float32).reshape(2, *shape)
    pixels = np.empty(shape, np.complex64)
    np.multiply(magnitude, np.cos(phase), out=pixels.real)
    np.multiply(magnitude, np.sin(phase), out=pixels.imag)

    radar = (header.get_text("RadarPosition") or "bottom").lower()
    if radar not in _RADAR_POSITIONS:
        raise InvalidInputError(
            f"has RadarPosition {radar[:20]!r} in its header; expected bottom, top, left or right. "
            + DAMAGED_FILE_HINT
        )
    return DecodedImage(
        pixels=pixels[region],
        radar=cast(Radar, radar),
        spacing_m=parse_spacing(
            header.get_float("RangePixelSpacing"), header.get_float("CrossRangePixelSpacing")
        ),
        truth=GroundTruth(
            label=header.get_text("TargetType"),
            serial=header.get_text("TargetSerNum"),
            azimuth_deg=header.get_float("TargetAz"),
            depression_deg=header.get_float("DesiredDepression"),
            synthetic=header.get_text("SensorName") == _SIMULATED_SENSOR,
        ),
    )


def encode_phoenix(chip: Chip, truth: GroundTruth) -> bytes:
    """Encode a complex `chip` and its ground `truth` as a Phoenix file."""
    payload = np.stack([np.abs(chip.pixels), np.angle(chip.pixels)]).astype(">f4").tobytes()
    range_m, cross_range_m = chip.spacing_m or (None, None)
    fields = {
        "native_header_length": 0,
        "Chip_MD5_CheckSum": _compute_checksum(payload),
        "NumberOfRows": chip.pixels.shape[0],
        "NumberOfColumns": chip.pixels.shape[1],
        "TargetType": truth.label,
        "TargetSerNum": truth.serial,
        "TargetAz": truth.azimuth_deg,
        "DesiredDepression": truth.depression_deg,
        "RadarPosition": "bottom",
        "SensorName": _SIMULATED_SENSOR if truth.synthetic else None,
        "RangePixelSpacing": range_m,
        "CrossRangePixelSpacing": cross_range_m,
    }
    lines = "".join(f"{key}= {value}\n" for key, value in fields.items() if value is not None)
    header = b"\n%b01.04]\nPhoenixHeaderLength= 00000\n%b%b\n" % (
        _START_MARKER,
        lines.encode(),
        _END_MARKER,
    )
    return header.replace(b"00000", b"%05d" % len(header), 1) + payload


def _compute_checksum(payload: bytes | memoryview) -> str:
    return hashlib.md5(payload, usedforsecurity=False).hexdigest()


class _Header:
    """The `key= value` fields at the start of a Phoenix file."""

    def __init__(self, data: bytes) -> None:
        end = data.find(_END_MARKER, 0, _MAX_HEADER_BYTES)
        if end < 0:
            raise InvalidInputError(
                f"is truncated: its Phoenix header has no end marker. {DAMAGED_FILE_HINT}"
            )
        self._lines = data[:end].decode(errors="backslashreplace") + "\n"
        self._end_offset = end + len(_END_MARKER)
        self._has_final_newline = data.startswith(b"\n", self._end_offset)

    def get_length_bytes(self) -> int:
        """Return PhoenixHeaderLength, validated against the end marker and its newline."""
        length_bytes = self.get_integer("PhoenixHeaderLength")
        if length_bytes != self._end_offset + 1 or not self._has_final_newline:
            raise InvalidInputError(
                f"is damaged: PhoenixHeaderLength is {length_bytes:,}, which is not the offset "
                f"after the end marker and its newline. {DAMAGED_FILE_HINT}"
            )
        return length_bytes

    def get_text(self, key: str) -> str | None:
        """Return the value of `key`, or None if it is missing or blank."""
        if (start := self._lines.find(f"\n{key}=")) < 0:
            return None
        return self._lines[start + len(key) + 2 : self._lines.find("\n", start + 1)].strip() or None

    def get_float(self, key: str) -> float | None:
        """Return the optional field `key`, or None if it is missing or not a finite number."""
        try:
            value = float(self.get_text(key) or "")
        except ValueError:
            return None
        return value if math.isfinite(value) else None

    def get_integer(self, key: str) -> int:
        """Return the required field `key`, which must be a non-negative integer."""
        value = self.get_text(key) or ""
        if not (value.isdecimal() and len(value) <= 12):
            raise InvalidInputError(
                f"is damaged: {key} in its header is {value[:20]!r}, not an integer. "
                + DAMAGED_FILE_HINT
            )
        return int(value)
