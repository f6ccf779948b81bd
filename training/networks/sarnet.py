"""A plain convolutional network, sized for chips and for a CPU."""

import math
from itertools import pairwise
from typing import Final, override

from torch import Tensor, nn

from rangeline.shared.preprocessing import ImagePreprocessor
from rangeline.training.architectures import SarnetSettings
from rangeline.training.networks.base import Network

_MAX_FEATURE_MAP_SIZE: Final = 4
"""Maximum height and width of the feature maps that the in-distribution score compares."""


class Sarnet(Network):
    def __init__(
        self, settings: SarnetSettings, preprocessor: ImagePreprocessor, class_count: int
    ) -> None:
        super().__init__()
        first_channels, last_channels = settings.channels[0], settings.channels[-1]
        layers = _build_convolution_block(
            preprocessor.input_shape[0], first_channels, kernel_size=5, stride=2
        )
        for in_channels, out_channels in pairwise(settings.channels):
            convolution, *norm_and_activation = _build_convolution_block(in_channels, out_channels)
            # Pooling before batch normalisation quarters the values to normalise.
            layers += [convolution, nn.MaxPool2d(2, ceil_mode=True), *norm_and_activation]
        self.body = nn.Sequential(*layers)
        self.neck = nn.Sequential(
            *_build_convolution_block(last_channels, last_channels),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
        )
        self.head = nn.Linear(last_channels, class_count)
        max_unpooled_input_size = _MAX_FEATURE_MAP_SIZE * 2 ** len(settings.channels)
        pool_size = (
            math.ceil(preprocessor.rows / max_unpooled_input_size),
            math.ceil(preprocessor.columns / max_unpooled_input_size),
        )
        self.coarsen = (
            nn.AvgPool2d(pool_size, ceil_mode=True) if max(pool_size) > 1 else nn.Identity()
        )

    @override
    def extract_features(self, inputs: Tensor) -> Tensor:
        features: Tensor = self.neck(self.body(inputs))
        return features

    @override
    def compute_outputs(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits and the flattened feature maps that precede the last convolution.

        The last layer retains only what separates the training classes, so out-of-distribution
        samples are easier to detect before it. The maps are not pooled globally, because the
        positions of a vehicle's parts are as informative as their presence.
        """
        feature_maps = self.body(inputs)
        return self.head(self.neck(feature_maps)), self.coarsen(feature_maps).flatten(1)


def _build_convolution_block(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1
) -> list[nn.Module]:
    """Return a padded convolution, batch normalisation and a ReLU."""
    return [
        nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, bias=False
        ),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    ]
