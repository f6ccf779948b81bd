"""TIFF, with the baseline, GDAL and ImageJ tags that change the meaning of its samples."""

import logging
import math
from itertools import islice
from typing import Any, BinaryIO, Final

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from rangeline.shared.errors import InvalidInputError
from rangeline.shared.read_options import PixelWindow
from rangeline.shared.readers.formats.decoded_image import (
    MAX_DECODED_PIXELS,
    DecodedImage,
    Mask,
    get_window_slices,
)
from rangeline.shared.readers.formats.image_metadata import (
    ORIENTATION_TAG,
    apply_orientation,
    convert_to_grey,
)

_COMPRESSIONS: Final = {"NONE", "LZW", "DEFLATE", "ADOBE_DEFLATE", "PACKBITS", "ZSTD"}
"""Codecs whose output is bounded by the size that the header declares."""
_PHOTOMETRICS: Final = {"MINISBLACK", "MINISWHITE", "RGB", "PALETTE"}
_MAX_PAGES: Final = 32
_ASSOCIATED_ALPHA: Final = 1
_MASK_PHOTOMETRIC: Final = 4
_IMAGEJ_LINEAR_FUNCTION: Final = 0
_SEVERAL_IMAGES_MESSAGE: Final = "holds several pages or bands. Save one chip in each file."

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # errors are raised as well


def decode_tiff(file: BinaryIO, window: PixelWindow | None) -> DecodedImage:
    """Decode `window` of the first page, applying its masks, calibration and orientation."""
    from tifffile import TiffFile

    # The flags keep a microscope format's tags from making the reader walk every page.
    with TiffFile(file, is_lsm=False, is_ndpi=False, is_scanimage=False) as tiff:
        page = tiff.pages.first
        region = get_window_slices((page.imagelength, page.imagewidth), window)
        photometric = _get_photometric(page)
        mask_pages = _find_mask_pages(tiff)
        colour_count = 3 if photometric == "RGB" else 1
        samples = _decode_page(page, colour_count)[region]
        nodata_mask = _match_nodata(samples, page, colour_count)
        for mask_page in mask_pages:
            nodata_mask |= _decode_page(mask_page, 1)[region][..., 0] == 0
        scale, offset, is_decibel = _parse_calibration(tiff)
        is_calibrated = (scale, offset) != (1, 0) or is_decibel
        if is_calibrated and (
            photometric in ("MINISWHITE", "PALETTE")
            or (samples.dtype.kind == "c" and (offset or is_decibel))
        ):
            raise InvalidInputError(
                f"has a scale, offset or unit that is undefined for {photometric} {samples.dtype} "
                "samples. Save the calibrated values as a float TIFF."
            )
        channels = _convert_to_intensity(samples, page, photometric)
        if not is_calibrated and channels.dtype.kind == "u" and photometric != "PALETTE":
            channels <<= 8 * channels.itemsize - page.bitspersample  # white is the dtype's maximum
        image = convert_to_grey(channels, nodata_mask)
        if is_calibrated:
            pixels = image.pixels * np.float64(scale) + offset
            image = replace(image, pixels=pixels, scaling="decibel" if is_decibel else None)
        return apply_orientation(image, page.tags.valueof(ORIENTATION_TAG, 1))


def _get_photometric(page: Any) -> str:
    """Return the name of the PhotometricInterpretation of `page`, if it is supported."""
    photometric = page.tags.valueof("PhotometricInterpretation", "MINISBLACK")
    if (name := str(getattr(photometric, "name", photometric))) not in _PHOTOMETRICS:
        _validate_compression(page)  # JPEG compression implies YCBCR, and is the cause to report
        raise InvalidInputError(f"has PhotometricInterpretation {name:.20}. Save it in greyscale.")
    return name


def _find_mask_pages(tiff: Any) -> list[Any]:
    """Return the first page's transparency masks. Every other page must be an overview."""
    first = tiff.pages.first
    pages = [*islice(tiff.pages, 1, _MAX_PAGES + 1), *islice(first.pages or (), _MAX_PAGES)]
    if len(pages) >= _MAX_PAGES:
        raise InvalidInputError(_SEVERAL_IMAGES_MESSAGE)
    mask_pages = []
    for page in pages:
        is_mask = page.is_mask or page.photometric == _MASK_PHOTOMETRIC
        if is_mask and (page.imagelength, page.imagewidth) == (first.imagelength, first.imagewidth):
            mask_pages.append(page)
        elif is_mask and not page.is_reduced:
            raise InvalidInputError(
                f"has a mask of shape {page.shape} for an image of shape {first.shape}. "
                "Save the mask at the image's resolution."
            )
        elif page.imagelength * page.imagewidth >= first.imagelength * first.imagewidth:
            raise InvalidInputError(_SEVERAL_IMAGES_MESSAGE)
    return mask_pages


