"""Behaviour common to all chip formats: round trips, windows, size limits and damaged files."""

import os
import struct
import subprocess
import sys
import tracemalloc
import zlib

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from rangeline.shared.errors import InvalidInputError, NotFoundError
from rangeline.shared.read_options import Reading
from rangeline.shared.readers import FORMATS, decode_chip, load_for_upload, read_chip
from rangeline.shared.readers.formats import matlab_hdf5
from support import chip_files as files

PIXELS = files.generate_speckle()
GREY = files.to_grey_levels(PIXELS)
GREY_16_BIT = np.round(np.abs(PIXELS) * 2000).astype(np.uint16)
AMPLITUDE = np.abs(PIXELS)
SAMPLE_VARIABLES = files.build_sample_variables(PIXELS)

ENCODINGS = {
    "phoenix": (files.build_phoenix(PIXELS), PIXELS),
    "mat": (files.build_mat(SAMPLE_VARIABLES), PIXELS),
    "mat compressed": (files.build_mat(SAMPLE_VARIABLES, do_compression=True), PIXELS),
    "mat 7.3": (files.build_mat_7_3(SAMPLE_VARIABLES), PIXELS),
    "mat of one matrix": (files.build_mat({"x": AMPLITUDE, "n": 3, "s": {"a": 1}}), AMPLITUDE),
    "npy complex": (files.build_npy(PIXELS), PIXELS),
    "npy big-endian": (files.build_npy(PIXELS.astype(">c16")), PIXELS),
    "npy column-major": (files.build_npy(np.asfortranarray(AMPLITUDE)), AMPLITUDE),
    "npy with a channel axis": (files.build_npy(GREY[..., None]), GREY),
    "png 8": (files.build_image(GREY), GREY),
    "png 16": (files.build_image(GREY_16_BIT), GREY_16_BIT),
    **{
        f"png {mode}": (files.build_image(GREY, mode=mode), GREY)
        for mode in ("LA", "RGB", "RGBA", "P")
    },
    "png 16 RGB": (files.build_16_bit_png(np.dstack([GREY_16_BIT] * 3)), GREY_16_BIT),
    "png 16 LA": (
        files.build_16_bit_png(np.dstack([GREY_16_BIT, GREY_16_BIT * 0 + 65535])),
        GREY_16_BIT,
    ),
    "tiff LZW": (files.build_image(GREY, "tiff", compression="tiff_lzw"), GREY),
    **{f"tiff {mode}": (files.build_image(GREY, "tiff", mode), GREY) for mode in ("LA", "RGBA")},
    "tiff white is zero": (files.build_tiff(255 - GREY, photometric="miniswhite"), GREY),
    "tiff 16 planar RGB": (
        files.build_tiff(np.stack([GREY_16_BIT] * 3), photometric="rgb", planarconfig="separate"),
        GREY_16_BIT,
    ),
    "tiff float32": (files.build_image(AMPLITUDE, "tiff"), AMPLITUDE),
    "tiff float64": (files.build_tiff(AMPLITUDE.astype(">f8"), compression="zlib"), AMPLITUDE),
    "tiff complex": (files.build_tiff(PIXELS, tile=(16, 16)), PIXELS),
}


