import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from rangeline.shared.errors import InvalidInputError
from rangeline.shared.preprocessing import crop_centre
from rangeline.shared.read_options import DEFAULT_READING, Reading
from rangeline.shared.readers import (
    convert_array_to_chip,
    decode_chip,
    merge_model_defaults,
    read_chip,
)
from support import chip_files as files

PIXELS = files.generate_speckle((128, 120))
AMPLITUDE = np.abs(PIXELS)
GREY = files.to_grey_levels(PIXELS)
SAMPLE_PNG = {
    scaling: files.build_image(files.to_grey_levels(PIXELS.T, scaling))
    for scaling in ("decibel", "qpm")
}
SAMPLE_NAME = files.format_sample_name() + ".png"


def compute_correlation(first, second):
    return np.corrcoef(np.abs(first).ravel(), np.abs(second).ravel())[0, 1]


def has_expected_pixels(file):
    return compute_correlation(file.chip.pixels, PIXELS) > 0.995


@pytest.mark.parametrize(
    ("scaling", "samples"),
    [("power", AMPLITUDE**2), ("qpm", AMPLITUDE**0.5), ("decibel", 20 * np.log10(AMPLITUDE))],
)
def test_scalings_convert_to_amplitude_without_modifying_the_input(scaling, samples):
    original = samples.copy()
    assert_allclose(
        convert_array_to_chip(samples, Reading(scaling=scaling)).pixels, AMPLITUDE, rtol=1e-5
    )
    assert_array_equal(samples, original)


def test_normalised_decibels_are_rejected():
    with pytest.raises(InvalidInputError, match="span only 1 dB"):
        convert_array_to_chip(np.linspace(0, 1, 400).reshape(20, 20), Reading(scaling="decibel"))


@pytest.mark.parametrize(
    ("radar", "near_edge"),
    [("bottom", np.s_[-1]), ("top", np.s_[0]), ("left", np.s_[:, 0]), ("right", np.s_[:, -1])],
)
def test_edge_nearest_the_radar_becomes_the_last_row(radar, near_edge):
    samples = AMPLITUDE.copy()
    samples[near_edge] = 99
    pixels = convert_array_to_chip(samples, Reading(radar=radar)).pixels
    assert (pixels[-1] == 99).all()
    assert any(
        np.array_equal(pixels, np.rot90(samples, quarter_turns)) for quarter_turns in range(4)
    )


@pytest.mark.parametrize(
    "options", [{"scaling": "dB"}, {"spacing_m": (0.0, 1.0)}, {"window": (-1, 0, 20, 20)}]
)
def test_invalid_options_are_rejected(options):
    with pytest.raises(InvalidInputError, match=next(iter(options)).removesuffix("_m")):
        Reading(**options)


def test_profiles_are_stored_as_columns():
    several_profiles = convert_array_to_chip(PIXELS[:3], Reading(content="profiles"))
    assert several_profiles.kind == "profiles"
    assert_array_equal(several_profiles.pixels, AMPLITUDE[:3].T)
    single_profile = convert_array_to_chip(AMPLITUDE[0])
    assert (single_profile.kind, single_profile.pixels.shape) == ("profiles", (120, 1))


@pytest.mark.parametrize("scaling", SAMPLE_PNG)
def test_sample_scaling_is_inferred_from_directory_or_speckle(scaling):
    synthetic_name = files.format_sample_name(origin="synth") + ".png"
    for path in (SAMPLE_NAME, rf"C:\png_images\{scaling}\synth\2s1\{synthetic_name}"):
        assert has_expected_pixels(decode_chip(SAMPLE_PNG[scaling], path))
    assert has_expected_pixels(
        decode_chip(SAMPLE_PNG[scaling], synthetic_name, Reading(scaling=scaling))
    )
    with pytest.raises(InvalidInputError, match=r"`reading\.scaling`"):
        decode_chip(SAMPLE_PNG[scaling], synthetic_name)


def test_sample_image_in_neither_scaling_is_rejected():
    with pytest.raises(InvalidInputError, match=r"`reading\.scaling`"):
        decode_chip(files.build_image(GREY.T), SAMPLE_NAME)


def test_explicit_options_override_path_but_not_embedded_metadata():
    explicit_options = Reading(scaling="amplitude", radar="bottom")
    assert has_expected_pixels(
        decode_chip(files.build_image(GREY), f"decibel/{SAMPLE_NAME}", explicit_options)
    )
    explicit_options = Reading(scaling="decibel", radar="left", spacing_m=(9.0, 9.0))
    file = decode_chip(files.build_phoenix(PIXELS), SAMPLE_NAME, explicit_options, explicit_options)
    assert has_expected_pixels(file)
    assert (file.chip.spacing_m, file.reading) == (files.SPACING_M, DEFAULT_READING)