def _decode_page(page: Any, colour_count: int) -> NDArray[Any]:
    """Return shape (row, column, sample): `colour_count` samples, then optional alpha."""
    extra_count = page.samplesperpixel - colour_count
    has_alpha = extra_count == 1 and any(page.extrasamples)
    if page.imagedepth != 1 or extra_count != has_alpha:
        raise InvalidInputError(_SEVERAL_IMAGES_MESSAGE)
    if math.prod(page.chunks) > MAX_DECODED_PIXELS * page.samplesperpixel:
        raise InvalidInputError(f"has oversized tiles, of shape {page.chunks}. Save it again.")
    _validate_compression(page)
    samples: NDArray[Any] = page.asarray(maxworkers=1)
    return np.atleast_3d(np.moveaxis(samples, 0, -1) if page.axes.startswith("S") else samples)


def _validate_compression(page: Any) -> None:
    from tifffile import COMPRESSION

    if (compression := COMPRESSION(page.compression).name) not in _COMPRESSIONS:
        raise InvalidInputError(f"is compressed with {compression}. Save it with LZW or none.")


def _match_nodata(samples: NDArray[Any], page: Any, colour_count: int) -> Mask:
    """Return where every colour sample, before any conversion, equals GDAL_NODATA."""
    if (text := page.tags.valueof("GDAL_NODATA")) in (None, ""):
        return np.zeros(samples.shape[:2], bool)
    nodata, colours = _parse_number(text, "GDAL_NODATA"), samples[..., :colour_count]
    matches = np.isnan(colours) if math.isnan(nodata) else colours == nodata
    if colours.dtype.kind == "c":  # writers fill the real part, or both parts
        matches |= colours == complex(nodata, nodata)
    return np.asarray(matches.all(axis=2))


def _parse_calibration(tiff: Any) -> tuple[float, float, bool]:
    """Return (scale, offset, is_decibel), where value = sample * scale + offset."""
    imagej = tiff.imagej_metadata or {}
    if "cf" in imagej:
        if imagej["cf"] != _IMAGEJ_LINEAR_FUNCTION:
            raise InvalidInputError(
                "has a non-linear ImageJ calibration. Convert the image to 32-bit in ImageJ."
            )
        return float(imagej["c1"]), float(imagej["c0"]), imagej.get("vunit") == "dB"
    if not (xml := tiff.pages.first.tags.valueof("GDAL_METADATA")):
        return 1, 0, False
    from xml.etree.ElementTree import fromstring

    if "<!DOCTYPE" in xml:  # entities could expand beyond the file size limit
        raise ValueError("GDAL_METADATA contains a DOCTYPE")
    items = fromstring(xml).iter("Item")
    values = {item.get("role"): item.text or "" for item in items if item.get("sample") == "0"}
    return (
        _parse_number(values.get("scale", "1"), "GDAL scale"),
        _parse_number(values.get("offset", "0"), "GDAL offset"),
        values.get("unittype", "").strip().lower() in ("db", "decibel", "decibels"),
    )


def _parse_number(text: object, tag_name: str) -> float:
    try:
        return float(str(text).replace(",", "."))  # some writers use the locale's decimal comma
    except ValueError:
        raise InvalidInputError(
            f"has {tag_name} {text!r:.40}, which is not a number. Correct or remove the tag."
        ) from None


def _convert_to_intensity(samples: NDArray[Any], page: Any, photometric: str) -> NDArray[Any]:
    """Resolve a palette or MinIsWhite in `samples`, shape (row, column, sample)."""
    is_unsigned = samples.dtype.kind == "u"
    max_value = 2**page.bitspersample - 1 if is_unsigned else 1
    if (
        _ASSOCIATED_ALPHA in page.extrasamples
        and not np.isin(samples[..., -1], (0, max_value)).all()
    ):
        raise InvalidInputError(
            "has partly transparent pixels with premultiplied alpha. Save the chip without alpha."
        )
    if photometric == "PALETTE":
        return np.dstack([page.colormap.T[samples[..., 0].astype(np.intp)], samples[..., 1:]])
    if photometric == "MINISWHITE":
        if not is_unsigned:
            raise InvalidInputError(
                f"is MinIsWhite with {samples.dtype} samples, for which black is undefined. "
                "Save the chip as MinIsBlack."
            )
        samples[..., 0] = max_value - samples[..., 0]
    return samples