@pytest.fixture(scope="module")
def content_per_format(tmp_path_factory):
    nitf = files.write_sicd(tmp_path_factory.mktemp("sicd") / "chip", PIXELS).read_bytes()
    names = (
        "phoenix",
        "mat",
        "mat compressed",
        "mat 7.3",
        "npy complex",
        "tiff LZW",
        "png 16 RGB",
        "png 8",
    )
    return [*(ENCODINGS[name][0] for name in names), nitf, files.build_image(GREY, "jpeg")]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_lossless_encodings_round_trip(encoding):
    content, expected = ENCODINGS[encoding]
    file = decode_chip(content, "misleading.jpg")
    assert file.format == encoding.split()[0]
    assert file.chip.kind == ("complex" if np.iscomplexobj(expected) else "magnitude")
    assert_allclose(file.chip.pixels, expected, rtol=1e-5)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_window_is_identical_locally_and_after_upload(encoding, tmp_path):
    path = files.write_file(tmp_path / "chip", ENCODINGS[encoding][0])
    explicit_options = Reading(window=(3, 5, 20, 17))
    full_chip, local_chip = read_chip(path).chip, read_chip(path, explicit_options).chip
    is_transposed = ENCODINGS[encoding][1] is PIXELS and encoding.startswith("mat")
    assert_array_equal(
        local_chip.pixels,
        full_chip.pixels[np.s_[5:22, 3:23] if is_transposed else np.s_[3:23, 5:22]],
    )
    content, reading = load_for_upload(path, explicit_options)
    uploaded_chip = decode_chip(content, str(path), reading).chip
    assert_array_equal(uploaded_chip.pixels, local_chip.pixels)
    assert uploaded_chip.spacing_m == local_chip.spacing_m


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_jpeg_round_trips_within_two_grey_levels(mode):
    pixels = decode_chip(files.build_image(GREY, "jpeg", mode, quality=100)).chip.pixels
    assert np.abs(pixels - GREY).max() <= 2


