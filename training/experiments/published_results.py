"""Results published by Wang et al. Accuracies are in percent, on ten classes.

Each pair has the accuracy on the standard test set, then with the variant vehicles added.
"""

from collections.abc import Mapping
from typing import Final

type _Series = tuple[float, ...]

ACCURACY_BY_ARCHITECTURE: Final[Mapping[str, tuple[float, float]]] = {
    "lstm": (94.48, 94.11),
    "gru": (96.17, 92.03),
    "1d-cnn": (99.25, 97.35),
    "tcn": (97.94, 96.78),
    "gmlp": (82.77, 64.22),
    "xcm": (98.90, 98.25),
    "transformer": (99.32, 98.31),
    "rlat-paper": (99.86, 99.73),
}
"""Tables 2 and 3."""

MEGA_MACS: Final[Mapping[str, float]] = {
    "lstm": 17.07,
    "gru": 12.80,
    "1d-cnn": 88.52,
    "tcn": 25.19,
    "gmlp": 20.51,
    "xcm": 53.13,
    "transformer": 77.76,
    "rlat-paper": 2.56,
}
"""Table 4: millions of multiply-accumulate operations per inference."""

SEQUENCE_LENGTHS: Final = (1, 2, 4, 8, 16)
ACCURACY_BY_LENGTH: Final[Mapping[str, tuple[_Series, _Series]]] = {
    "lstm": ((58.83, 77.30, 86.76, 90.63, 92.82), (55.69, 71.40, 82.26, 88.68, 89.74)),
    "gru": ((64.00, 78.51, 87.07, 91.78, 95.14), (57.59, 72.97, 83.90, 91.31, 92.96)),
    "1d-cnn": ((65.52, 77.26, 86.44, 92.65, 96.51), (61.39, 71.75, 80.81, 88.66, 93.81)),
    "tcn": ((68.30, 82.54, 88.85, 92.47, 95.19), (62.37, 76.64, 84.78, 90.87, 94.23)),
    "gmlp": ((68.71, 66.71, 72.86, 85.00, 89.83), (63.58, 65.96, 68.87, 76.01, 79.34)),
    "xcm": ((67.63, 82.59, 88.47, 89.14, 96.64), (62.52, 76.99, 82.90, 88.73, 93.51)),
    "transformer": ((69.51, 83.06, 91.14, 94.70, 97.58), (65.54, 77.44, 86.02, 91.01, 95.02)),
    "rlat-paper": ((69.21, 84.28, 92.37, 95.07, 98.42), (64.40, 77.15, 86.55, 91.98, 95.90)),
}
"""Table 5, with one value for each of `SEQUENCE_LENGTHS`."""

TRAINING_PERCENTAGES: Final = (1, 2, 5, 10, 50, 90)
ACCURACY_BY_PERCENTAGE: Final[Mapping[str, tuple[_Series, _Series]]] = {
    "lstm": (
        (56.54, 60.00, 63.05, 91.31, 93.87, 94.25),
        (45.96, 50.33, 57.78, 87.12, 93.20, 94.05),
    ),
    "gru": ((60.03, 61.51, 62.18, 82.77, 93.57, 94.86), (49.35, 52.62, 53.46, 77.53, 90.32, 91.20)),
    "1d-cnn": (
        (93.41, 96.80, 97.40, 98.48, 98.94, 99.25),
        (90.94, 96.07, 96.36, 96.56, 97.14, 97.34),
    ),
    "tcn": ((87.95, 90.59, 95.63, 96.01, 96.33, 97.50), (86.23, 89.06, 94.96, 95.50, 95.82, 96.01)),
    "gmlp": (
        (19.65, 23.05, 37.39, 51.26, 75.43, 77.45),
        (17.61, 20.54, 35.53, 48.40, 60.98, 63.06),
    ),
    "xcm": ((88.03, 92.72, 96.00, 98.89, 98.78, 98.87), (87.37, 92.00, 94.67, 96.60, 97.45, 97.64)),
    "transformer": (
        (80.42, 92.14, 95.59, 95.61, 98.36, 98.65),
        (75.21, 89.88, 93.97, 94.08, 96.66, 97.81),
    ),
    "rlat-paper": (
        (95.83, 99.31, 99.39, 99.42, 99.72, 99.79),
        (93.36, 97.28, 98.89, 98.99, 99.45, 99.71),
    ),
}
"""Table 6, with one value for each of `TRAINING_PERCENTAGES`."""

ACCURACY_BY_POSITION_ENCODING: Final[Mapping[str, tuple[float, float]]] = {
    "t5": (99.64, 98.39),
    "xlnet": (99.67, 98.05),
    "deberta": (99.74, 98.05),
    "lape": (99.39, 98.50),
    "rope": (99.86, 99.73),
}
"""Table 7."""
