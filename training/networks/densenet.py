"""torchvision's DenseNet, with one to four dense blocks."""

from torch import nn
from torchvision.models import DenseNet

from rangeline.shared.preprocessing import ImagePreprocessor
from rangeline.training.architectures.cnn_settings import DenseNetSettings
from rangeline.training.networks.adapter import (
    BackboneClassifier,
    add_global_pooling,
    convert_to_single_channel,
    require_min_input_size,
)


def build_densenet(
    settings: DenseNetSettings, preprocessor: ImagePreprocessor, class_count: int
) -> BackboneClassifier:
    """Build a single-channel DenseNet. Raise if the input is too small for its pooling stages."""
    require_min_input_size(preprocessor.input_shape, 4 * 2 ** (len(settings.layers) - 1) - 3)
    backbone = DenseNet(settings.growth, settings.layers, num_init_features=2 * settings.growth)
    convert_to_single_channel(backbone)
    body = add_global_pooling(backbone.features, nn.ReLU(inplace=True))
    return BackboneClassifier(body, backbone.classifier.in_features, class_count)
