import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from rangeline.shared.chips import Chip
from rangeline.shared.errors import InvalidInputError
from rangeline.shared.preprocessing import ImagePreprocessor, ProfilePreprocessor


@pytest.mark.parametrize(
    ("trained_on", "chip_kind"),
    [
        ("complex", "magnitude"),
        ("complex", "profiles"),
        ("magnitude", "profiles"),
        ("profiles", "complex"),
        ("profiles", "magnitude"),
    ],
)
def test_incompatible_chip_kind_is_rejected(trained_on, chip_kind):
    chip = Chip(pixels=np.ones((64, 64), np.float32), kind=chip_kind)
    with pytest.raises(
        InvalidInputError, match=f"trained on .*{trained_on}.* cannot use .*{chip_kind}"
    ):
        ProfilePreprocessor(trained_on=trained_on).preprocess_chip(chip)


def test_chip_below_the_minimum_size_is_rejected():
    with pytest.raises(InvalidInputError, match=r"\(5, 64\) is too small"):
        ImagePreprocessor().preprocess_chip(
            Chip(pixels=np.ones((5, 64), np.float32), kind="magnitude")
        )


def test_short_profile_is_padded_with_its_noise_floor():
    profile = np.full((41, 1), 0.25, np.float32)
    profile[20] = 1
    window = ProfilePreprocessor(trained_on="profiles").extract_window(
        Chip(pixels=profile, kind="profiles")
    )
    assert_array_equal(window[:, 0], [0.25] * 32 + [1] + [0.25] * 31)


def test_batched_and_individual_profiles_give_the_same_sequence():
    preprocessor = ProfilePreprocessor(trained_on="profiles")
    pixels = np.random.default_rng(0).random((80, 300), np.float32)
    batched = preprocessor.preprocess_chip(Chip(pixels=pixels, kind="profiles"))
    individual = [
        preprocessor.preprocess_chip(Chip(pixels=profile[:, None], kind="profiles"))
        for profile in pixels.T
    ]
    assert batched.shape == (preprocessor.history, 64)
    assert_allclose(
        preprocessor.build_sequence([batched]), preprocessor.build_sequence(individual), atol=1e-6
    )
