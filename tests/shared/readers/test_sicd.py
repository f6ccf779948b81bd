import tracemalloc
from unittest.mock import patch

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sarkit import sicd

from rangeline.shared.errors import InvalidInputError
from rangeline.shared.read_options import Reading
from rangeline.shared.readers import decode_chip, load_for_upload, read_chip
from support import chip_files as files

PIXELS = files.generate_speckle()


def test_chip_is_rotated_so_that_the_radar_is_at_the_bottom(tmp_path):
    chip = read_chip(files.write_sicd(tmp_path / "chip", PIXELS[::-1, ::-1])).chip
    assert_array_equal(chip.pixels, PIXELS)
    assert chip.spacing_m == files.SPACING_M


def test_integer_pixel_types_are_converted_to_complex(tmp_path):
    pairs = np.array([[(3, -4)] * 2] * 2, [("real", "i2"), ("imag", "i2")])
    polar = np.array([[(200, 64)] * 2] * 2, [("amp", "u1"), ("phase", "u1")])
    for samples, pixel_type, value in (pairs, "RE16I_IM16I", 3 - 4j), (polar, "AMP8I_PHS8I", 200j):
        path = files.write_sicd(tmp_path / pixel_type, samples, pixel_type=pixel_type)
        assert_allclose(read_chip(path).chip.pixels, value, rtol=1e-6)


def test_ground_spacing_is_projected_to_the_slant_plane(tmp_path):
    chip = read_chip(files.write_sicd(tmp_path / "chip", PIXELS, plane="GROUND")).chip
    assert_allclose(chip.spacing_m, np.multiply(files.SPACING_M, [np.sqrt(3) / 2, 1]))


def test_offset_spectrum_is_centred(tmp_path):
    shifted = PIXELS * np.exp(2j * np.pi * 1.5 * files.SPACING_M[1] * np.arange(36))
    path = files.write_sicd(tmp_path / "chip", shifted.astype(np.complex64), cycles_per_m=1.5)
    assert_allclose(read_chip(path).chip.pixels, PIXELS[::-1, ::-1], rtol=1e-5)


def test_positive_transform_sign_gives_the_same_chip(tmp_path):
    shifted = PIXELS * np.exp(2j * np.pi * 1.5 * files.SPACING_M[1] * np.arange(36))
    samples = shifted.conj().astype(np.complex64)
    path = files.write_sicd(tmp_path / "chip", samples, cycles_per_m=1.5, signs=("+1", "+1"))
    assert_allclose(read_chip(path).chip.pixels, PIXELS[::-1, ::-1], rtol=1e-5)
    with pytest.raises(InvalidInputError, match=r"Row/Sgn \+1 but Grid/Col/Sgn -1"):
        read_chip(files.write_sicd(tmp_path / "mixed", samples, signs=("+1", "-1")))


def test_scene_requires_a_window(tmp_path):
    path = files.write_sicd(tmp_path / "scene.nitf", None, shape=(9000, 9000))
    with path.open("rb") as file:
        data_offset = sicd.NitfReader(file).jbp["ImageSegments"][0]["Data"].get_offset()
    scene = np.memmap(path, ">c8", "r+", data_offset, (9000, 9000))
    scene[5000:5040, 700:736] = PIXELS[::-1, ::-1]
    scene.flush()

    with pytest.raises(InvalidInputError, match=r"is a scene.*`reading\.window`"):
        read_chip(path)
    with pytest.raises(InvalidInputError, match="reaches outside"):
        read_chip(path, Reading(window=(8990, 0, 40, 36)))
    tracemalloc.start()
    content, reading = load_for_upload(path, Reading(window=(5000, 700, 40, 36)))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 8 << 20
    chip = decode_chip(content, path.name, reading, model_defaults=Reading(radar="left")).chip
    assert_array_equal(chip.pixels, PIXELS)
    assert chip.spacing_m == files.SPACING_M


def test_row_count_beyond_the_stored_data_is_rejected(tmp_path):
    content = files.write_sicd(tmp_path / "chip", PIXELS).read_bytes()
    with pytest.raises(InvalidInputError, match="does not fill"):
        decode_chip(content.replace(b"NumRows>40<", b"NumRows>80<"))


def test_sidd_product_is_not_reported_as_damaged(tmp_path):
    content = files.write_sicd(tmp_path / "chip", PIXELS).read_bytes()
    for original, replacement in (
        (b"urn:SICD", b"urn:SIDD"),
        (b"XML_DATA_CONTENT", b"SIDD_XML        "),
    ):
        with pytest.raises(InvalidInputError, match="without SICD's metadata"):
            decode_chip(content.replace(original, replacement))


def test_plug_in_search_is_cached(tmp_path):
    path = files.write_sicd(tmp_path / "chip", PIXELS)
    read_chip(path)
    with patch("importlib.metadata.entry_points") as search:
        read_chip(path)
    search.assert_not_called()


def test_real_files_have_expected_pixels_spacing_and_spectrum(real_data_directory):
    old_version_chip = read_chip(real_data_directory / "formats" / "cropped_sicd_120.nitf").chip
    assert (old_version_chip.pixels.shape, old_version_chip.kind) == ((5, 5), "complex")
    chip = read_chip(real_data_directory / "formats" / "sicd_50x50.nitf").chip
    assert chip.pixels[-1, -1] == pytest.approx(0.3160465 - 0.2584479j)
    assert chip.spacing_m == pytest.approx((6.9719, 2.5276), abs=1e-4)
    # As stored, its cross-range spectrum is 0.04 cycles per pixel off centre.
    lag_one_correlation = np.vdot(chip.pixels[:, :-1], chip.pixels[:, 1:])
    assert abs(np.angle(lag_one_correlation) / (2 * np.pi)) < 0.01
