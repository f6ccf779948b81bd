"""Conversion of chips to network inputs, shared by training, evaluation and serving."""

from rangeline.shared.preprocessing.centring import crop_centre
from rangeline.shared.preprocessing.image import ImagePreprocessor
from rangeline.shared.preprocessing.profiles import ProfilePreprocessor, get_uniform_indices

type Preprocessor = ProfilePreprocessor | ImagePreprocessor

__all__ = [
    "ImagePreprocessor",
    "Preprocessor",
    "ProfilePreprocessor",
    "crop_centre",
    "get_uniform_indices",
]