class TestDefaultsFromSampleDecibels:
    model_defaults = merge_model_defaults([decode_chip(SAMPLE_PNG["decibel"], SAMPLE_NAME).reading])

    def decode_with_defaults(self, content, name, explicit_options=DEFAULT_READING):
        return decode_chip(content, name, explicit_options, self.model_defaults)

    def test_defaults_apply_to_renamed_files_and_arrays(self):
        file = self.decode_with_defaults(SAMPLE_PNG["decibel"], "chip.png")
        assert has_expected_pixels(file)
        array = convert_array_to_chip(
            files.to_grey_levels(PIXELS.T, "decibel"), model_defaults=self.model_defaults
        )
        assert_array_equal(array.pixels, file.chip.pixels)

    def test_file_metadata_overrides_defaults(self):
        assert has_expected_pixels(self.decode_with_defaults(SAMPLE_PNG["qpm"], SAMPLE_NAME))
        assert has_expected_pixels(self.decode_with_defaults(files.build_phoenix(PIXELS), "chip"))
        assert has_expected_pixels(
            self.decode_with_defaults(files.build_image(GREY, "jpeg", quality=100), "hb03333.jpeg")
        )

    def test_other_encodings_require_explicit_options(self):
        for content in (files.build_image(GREY, "jpeg", quality=100), files.build_npy(AMPLITUDE)):
            with pytest.raises(
                InvalidInputError, match=r"8-bit png.*`reading\.scaling`.*`reading\.radar`"
            ):
                self.decode_with_defaults(content, "chip")
            explicit_options = Reading(scaling="amplitude", radar="bottom")
            assert has_expected_pixels(self.decode_with_defaults(content, "chip", explicit_options))


def test_training_options_except_the_window_become_defaults():
    explicit_options = Reading(scaling="qpm", radar="bottom", window=(0, 0, 64, 64))
    preoriented_content = files.build_image(files.to_grey_levels(PIXELS, "qpm"))
    model_defaults = merge_model_defaults(
        [decode_chip(preoriented_content, SAMPLE_NAME, explicit_options).reading]
    )
    assert has_expected_pixels(
        decode_chip(preoriented_content, SAMPLE_NAME, model_defaults=model_defaults)
    )


def test_encoding_with_conflicting_options_has_no_default():
    model_defaults = merge_model_defaults(
        decode_chip(content, SAMPLE_NAME).reading for content in SAMPLE_PNG.values()
    )
    with pytest.raises(InvalidInputError, match=r"`reading\.scaling`"):
        decode_chip(SAMPLE_PNG["qpm"], "chip.png", model_defaults=model_defaults)


def test_real_sample_files_align_with_mstar(real_data_directory):
    mat, decibel, qpm = map(read_chip, sorted((real_data_directory / "formats").glob("*_real_A_*")))
    assert (decibel.reading.scaling, qpm.reading.scaling) == ("decibel", "qpm")
    jpeg = read_chip(real_data_directory / "mstar10/test/2S1/hb15138.jpeg").chip.pixels
    for file in (mat, decibel):
        # SAMPLE shifts each measured chip by a few pixels to register it with its synthetic one.
        aligned = np.roll(file.chip.pixels, (-2, -3), axis=(0, 1))
        assert compute_correlation(crop_centre(aligned, 96, 96), crop_centre(jpeg, 96, 96)) > 0.9


def test_scaling_is_inferred_from_real_clutter(real_data_directory):
    for path in sorted((real_data_directory / "mstar3").rglob("HB*"))[::25]:
        amplitude = np.abs(read_chip(path).chip.pixels.T)
        clipped = np.minimum(amplitude, np.percentile(amplitude, 99.8))  # as SAMPLE's are
        for scaling in SAMPLE_PNG:
            content = files.build_npy(files.to_grey_levels(clipped, scaling))
            assert decode_chip(content, SAMPLE_NAME).reading.scaling == scaling


@pytest.mark.parametrize("dtype", [np.int16, np.uint32, np.uint64])
def test_integers_other_than_grey_levels_are_decibels(dtype):
    decibels = np.arange(400).reshape(20, 20) % 60
    chip = convert_array_to_chip(decibels.astype(dtype), Reading(scaling="decibel"))
    assert_allclose(chip.pixels, 10 ** (decibels / 20), rtol=1e-5)
