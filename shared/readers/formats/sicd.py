"""Decodes SICD, the standard NITF format for complex SAR images, with sarkit."""

import logging
import math
from functools import cache
from typing import Any, BinaryIO, Final

import numpy as np
from numpy.typing import NDArray

from rangeline.shared.chips import Pixels
from rangeline.shared.errors import InvalidInputError
from rangeline.shared.read_options import PixelWindow, Radar
from rangeline.shared.readers.formats.decoded_image import (
    DecodedImage,
    get_window_slices,
    parse_spacing,
)

_FALLBACK_VERSION: Final = "urn:SICD:1.2.1"
_NEGLIGIBLE_CYCLES_PER_PIXEL: Final = 0.01


def decode_sicd(file: BinaryIO, window: PixelWindow | None) -> DecodedImage:
    """Read `window` as baseband complex pixels with Sgn = −1 and slant-plane spacing."""
    reader = _open_reader(file)
    root = reader.metadata.xmltree.getroot()
    shape = int(_get_text(root, "ImageData/NumRows")), int(_get_text(root, "ImageData/NumCols"))
    rows, columns = get_window_slices(shape, window, is_seekable=True)
    _validate_pixel_count(reader, shape)
    samples, window_tree = reader.read_sub_image(rows.start, columns.start, rows.stop, columns.stop)

    radar = _find_radar_edge(root)
    spacings_m = [_get_float(root, f"Grid/{axis}/SS") for axis in ("Row", "Col")]
    range_m, cross_range_m = spacings_m if radar in ("top", "bottom") else spacings_m[::-1]
    if _get_text(root, "Grid/ImagePlane") == "GROUND":  # MSTAR's spacing is in the slant plane
        range_m *= math.cos(math.radians(_get_float(root, "SCPCOA/GrazeAng")))
    pixels = _centre_spectrum(_convert_to_complex(samples, root), window_tree.getroot())
    return DecodedImage(
        pixels=pixels.conj() if _get_transform_sign(root) > 0 else pixels,
        radar=radar,
        spacing_m=parse_spacing(range_m, cross_range_m),
    )


@cache
def _import_sarkit() -> Any:
    """Import and return `sarkit.sicd`, configuring its NITF library on first use."""
    import jbpy.core
    from sarkit import sicd

    logging.getLogger("jbpy").setLevel(logging.CRITICAL)  # it warns of every blank NITF field
    # Uncached, these search all installed packages for plug-ins at each extension of each file.
    jbpy.core.available_tres = cache(jbpy.core.available_tres)
    jbpy.core.available_des_subheaders = cache(jbpy.core.available_des_subheaders)
    return sicd


def _open_reader(file: BinaryIO) -> Any:
    """Return a sarkit reader for `file`, mapping an unknown SICD version to a supported one."""
    try:
        reader = _import_sarkit().NitfReader(file)
    except (LookupError, ValueError) as error:
        if isinstance(error, ValueError) and "SICD DES" not in str(error):
            raise
        raise InvalidInputError(
            "is a NITF file without SICD's metadata. Provide the complex product, or save the "
            "chip as TIFF."
        ) from None
    # sarkit lacks the schemas of some versions, which agree on all that is read here.
    root = reader.metadata.xmltree.getroot()
    if (version := root.tag[1:].partition("}")[0]) not in _import_sarkit().VERSION_INFO:
        for element in root.iter("{*}*"):
            element.tag = element.tag.replace(version, _FALLBACK_VERSION)
    return reader


def _validate_pixel_count(reader: Any, shape: tuple[int, int]) -> None:
    """Reject image segments whose size does not match `shape`.

    sarkit does not check this, and would return uninitialised memory for the missing rows.
    """
    pixel_type = _get_text(reader.metadata.xmltree, "ImageData/PixelType")
    segments = reader.jbp["ImageSegments"]
    size_bytes = sum(
        segment["Data"].size
        for segment in segments
        if segment["subheader"]["IID1"].value[:4] == "SICD"
    )
    if size_bytes != math.prod(shape) * _import_sarkit().PIXEL_TYPES[pixel_type]["bytes"]:
        raise ValueError(f"its image data is compressed, or does not fill shape {shape}")


