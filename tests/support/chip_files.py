"""Builds chip files in every supported format, with independent writers where they exist."""

import io
import warnings

import h5py
import imagecodecs
import lxml.etree
import numpy as np
import scipy.io
import tifffile
from PIL import Image
from sarkit import sicd

from rangeline.shared.chips import Chip, GroundTruth
from rangeline.shared.readers import encode_phoenix

SPACING_M = (0.202148, 0.203125)


def generate_speckle(shape=(40, 36), seed=0):
    """Return Rayleigh clutter with one bright scatterer, off centre to expose any rotation."""
    pixels = np.random.default_rng(seed).standard_normal((*shape, 2)) @ [1, 1j]
    pixels[shape[0] // 2 - 3, shape[1] // 2 + 5] = 30
    return pixels.astype(np.complex64)


def to_grey_levels(pixels, scaling="amplitude"):
    """Quantise the amplitude of `pixels` to uint8 in `scaling`, with the peak at 255."""
    amplitude = np.abs(pixels) / np.abs(pixels).max()
    scaled = {
        "amplitude": amplitude,
        "qpm": np.sqrt(amplitude),
        "decibel": 1 + 20 * np.log10(amplitude + 1e-9) / 64,
    }[scaling]
    return np.round(255 * scaled.clip(0, 1)).astype(np.uint8)


def format_sample_name(label="2s1", origin="real", depression=15, azimuth=11):
    """Return a file name stem in the SAMPLE dataset's convention."""
    return f"{label}_{origin}_A_elevDeg_{depression:03}_azCenter_{azimuth:03}_22_serial_b01"


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def _capture_bytes(save):
    """Return the bytes that `save` writes to a file object."""
    save(file := io.BytesIO())
    return file.getvalue()


def build_phoenix(pixels, spacing_m=SPACING_M, **truth):
    return encode_phoenix(
        Chip(pixels=pixels, kind="complex", spacing_m=spacing_m), GroundTruth(**truth)
    )


def build_npy(array):
    return _capture_bytes(lambda file: np.save(file, array))


def build_image(array, format="png", mode=None, **options):
    """Encode `array` with Pillow in `format`, after converting it to `mode`."""
    image = Image.fromarray(array)
    return _capture_bytes(
        lambda file: image.convert(mode or image.mode).save(file, format, **options)
    )


def build_16_bit_png(array):
    return imagecodecs.png_encode(np.ascontiguousarray(array))


def build_tiff(array, **options):
    return _capture_bytes(lambda file: tifffile.imwrite(file, array, **options))


def build_sample_variables(pixels, label="2s1_gun"):
    """Return the variables of a SAMPLE `.mat` file, which stores `pixels` transposed."""
    return {
        "complex_img": pixels.T.astype(np.complex128),
        "azimuth": 11.22,
        "elevation": 14.7,
        "target_name": label,
        "range_pixel_spacing": SPACING_M[0],
        "xrange_pixel_spacing": SPACING_M[1],
    }


def build_mat(variables, **options):
    return _capture_bytes(lambda file: scipy.io.savemat(file, variables, **options))


def _write_hdf5_variable(group, name, value):
    """Write a dict as a struct, and an object array as a cell array."""
    if isinstance(value, dict):
        struct = group.create_group(name)
        for field_name, field in value.items():
            _write_hdf5_variable(struct, field_name, field)
        return struct
    is_text = isinstance(value, str)
    array = np.array([*map(ord, value)], np.uint16) if is_text else value
    array = np.ascontiguousarray(np.atleast_2d(array).T)
    if array.dtype == object:
        storage = group.file.require_group("#refs#")
        cells = [
            _write_hdf5_variable(storage, f"{name}{index}", cell_value)
            for index, cell_value in enumerate(value)
        ]
        return group.create_dataset(name, data=[[cell.ref for cell in cells]], dtype=h5py.ref_dtype)
    if np.iscomplexobj(array):
        array = array.view([("real", "f8"), ("imag", "f8")])
    dataset = group.create_dataset(
        name, data=array, compression="gzip" if array.size > 99 else None
    )
    if is_text:
        dataset.attrs["MATLAB_int_decode"] = 2
    return dataset


def build_mat_7_3(variables, edit=lambda hdf5: None):
    """Encode `variables` as MATLAB 7.3: reversed axes, uint16 text, compound complex numbers.

    `edit` may modify the open HDF5 file before it is closed.
    """
    file = io.BytesIO()
    with h5py.File(file, "w", userblock_size=512) as hdf5:
        for name, value in variables.items():
            _write_hdf5_variable(hdf5, name, value)
        edit(hdf5)
    return b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM" + file.getvalue()[128:]


def write_sicd(path, samples, shape=None, pixel_type="RE32F_IM32F", **overrides):
    """Write `samples` as a SICD file of a scene at 0° N, 0° E, with the radar to the west.

    If `samples` is None, the file is sparse, with the size of `shape`. `overrides` may set `plane`
    (ImagePlane), `signs` (row and column Sgn) and `cycles_per_m` (cross-range spectral offset).
    """
    row_count, column_count = shape or samples.shape

    def to_xyz(*values):
        return dict(zip("XYZ", values, strict=True))

    fields = {
        "CollectionInfo": {"CollectorName": "test", "CoreName": "test"},
        "GeoData": {
            "SCP": {"ECF": to_xyz(6378137, 0, 0), "LLH": {"Lat": 0, "Lon": 0, "HAE": 0}},
            "ImageCorners": {},
        },
        "ImageData": {
            "PixelType": pixel_type,
            "NumRows": row_count,
            "NumCols": column_count,
            "FirstRow": 0,
            "FirstCol": 0,
            "SCPPixel": {"Row": row_count // 2, "Col": column_count // 2},
        },
        "Grid": {
            "ImagePlane": "SLANT",
            "Row": {"UVectECF": to_xyz(-0.5, 0.866, 0), "SS": SPACING_M[0], "Sgn": -1},
            "Col": {"UVectECF": to_xyz(0, 0, 1), "SS": SPACING_M[1], "Sgn": -1},
        },
        "Timeline": {"CollectStart": "2020-01-01T00:00:00Z"},
        "SCPCOA": {
            "ARPPos": to_xyz(6380637, -4330, 0),
            "ARPVel": to_xyz(0, 0, 50),
            "SideOfTrack": "R",
            "GrazeAng": 30,
        },
    }
    namespace = "{urn:SICD:1.3.0}"

    def add_element(parent, name, value, **attributes):
        element = lxml.etree.SubElement(parent, namespace + name, attributes)
        if isinstance(value, dict):
            for item in value.items():
                add_element(element, *item)
        else:
            element.text = str(value)
        return element

    root = lxml.etree.Element(namespace + "SICD")
    for item in fields.items():
        add_element(root, *item)
    for index in ("1:FRFC", "2:FRLC", "3:LRLC", "4:LRFC"):
        add_element(
            root.find(".//{*}ImageCorners"), "ICP", {"Lat": 0.001, "Lon": 0.001}, index=index
        )
    if "plane" in overrides:
        root.find(".//{*}ImagePlane").text = overrides["plane"]
    if "signs" in overrides:
        for element, sign in zip(root.iterfind(".//{*}Sgn"), overrides["signs"], strict=True):
            element.text = sign
    if "cycles_per_m" in overrides:
        polynomial = add_element(root.find("{*}Grid/{*}Col"), "DeltaKCOAPoly", {})
        add_element(polynomial, "Coef", overrides["cycles_per_m"], exponent1="0", exponent2="0")
    unclassified = {"security": {"clas": "U"}}
    metadata = sicd.NitfMetadata(
        xmltree=root.getroottree(),
        file_header_part={"ostaid": "test"} | unclassified,
        im_subheader_part={"isorce": "test"} | unclassified,
        de_subheader_part=unclassified,
    )
    with path.open("wb") as file, warnings.catch_warnings(action="ignore"):  # the XML is incomplete
        writer = sicd.NitfWriter(file, metadata)
        if samples is not None:
            writer.write_image(np.ascontiguousarray(samples))
    return path
