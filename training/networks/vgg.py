"""VGG with configurable sizes, and AlexNet: convolutions followed by two wide dense layers."""

import torch
from torch import Tensor, nn
from torchvision.models import AlexNet

from rangeline.shared.preprocessing import ImagePreprocessor
from rangeline.training.architectures.cnn_settings import FixedSettings, VggSettings
from rangeline.training.networks.adapter import (
    BackboneClassifier,
    convert_to_single_channel,
    require_min_input_size,
)

_STAGE_FILTERS = (64, 128, 256, 512, 512)
_ALEXNET_MIN_INPUT_SIZE = 63


class GridPool(nn.Module):
    """Adaptive average pooling from `rows` × `columns` to `size` × `size`.

    ONNX has no adaptive pooling, so it is implemented as a matrix product along each axis.
    """

    over_rows: Tensor
    over_columns: Tensor

    def __init__(self, rows: int, columns: int, size: int) -> None:
        super().__init__()
        pool = nn.AdaptiveAvgPool1d(size)
        self.register_buffer("over_rows", pool(torch.eye(rows)).T.contiguous(), persistent=False)
        self.register_buffer("over_columns", pool(torch.eye(columns)), persistent=False)

    def forward(self, feature_maps: Tensor) -> Tensor:
        return self.over_rows @ feature_maps @ self.over_columns


def build_vgg(
    settings: VggSettings, preprocessor: ImagePreprocessor, class_count: int
) -> BackboneClassifier:
    channels, rows, columns = preprocessor.input_shape
    body = nn.Sequential()
    for filters, convolution_count in zip(_STAGE_FILTERS, settings.convolutions, strict=True):
        for _ in range(convolution_count):
            convolution = nn.Conv2d(channels, filters * settings.width, 3, padding=1)
            nn.init.kaiming_normal_(convolution.weight)
            channels = convolution.out_channels
            norm = nn.BatchNorm2d(channels) if settings.batch_norm else nn.Identity()
            body.extend([convolution, norm, nn.ReLU(inplace=True)])
        if convolution_count and min(rows, columns) > 1:
            body.append(nn.MaxPool2d(2))
            rows, columns = rows // 2, columns // 2
    body.extend(
        [
            GridPool(rows, columns, settings.pool_size),
            nn.Flatten(),
            nn.Linear(channels * settings.pool_size**2, settings.hidden_units),
            nn.ReLU(inplace=True),
            nn.Dropout(settings.dropout),
            nn.Linear(settings.hidden_units, settings.hidden_units),
            nn.ReLU(inplace=True),
        ]
    )
    return BackboneClassifier(body, settings.hidden_units, class_count, settings.dropout)


def build_alexnet(
    _: FixedSettings, preprocessor: ImagePreprocessor, class_count: int
) -> BackboneClassifier:
    require_min_input_size(preprocessor.input_shape, _ALEXNET_MIN_INPUT_SIZE)
    backbone = AlexNet()
    convert_to_single_channel(backbone)
    rows, columns = (
        (size - _ALEXNET_MIN_INPUT_SIZE) // 32 + 1 for size in preprocessor.input_shape[1:]
    )
    *hidden_layers, output_layer = backbone.classifier
    body = nn.Sequential(
        backbone.features, GridPool(rows, columns, 6), nn.Flatten(), *hidden_layers
    )
    return BackboneClassifier(body, output_layer.in_features, class_count)