def _convert_to_complex(samples: NDArray[Any], root: Any) -> Pixels:
    """Convert `samples` of any SICD pixel type to complex64, applying the AmpTable in `root`."""
    if samples.dtype.names is None:
        return samples.astype(np.complex64)
    if "real" in samples.dtype.names:
        pixels = samples["real"] + 1j * samples["imag"]
    else:
        amplitudes = np.arange(256.0)
        for entry in root.iterfind(_to_xml_path("ImageData/AmpTable/Amplitude")):
            amplitudes[int(entry.get("index"))] = float(entry.text)
        pixels = amplitudes[samples["amp"]] * np.exp(2j * np.pi / 256 * samples["phase"])
    return np.asarray(pixels, np.complex64)


def _get_transform_sign(root: Any) -> float:
    """Return Grid's Sgn. An image formed with +1 is the conjugate of one formed with -1."""
    row_sign, column_sign = (_get_float(root, f"Grid/{axis}/Sgn") for axis in ("Row", "Col"))
    if row_sign != column_sign:
        raise InvalidInputError(
            f"has Grid/Row/Sgn {row_sign:+g} but Grid/Col/Sgn {column_sign:+g}; SICD requires "
            "them to be equal. Export the product again."
        )
    return row_sign


def _find_radar_edge(root: Any) -> Radar:
    """Return the image edge nearest the radar, from the line of sight and the grid's axes.

    It is `top` in a conforming file, whose row index increases with range.
    """
    line_of_sight = _get_vector(root, "GeoData/SCP/ECF") - _get_vector(root, "SCPCOA/ARPPos")
    row_component, column_component = (
        line_of_sight @ _get_vector(root, f"Grid/{axis}/UVectECF") for axis in ("Row", "Col")
    )
    if abs(row_component) >= abs(column_component):
        return "top" if row_component > 0 else "bottom"
    return "left" if column_component > 0 else "right"


def _centre_spectrum(pixels: Pixels, root: Any) -> Pixels:
    """Shift the spectrum of `pixels` to zero frequency, in place, using DeltaKCOAPoly.

    Profile extraction and resampling assume a centred spectrum, but its centre varies over a scene.
    """
    centre_m = [
        _get_float(root, f"Grid/{axis}/SS")
        * (
            _get_float(root, f"ImageData/First{axis}")
            + size / 2
            - _get_float(root, f"ImageData/SCPPixel/{axis}")
        )
        for axis, size in zip(("Row", "Col"), pixels.shape, strict=True)
    ]
    indices = np.arange(len(pixels))[:, np.newaxis], np.arange(pixels.shape[1])
    for axis, index in zip(("Row", "Col"), indices, strict=True):
        cycles_per_pixel = _get_float(root, f"Grid/{axis}/SS") * sum(
            float(term.text)
            * centre_m[0] ** int(term.get("exponent1"))
            * centre_m[1] ** int(term.get("exponent2"))
            for term in root.iterfind(_to_xml_path(f"Grid/{axis}/DeltaKCOAPoly/Coef"))
        )
        if abs(cycles_per_pixel) > _NEGLIGIBLE_CYCLES_PER_PIXEL:
            sign = _get_float(root, f"Grid/{axis}/Sgn")
            pixels *= np.exp(2j * np.pi * sign * cycles_per_pixel * index)
    return pixels


def _to_xml_path(field_path: str) -> str:
    """Return an ElementTree path for `field_path`, such as `Grid/Row`, in any namespace."""
    return "/".join("{*}" + name for name in field_path.split("/"))


def _get_text(root: Any, field_path: str) -> str:
    if (text := root.findtext(_to_xml_path(field_path))) is None:
        raise ValueError(f"its metadata lacks {field_path}")
    return str(text).strip()


def _get_float(root: Any, field_path: str) -> float:
    return float(_get_text(root, field_path))


def _get_vector(root: Any, field_path: str) -> NDArray[np.float64]:
    return np.array([_get_float(root, f"{field_path}/{axis}") for axis in "XYZ"])
