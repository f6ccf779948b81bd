"""ResNet and its wide, grouped and squeeze-and-excitation variants, built from timm's blocks."""

from functools import partial
from typing import Any

import timm
from timm.layers.squeeze_excite import SEModule
from timm.models.resnet import BasicBlock, Bottleneck, downsample_conv
from torch import nn

from rangeline.shared.preprocessing import ImagePreprocessor
from rangeline.training.architectures.cnn_settings import ResNetSettings, SeNetSettings
from rangeline.training.networks.adapter import BackboneClassifier, add_global_pooling


def build_resnet(
    settings: ResNetSettings, _: ImagePreprocessor, class_count: int
) -> BackboneClassifier:
    is_basic = settings.block == "basic"
    stem_channels = channels = 64 * settings.width if is_basic else 64
    layers: list[nn.Module] = [
        nn.Conv2d(1, stem_channels, 7, stride=2, padding=3, bias=False),
        nn.BatchNorm2d(stem_channels),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, stride=2, padding=1),
    ]
    for stage, block_count in enumerate(settings.blocks):
        planes = stem_channels * 2**stage
        out_channels = planes if is_basic else planes * Bottleneck.expansion
        for block_index in range(block_count):
            stride = 2 if stage and not block_index else 1
            shortcut = None
            if channels != out_channels:
                shortcut = downsample_conv(channels, out_channels, kernel_size=1, stride=stride)
            layers.append(_build_residual_block(settings, channels, planes, stride, shortcut))
            channels = out_channels
    return BackboneClassifier(add_global_pooling(*layers), channels, class_count)


def build_senet154(
    settings: SeNetSettings, _: ImagePreprocessor, class_count: int
) -> BackboneClassifier:
    body = timm.create_model("senet154", layers=settings.blocks, in_chans=1, num_classes=0)
    return BackboneClassifier(body, 2048, class_count)


def _build_residual_block(
    settings: ResNetSettings, channels: int, planes: int, stride: int, shortcut: nn.Module | None
) -> nn.Module:
    """Build a basic or bottleneck block with `channels` inputs and the base width `planes`."""
    squeeze_excite = partial(SEModule, rd_ratio=1 / settings.squeeze_ratio, rd_divisor=1)
    attention = squeeze_excite if settings.squeeze_excite else None
    block_options: dict[str, Any] = {"downsample": shortcut, "attn_layer": attention}
    block: BasicBlock | Bottleneck
    if settings.block == "basic":
        block = BasicBlock(channels, planes, stride, **block_options)
        # timm's basic block does not support grouped convolutions.
        block.conv1 = nn.Conv2d(channels, planes, 3, stride, 1, groups=settings.groups, bias=False)
    else:
        group_width = 64 * settings.width // settings.groups
        block = Bottleneck(
            channels,
            planes,
            stride,
            cardinality=settings.groups,
            base_width=group_width,
            **block_options,
        )
    # With a zero residual branch at initialisation, a deep network trains like a shallow one.
    block.zero_init_last()
    return block
