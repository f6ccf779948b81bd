"""Tags that change the meaning of an image's pixels are applied or rejected."""

import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps

from rangeline.shared.errors import InvalidInputError
from rangeline.shared.read_options import Reading
from rangeline.shared.readers import decode_chip, load_for_upload, read_chip
from support import chip_files as files

PIXELS = files.generate_speckle()
AMPLITUDE = np.abs(PIXELS)
DECIBELS = 20 * np.log10(AMPLITUDE)
GREY = files.to_grey_levels(PIXELS, "decibel").clip(1, 254)
GREY_AMPLITUDE = 10 ** (GREY / 4 / 20)
NIBBLES = GREY >> 4
COUNTS = np.round(AMPLITUDE * 1000).astype(np.uint16)
IS_VALID = np.ones(PIXELS.shape, bool)
IS_VALID[:30, :9] = False
ALPHA = IS_VALID * np.uint8(255)
ORIENTATION_TAG, GDAL_METADATA_TAG, GDAL_NODATA_TAG = 274, 42112, 42113


def fill_invalid(array, value):
    return np.where(IS_VALID, array, np.array(value, array.dtype))


def encode_gdal_tiff(array, nodata=None, **band_metadata):
    items = "".join(
        f'<Item name="{role.upper()}" sample="0" role="{role}">{value}</Item>'
        for role, value in band_metadata.items()
    )
    tags = [(GDAL_METADATA_TAG, "s", 0, f"<GDALMetadata>{items}</GDALMetadata>")]
    if nodata is not None:
        array = fill_invalid(array, nodata)
        tags.append((GDAL_NODATA_TAG, "s", 0, str(nodata)))
    return files.build_tiff(array, extratags=tags)


def encode_pages(*pages):
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        for array, options in pages:
            writer.write(array, metadata=None, **options)
    return file.getvalue()