@pytest.mark.parametrize("encoding", ["mat", "mat 7.3"])
def test_sample_variables_provide_ground_truth_and_spacing(encoding):
    file = decode_chip(ENCODINGS[encoding][0], files.format_sample_name(origin="synth") + ".mat")
    truth = file.truth
    assert (truth.label, truth.serial, truth.synthetic) == ("2s1_gun", "b01", True)
    assert (truth.azimuth_deg, truth.depression_deg) == (11.22, 14.7)
    assert file.chip.spacing_m == files.SPACING_M


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"<html>", "not in a chip format"),
        (files.build_image(np.dstack([GREY, GREY, 255 - GREY])), "colour"),
        (files.build_tiff(np.stack([GREY] * 5)), "several pages"),
        (files.build_tiff(np.dstack([GREY_16_BIT] * 2), planarconfig="contig"), "bands"),
        (files.build_npy(np.array([[{}, {}], [{}, {}]])), "not object"),
        (files.build_npy(np.ones((2, 40, 40))), "two axes"),
        (files.build_npy(np.ones((0, 40))), "no pixels"),
        (files.build_npy(np.ones((40, 2000), np.uint8)), "scene"),
        (files.build_npy(np.zeros((40, 40))), "every pixel is zero"),
        (files.build_npy(np.full((40, 40), np.nan)), "NaN"),
        (files.build_npy(PIXELS.real), "`reading.scaling=decibel`"),
        (files.build_mat({"a": GREY, "b": GREY}), r"2 other matrices \['a', 'b'\]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_the_file_and_the_cause(content, cause, tmp_path):
    with pytest.raises(InvalidInputError, match=f"chip.bin: .*{cause}"):
        read_chip(files.write_file(tmp_path / "chip.bin", content))


def test_missing_path_and_directory_are_rejected(tmp_path):
    with pytest.raises(NotFoundError, match="missing"):
        read_chip(tmp_path / "missing")
    with pytest.raises(InvalidInputError, match="not a file"):
        read_chip(tmp_path)


def set_png_size(content, side):
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


def add_oversized_dataset(hdf5):
    hdf5.create_dataset("complex_img", (60_000, 60_000), "f8", chunks=(64, 64))


@pytest.mark.parametrize("window", [None, (0, 0, 30_000, 30_000)])
@pytest.mark.parametrize(
    "content",
    [
        set_png_size(ENCODINGS["png 8"][0], 60_000),
        ENCODINGS["npy complex"][0].replace(b"(40, 36), }      ", b"(60000, 60000), }"),
        ENCODINGS["phoenix"][0].replace(b"= 40\n", b"= 60000\n").replace(b"= 36\n", b"= 60000\n"),
        files.build_mat_7_3({}, add_oversized_dataset),
    ],
    ids=["png", "npy", "phoenix", "mat 7.3"],
)
def test_scene_is_rejected_from_its_header(content, window):
    with pytest.raises(InvalidInputError, match="is a scene"):
        decode_chip(content, explicit_options=Reading(window=window))


def test_file_size_and_decompressed_size_are_limited(tmp_path):
    bomb = files.build_mat({"x": np.zeros((2000, 2000))}, do_compression=True)
    with pytest.raises(InvalidInputError, match="unpacks to more than"):
        decode_chip(bomb)
    with (tmp_path / "long.png").open("wb") as file:
        file.write(ENCODINGS["png 8"][0])
        file.truncate(1 << 30)
    with pytest.raises(InvalidInputError, match="1,073,741,824 bytes"):
        read_chip(tmp_path / "long.png")


def test_mat_file_with_int64_values_is_read():
    file = decode_chip(files.build_mat({"complex_img": GREY.T.astype(np.int64), "azimuth": 12}))
    assert file.truth.azimuth_deg == 12
    assert (file.chip.pixels == GREY).all()


def test_mat_file_cannot_reference_other_files(tmp_path):
    private_path = files.write_file(tmp_path / "private", bytes(range(1, 201)) * 8)
    with h5py.File(tmp_path / "private.h5", "w") as other:
        other["x"] = GREY

    def add_external_references(hdf5):
        hdf5.create_dataset("complex_img", (40, 40), "u1", external=[(str(private_path), 0, 1600)])
        hdf5["linked"] = h5py.ExternalLink(str(tmp_path / "private.h5"), "x")

    with pytest.raises(InvalidInputError, match="0 other matrices"):
        decode_chip(files.build_mat_7_3({}, add_external_references))


def test_hdf5_decoder_crash_fails_only_one_file():
    content = ENCODINGS["mat 7.3"][0]
    decode_chip(content)
    child, _ = matlab_hdf5._get_child_process(os.getpid())
    child.kill()
    with pytest.raises(InvalidInputError, match="crashed"):
        decode_chip(content)
    assert_array_equal(decode_chip(content).chip.pixels, PIXELS)


def test_truncated_file_of_any_format_is_rejected(content_per_format):
    assert {decode_chip(content).format for content in content_per_format} == {
        chip_format.name for chip_format in FORMATS
    }
    for content in content_per_format:
        with pytest.raises(InvalidInputError, match="truncated"):
            decode_chip(content[: len(content) * 2 // 3])


@given(st.lists(st.tuples(st.integers(0, 700), st.integers(0, 255)), min_size=1, max_size=6))
def test_corrupted_file_gives_a_chip_or_invalid_input_error(content_per_format, byte_edits):
    for content in content_per_format:
        corrupted = bytearray(content)
        for offset, byte in byte_edits:
            corrupted[offset % len(corrupted)] = byte
        try:
            chip = decode_chip(bytes(corrupted)).chip
        except InvalidInputError:
            continue
        assert np.isfinite(chip.pixels).all()


def test_npy_window_is_read_without_loading_the_scene(tmp_path):
    scene = np.lib.format.open_memmap(tmp_path / "scene.npy", "w+", np.complex64, (9000, 9000))
    scene[5000:5040, 700:736] = PIXELS
    scene.flush()
    tracemalloc.start()
    chip = read_chip(tmp_path / "scene.npy", Reading(window=(5000, 700, 40, 36))).chip
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert_array_equal(chip.pixels, PIXELS)
    assert peak_bytes < 1 << 20


def test_format_libraries_are_imported_lazily():
    code = "import sys, rangeline.shared.readers; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"PIL", "h5py", "imagecodecs", "sarkit", "scipy", "tifffile"} & {*module_names}
