"""torchvision's SqueezeNet 1.0, with optional skip connections around its Fire modules."""

from torch import Tensor, nn
from torchvision.models.squeezenet import Fire, SqueezeNet

from rangeline.shared.preprocessing import ImagePreprocessor
from rangeline.training.architectures.cnn_settings import SqueezeNetSettings
from rangeline.training.networks.adapter import (
    BackboneClassifier,
    add_global_pooling,
    convert_to_single_channel,
    require_min_input_size,
)


class ResidualFire(nn.Module):
    def __init__(self, fire: nn.Module) -> None:
        super().__init__()
        self.fire = fire

    def forward(self, feature_maps: Tensor) -> Tensor:
        residual: Tensor = self.fire(feature_maps)
        return feature_maps + residual


def build_squeezenet(
    settings: SqueezeNetSettings, preprocessor: ImagePreprocessor, class_count: int
) -> BackboneClassifier:
    require_min_input_size(preprocessor.input_shape, 21)
    backbone = SqueezeNet("1_0")
    convert_to_single_channel(backbone)
    layers = [
        ResidualFire(layer) if settings.residual and _is_channel_preserving_fire(layer) else layer
        for layer in backbone.features
    ]
    # The original applies a ReLU to the class scores, so a class's unit can die permanently.
    # A linear head on the pooled features has the same parameters and no ReLU.
    return BackboneClassifier(add_global_pooling(*layers), 512, class_count)


def _is_channel_preserving_fire(layer: nn.Module) -> bool:
    return isinstance(layer, Fire) and layer.inplanes == 2 * layer.expand1x1.out_channels