def encode_4_bit_png(levels, transparent_level):
    rows = np.insert(levels[:, ::2] << 4 | levels[:, 1::2], 0, 0, axis=1)
    chunks = (
        b"IHDR" + struct.pack(">IIB4x", *levels.shape[::-1], 4),
        b"tRNS" + struct.pack(">H", transparent_level),
        b"IDAT" + zlib.compress(rows.tobytes()),
        b"IEND",
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def encode_oriented(array, image_format, orientation):
    if image_format == "tiff":
        return files.build_tiff(array, extratags=[(ORIENTATION_TAG, "H", 1, orientation)])
    exif = Image.Exif()
    exif[ORIENTATION_TAG] = orientation
    return files.build_image(array, image_format, exif=exif)


def read_locally_and_remotely(content, reading, directory):
    """Return the pixels, after checking that the server would decode the same ones."""
    path = files.write_file(directory / "chip", content)
    pixels = read_chip(path, reading).chip.pixels
    sent_content, sent_reading = load_for_upload(path, reading)
    assert_array_equal(decode_chip(sent_content, str(path), sent_reading).chip.pixels, pixels)
    return pixels


MASK_PAGE = {"subfiletype": 4, "photometric": "mask"}
OVERVIEW_PAGES = (
    (GREY[::2, ::2], {"subfiletype": 1}),
    (IS_VALID[::2, ::2], MASK_PAGE | {"subfiletype": 5}),
)
RED_WHERE_INVALID = np.dstack([fill_invalid(GREY, 255), GREY, GREY, ALPHA])
MASKED_CASES = {
    "nodata 0 dB": (encode_gdal_tiff(DECIBELS, 0), "decibel", AMPLITUDE),
    "nodata 65535": (encode_gdal_tiff(COUNTS, 65535), None, COUNTS),
    "nodata NaN": (encode_gdal_tiff(AMPLITUDE, np.nan), None, AMPLITUDE),
    "nodata -9999": (encode_gdal_tiff(AMPLITUDE**2, -9999), "power", AMPLITUDE),
    "nodata float32 minimum": (encode_gdal_tiff(AMPLITUDE, -3.4028235e38), None, AMPLITUDE),
    "nodata complex": (encode_gdal_tiff(PIXELS, -9999), None, PIXELS),
    "nodata before scale and offset": (
        encode_gdal_tiff(COUNTS, 65535, scale=0.002, offset=-20, unittype="dB"),
        None,
        10 ** ((COUNTS * 0.002 - 20) / 20),
    ),
    "mask page": (
        encode_pages((GREY, {}), (IS_VALID, MASK_PAGE), *OVERVIEW_PAGES),
        "decibel",
        GREY_AMPLITUDE,
    ),
    "mask after overviews": (
        encode_pages((GREY, {}), *OVERVIEW_PAGES, (IS_VALID, MASK_PAGE)),
        None,
        GREY,
    ),
    "mask in SubIFD": (encode_pages((GREY, {"subifds": 1}), (IS_VALID, MASK_PAGE)), None, GREY),
    "tiff alpha": (files.build_image(np.dstack([GREY, ALPHA]), "tiff"), "decibel", GREY_AMPLITUDE),
    "MinIsWhite alpha": (
        files.build_tiff(np.dstack([~GREY, ALPHA]), photometric="miniswhite", extrasamples=[2]),
        None,
        GREY,
    ),
    "png alpha": (files.build_image(RED_WHERE_INVALID), "decibel", GREY_AMPLITUDE),
    "png 16 alpha": (
        files.build_16_bit_png(np.dstack([COUNTS, ALPHA * np.uint16(257)])),
        None,
        COUNTS,
    ),
    "tRNS grey": (files.build_image(fill_invalid(GREY, 255), transparency=255), None, GREY),
    "tRNS 16": (files.build_image(fill_invalid(COUNTS, 65535), transparency=65535), None, COUNTS),
    "tRNS 4": (encode_4_bit_png(fill_invalid(NIBBLES, 1), 1), None, NIBBLES * 17 * (NIBBLES != 1)),
    "tRNS RGB": (
        files.build_image(fill_invalid(GREY, 255), mode="RGB", transparency=(255, 255, 255)),
        None,
        GREY,
    ),
    "tRNS palette": (
        files.build_image(fill_invalid(GREY, 255), mode="P", transparency=255),
        None,
        GREY,
    ),
}


@pytest.mark.parametrize("case", MASKED_CASES)
def test_masked_pixels_have_zero_amplitude(case, tmp_path):
    content, scaling, amplitude = MASKED_CASES[case]
    expected = amplitude * IS_VALID
    for reading, expected_pixels in (
        (Reading(scaling=scaling), expected),
        (Reading(scaling=scaling, radar="top"), expected[::-1, ::-1]),
        (Reading(scaling=scaling, window=(13, 5, 20, 17)), expected[13:33, 5:22]),
    ):
        pixels = read_locally_and_remotely(content, reading, tmp_path)
        assert_allclose(pixels, expected_pixels, rtol=1e-5)


@pytest.mark.parametrize("image_format", ["tiff", "png", "jpeg"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_after_the_window(image_format, orientation, tmp_path):
    content = encode_oriented(GREY, image_format, orientation)
    stored = decode_chip(encode_oriented(GREY, image_format, 1)).chip.pixels
    for window, region in (None, stored), ((3, 5, 20, 17), stored[3:23, 5:22]):
        reference = Image.fromarray(region)
        reference.getexif()[ORIENTATION_TAG] = orientation
        pixels = read_locally_and_remotely(content, Reading(window=window), tmp_path)
        assert_array_equal(pixels, ImageOps.exif_transpose(reference))


def test_orientation_also_applies_to_the_mask():
    tags = [(ORIENTATION_TAG, "H", 1, 6), (GDAL_NODATA_TAG, "s", 0, "255")]
    content = files.build_tiff(fill_invalid(GREY, 255), extratags=tags)
    assert_array_equal(decode_chip(content).chip.pixels, np.rot90(GREY * IS_VALID, -1))


def encode_imagej_tiff(array, calibration):
    return files.build_tiff(array, description=f"ImageJ=1.54f\n{calibration}\n", metadata=None)


def remove_photometric_tag(content):
    return content.replace(struct.pack("<HHI", 262, 3, 1), struct.pack("<HHI", 263, 3, 1), 1)


SAMPLE_VALUE_CASES = {
    "scale and offset": (encode_gdal_tiff(COUNTS, scale=0.5, offset=7), None, COUNTS * 0.5 + 7),
    "scaled decibels": (encode_gdal_tiff(GREY, scale=0.1), "decibel", 10 ** (GREY * 0.1 / 20)),
    "identity scale": (encode_gdal_tiff(GREY, scale=1, offset=0), "decibel", GREY_AMPLITUDE),
    "unit dB": (encode_gdal_tiff(DECIBELS + 60, unittype="dB"), None, AMPLITUDE * 1000),
    "ImageJ signed 16-bit": (
        encode_imagej_tiff(COUNTS + 32768, "cf=0\nc0=-32768.0\nc1=1.0"),
        None,
        COUNTS,
    ),
    "12-bit decibels": (
        files.build_tiff(GREY.astype(np.uint16) << 4, bitspersample=12),
        "decibel",
        GREY_AMPLITUDE,
    ),
    "4-bit MinIsWhite": (
        files.build_tiff(15 - NIBBLES, bitspersample=4, photometric="miniswhite"),
        None,
        NIBBLES << 4,
    ),
    "no photometric tag": (remove_photometric_tag(files.build_tiff(GREY)), None, GREY),
    "palette": (
        files.build_tiff(
            ~GREY, colormap=np.tile(np.arange(256, dtype=np.uint16)[::-1] * 257, (3, 1))
        ),
        None,
        GREY * 257.0,
    ),
}


@pytest.mark.parametrize("case", SAMPLE_VALUE_CASES)
def test_sample_value_tags_are_applied(case, tmp_path):
    content, scaling, expected = SAMPLE_VALUE_CASES[case]
    pixels = read_locally_and_remotely(content, Reading(scaling=scaling), tmp_path)
    assert_allclose(pixels, expected, rtol=1e-5)


REJECTED_CASES = {
    "Orientation 9": encode_oriented(GREY, "png", 9),
    "GDAL_NODATA 'none'": files.build_tiff(GREY, extratags=[(GDAL_NODATA_TAG, "s", 0, "none")]),
    "GDAL scale 'x'": encode_gdal_tiff(GREY, scale="x"),
    "undefined for MINISBLACK complex64": encode_gdal_tiff(PIXELS, offset=1),
    "non-linear ImageJ": encode_imagej_tiff(GREY, "cf=4\nc0=1\nc1=2"),
    "MinIsWhite with float32": files.build_tiff(AMPLITUDE, photometric="miniswhite"),
    "PhotometricInterpretation CFA": files.build_tiff(GREY, photometric="cfa"),
    "premultiplied": files.build_tiff(
        np.dstack([GREY, GREY]), photometric="minisblack", extrasamples=[1]
    ),
    "mask of shape": encode_pages((GREY, {}), (IS_VALID[::2], MASK_PAGE)),
    "several pages": encode_pages(OVERVIEW_PAGES[0], (GREY, {})),
    "animated": files.build_image(GREY, save_all=True, append_images=[Image.fromarray(~GREY)]),
    "every pixel is nodata": files.build_image(np.dstack([GREY, 0 * GREY])),
}


@pytest.mark.parametrize("message", REJECTED_CASES)
def test_unsupported_tag_is_rejected(message):
    with pytest.raises(InvalidInputError, match=message):
        decode_chip(REJECTED_CASES[message])


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("image_format", ["png", "jpeg"])
@pytest.mark.parametrize("exif", [b"Exif\0\0garbagegarbage", b"Exif\0\0II*\0"])
def test_unparsable_exif_has_no_orientation(image_format, exif):
    expected = decode_chip(files.build_image(GREY, image_format)).chip.pixels
    content = files.build_image(GREY, image_format, exif=exif, dpi=(72, 72))
    assert_array_equal(decode_chip(content).chip.pixels, expected)
