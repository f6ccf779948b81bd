"""The accuracies in Melzer et al.'s Table 3, in percent."""

from collections.abc import Mapping
from typing import Final, NamedTuple


class PublishedAccuracy(NamedTuple):
    hand_tuned: float | None
    searched: float | None
    """The accuracy after a hyperparameter search with Optuna."""


_TABLE_ROWS: Final[Mapping[str, tuple[float | None, ...]]] = {
    "alexnet": (89.64, 94.10, 77.17, 82.60),
    "vgg11": (94.77, 99.54, 82.82, 95.54),
    "vgg13": (97.59, 99.74, 78.95, 94.05),
    "vgg16": (98.31, 99.64, 79.25, 93.61),
    "vgg19": (96.92, 99.80, 85.57, 90.33),
    "vgg-has": (None, None, None, 96.88),
    "resnet18": (98.82, 99.59, 86.98, 92.49),
    "resnet34": (97.44, 99.13, 90.70, 92.27),
    "resnet50": (96.10, 98.67, 86.54, 89.52),
    "resnet101": (94.72, None, 72.93, 88.77),
    "resnet152": (97.80, None, 73.82, 91.45),
    "wide-resnet18": (98.10, None, 89.00, 93.61),
    "wide-resnet34": (98.00, None, 79.77, None),
    "wide-resnet50": (95.54, None, 77.02, None),
    "wide-resnet101": (96.00, None, 78.73, None),
    "se-resnet18": (97.49, None, 80.00, 91.67),
    "se-resnet34": (96.87, None, 79.18, 89.44),
    "resnet-has": (None, None, None, 94.05),
    "resnext50-32": (95.80, None, 68.02, 91.52),
    "resnext101-32": (94.87, None, 78.51, 89.29),
    "resnext101-64": (94.82, None, 74.12, 91.30),
    "densenet-l40-k12": (94.21, None, 44.16, None),
    "densenet-l100-k24": (75.38, None, 59.48, None),
    "densenet121": (96.41, None, 74.49, 90.11),
    "densenet169": (90.46, None, 71.97, 90.63),
    "densenet201": (88.10, None, 76.80, None),
    "densenet264": (90.67, None, 81.85, None),
    "mobilenet-v2": (95.69, 99.03, 83.19, 88.48),
    "mobilenet-v2-1.4x": (92.31, 98.51, 77.24, 89.74),
    "se-mobilenet-v2": (96.26, None, 60.96, 90.78),
    "se-mobilenet-v2-1.4x": (97.23, None, 51.67, None),
    "mobilenet-v3-small": (95.64, 99.03, 84.60, 83.64),
    "mobilenet-v3-large": (95.54, 99.33, 84.90, 83.20),
    "squeezenet": (89.69, 97.64, 61.04, 79.55),
    "residual-squeezenet": (50.26, 97.80, 19.85, 81.19),
    "senet154": (98.26, None, 17.17, 91.97),
    "efficientnet-b0": (97.28, 99.95, 80.07, 90.71),
    "efficientnet-b1": (95.85, 99.95, 77.32, 89.74),
    "efficientnet-b2": (95.49, 99.95, 67.50, None),
    "efficientnet-b3": (92.31, None, 69.29, None),
    "efficientnet-b4": (91.44, None, 78.28, None),
    "efficientnet-b5": (89.64, None, 49.07, None),
    "efficientnet-b6": (96.56, None, 62.00, None),
    "efficientnet-b7": (97.13, None, 71.38, None),
    "efficientnet-has": (None, None, None, 91.97),
    "shufflenet-v2-0.5x": (96.41, 98.62, 87.28, 91.38),
    "shufflenet-v2-1.0x": (96.67, 99.03, 81.26, 90.33),
    "shufflenet-v2-1.5x": (95.33, 99.64, 87.36, 89.00),
    "shufflenet-v2-2.0x": (96.87, 99.08, 86.32, 89.96),
    "mnasnet-a1-0.35x": (95.28, 99.08, 76.28, 88.77),
    "mnasnet-a1-0.5x": (97.69, 99.33, 80.89, 88.03),
    "mnasnet-a1-1.0x": (96.05, 99.18, 82.37, 88.03),
    "mnasnet-a1-1.4x": (95.69, 99.13, 81.33, 87.51),
}
"""The columns are MSTAR hand-tuned, MSTAR searched, SAMPLE hand-tuned and SAMPLE searched."""

PAPER_ACCURACY: Final[Mapping[str, Mapping[str, PublishedAccuracy]]] = {
    dataset_name: {
        name: PublishedAccuracy(*row[first_column : first_column + 2])
        for name, row in _TABLE_ROWS.items()
        if any(row[first_column : first_column + 2])
    }
    for dataset_name, first_column in (("MSTAR", 0), ("SAMPLE", 2))
}
"""Accuracies by dataset name and architecture name. Entries without any value are omitted."""
