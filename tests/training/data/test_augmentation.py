from itertools import product

import msgspec
import numpy as np
import pytest

from rangeline.shared.preprocessing import ImagePreprocessor, ProfilePreprocessor
from rangeline.training.data.augmentation import Augmenter
from rangeline.training.recipes import Augmentation

PREPROCESSORS = [ProfilePreprocessor(), ImagePreprocessor()]
CENTRING_PREPROCESSOR = ImagePreprocessor(reach=8)


def sample_inputs(data, preprocessor, **settings):
    augmenter = Augmenter(data.examples, preprocessor, Augmentation(**settings))
    rng = np.random.default_rng(0)
    return np.array(augmenter.sample_inputs(rng, augmenter.sample_outlier_mask(rng)))


@pytest.mark.parametrize("preprocessor", [*PREPROCESSORS, CENTRING_PREPROCESSOR])
def test_unaugmented_inputs_equal_serving_inputs(preprocessor, sim_few):
    serving_inputs = [preprocessor.preprocess_chip(example.chip) for example in sim_few.examples]
    np.testing.assert_array_equal(sample_inputs(sim_few, preprocessor), serving_inputs)


def test_centring_leaves_only_the_residual_shift(sim_few):
    shift_1, shift_9, shift_10 = (
        sample_inputs(sim_few, CENTRING_PREPROCESSOR, shift=n) for n in (1, 9, 10)
    )
    np.testing.assert_array_equal(shift_1, shift_9)
    assert not np.array_equal(shift_1, shift_10)
    assert not np.array_equal(shift_1, sample_inputs(sim_few, CENTRING_PREPROCESSOR))


@pytest.mark.parametrize(
    ("name", "preprocessor"),
    [
        (name, preprocessor)
        for name, preprocessor in product(Augmentation.__struct_fields__, PREPROCESSORS)
        if (name, preprocessor) != ("interference", ImagePreprocessor())  # Images have no phase.
    ],
)
def test_augmented_inputs_differ_but_remain_correlated(name, preprocessor, sim_few):
    # Defocus requires complex pixels.
    preprocessor = msgspec.structs.replace(preprocessor, trained_on="complex")
    original = sample_inputs(sim_few, preprocessor)
    augmented = sample_inputs(sim_few, preprocessor, **{name: 5 if name == "turn_deg" else 1})
    assert augmented.dtype == np.float32
    assert 0.1 < np.corrcoef(original.ravel(), augmented.ravel())[0, 1] < 0.9999


def test_only_the_marked_chips_become_outliers(sim_few):
    augmenter = Augmenter(sim_few.examples, CENTRING_PREPROCESSOR, Augmentation(outliers=0.5))
    rng = np.random.default_rng(0)
    is_outlier = augmenter.sample_outlier_mask(rng)
    inputs = np.array(augmenter.sample_inputs(rng, is_outlier))
    is_changed = (inputs != sample_inputs(sim_few, CENTRING_PREPROCESSOR)).any(axis=(1, 2, 3))
    assert 0 < is_outlier.sum() < len(is_outlier)
    np.testing.assert_array_equal(is_changed, is_outlier)


def test_depression_mostly_shortens_the_shadow(sim_few):
    def count_dark_far_pixels(**settings):
        return np.sum(sample_inputs(sim_few, CENTRING_PREPROCESSOR, **settings)[:, 0, :20] < -1)

    assert count_dark_far_pixels(depression=1) < 0.85 * count_dark_far_pixels()
