"""Networks of depthwise convolutions: MobileNet, MnasNet, EfficientNet and ShuffleNet."""

from typing import cast

import timm
import torchvision
from timm.models.efficientnet import _gen_efficientnet, _gen_mnasnet_a1
from torch import nn
from torchvision.models.mobilenetv2 import InvertedResidual, MobileNetV2
from torchvision.ops import SqueezeExcitation

from rangeline.shared.preprocessing import ImagePreprocessor
from rangeline.training.architectures.cnn_settings import (
    EfficientNetSettings,
    MnasNetSettings,
    MobileNetV2Settings,
    MobileNetV3Settings,
    ShuffleNetSettings,
)
from rangeline.training.networks.adapter import (
    BackboneClassifier,
    add_global_pooling,
    convert_to_single_channel,
)

_DROPOUT = 0.2
_SQUEEZE_RATIO = 16


def build_mobilenet_v2(
    settings: MobileNetV2Settings, _: ImagePreprocessor, class_count: int
) -> BackboneClassifier:
    backbone = MobileNetV2(width_mult=settings.width)
    convert_to_single_channel(backbone)
    for block in backbone.features:
        if settings.squeeze_excite and isinstance(block, InvertedResidual):
            squeeze_channels = max(block.out_channels // _SQUEEZE_RATIO, 1)
            block.conv.append(SqueezeExcitation(block.out_channels, squeeze_channels))
    return BackboneClassifier(
        add_global_pooling(backbone.features), backbone.last_channel, class_count, _DROPOUT
    )


def build_mobilenet_v3(
    settings: MobileNetV3Settings, _: ImagePreprocessor, class_count: int
) -> BackboneClassifier:
    body = timm.create_model(f"mobilenetv3_{settings.size}_100", in_chans=1, num_classes=0)
    return BackboneClassifier(body, cast(int, body.head_hidden_size), class_count, _DROPOUT)


def build_mnasnet_a1(
    settings: MnasNetSettings, _: ImagePreprocessor, class_count: int
) -> BackboneClassifier:
    # timm registers only a few widths, but its generator functions accept any multiplier.
    body = _gen_mnasnet_a1("semnasnet_100", settings.width, in_chans=1, num_classes=0)
    return BackboneClassifier(body, body.num_features, class_count, _DROPOUT)


def build_efficientnet(
    settings: EfficientNetSettings, _: ImagePreprocessor, class_count: int
) -> BackboneClassifier:
    body = _gen_efficientnet(
        "efficientnet_b0",
        channel_multiplier=settings.width,
        depth_multiplier=settings.depth,
        drop_path_rate=0.2,
        in_chans=1,
        num_classes=0,
    )
    return BackboneClassifier(body, body.num_features, class_count, settings.dropout)


def build_shufflenet_v2(
    settings: ShuffleNetSettings, _: ImagePreprocessor, class_count: int
) -> BackboneClassifier:
    width_suffix = settings.width.removesuffix("x").replace(".", "_")
    body = torchvision.models.get_model(f"shufflenet_v2_x{width_suffix}")
    convert_to_single_channel(body)
    feature_count, body.fc = body.fc.in_features, nn.Identity()
    return BackboneClassifier(body, feature_count, class_count)
