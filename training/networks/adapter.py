"""Adapts torchvision and timm backbones to the `Network` interface and to single-channel input."""

from typing import override

from torch import Tensor, nn

from rangeline.shared.errors import InvalidInputError
from rangeline.training.networks.base import Network


class BackboneClassifier(Network):
    """A linear head on a `body` whose output has shape (batch, `feature_count`)."""

    def __init__(
        self, body: nn.Module, feature_count: int, class_count: int, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.body = body
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(feature_count, class_count))

    @override
    def extract_features(self, inputs: Tensor) -> Tensor:
        features: Tensor = self.body(inputs)
        return features


def add_global_pooling(*layers: nn.Module) -> nn.Sequential:
    """Return `layers` followed by global average pooling to shape (batch, channel)."""
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def convert_to_single_channel(network: nn.Module) -> None:
    """Reduce the first convolution of `network` to one input channel, in place.

    The remaining weights retain the library's initialisation.
    """
    convolution = next(module for module in network.modules() if isinstance(module, nn.Conv2d))
    convolution.in_channels = 1
    convolution.weight = nn.Parameter(convolution.weight.detach()[:, :1].clone())


def require_min_input_size(input_shape: tuple[int, ...], min_size: int) -> None:
    """Reject an `input_shape` (channel, rows, columns) with a side below `min_size` pixels.

    Unpadded pooling would reduce a smaller input to an empty feature map.
    """
    if min(input_shape[1:]) < min_size:
        raise InvalidInputError(
            f"the input is {input_shape[1]}×{input_shape[2]} pixels, but this network needs at "
            f"least {min_size} along each axis. Increase `rows` and `columns` under [front_end]."
        )
