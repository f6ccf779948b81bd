"""Hyperparameters of the image networks.

For VGG, ResNet and EfficientNet, each constraint is the range in Melzer et al.'s Table 2, with its
step under `extra`, so a search can derive its space from the record. The input resolution in that
table corresponds to the preprocessor's `rows` and `columns`.
"""

from typing import Annotated, Literal

from msgspec import Meta

from rangeline.shared.schema import Record

_Convolutions = Annotated[int, Meta(ge=0, le=10)]
_Blocks = Annotated[int, Meta(ge=1, le=36)]
_Multiplier = Annotated[float, Meta(ge=0.1, le=4.0)]


class FixedSettings(Record, frozen=True, kw_only=True):
    """The settings of a network that has no hyperparameters."""


class VggSettings(Record, frozen=True, kw_only=True):
    convolutions: tuple[_Convolutions, _Convolutions, _Convolutions, _Convolutions, _Convolutions]
    """Layer count of the stages with 64, 128, 256, 512 and 512 filters.

    Zero omits a stage and its pooling layer.
    """
    width: Annotated[int, Meta(ge=1, le=4)] = 1
    batch_norm: bool = True
    dropout: Annotated[float, Meta(ge=0, le=0.5, extra={"step": 0.1})] = 0.5
    hidden_units: Literal[128, 256, 512, 1024, 2048, 4096, 8192] = 4096
    pool_size: Annotated[int, Meta(ge=1, le=10)] = 7
    """Output size, along each axis, of the adaptive average pooling of the last feature map."""


class ResNetSettings(Record, frozen=True, kw_only=True):
    blocks: tuple[_Blocks, _Blocks, _Blocks, _Blocks]
    """Residual block count of stages 2 to 5."""
    block: Literal["basic", "bottleneck"] = "basic"
    width: Annotated[int, Meta(ge=1, le=5)] = 1
    """Channel multiplier for every layer of a basic network, or the inner layers of bottlenecks."""
    groups: Literal[1, 4, 8, 16, 32, 64] = 1
    """Group count of each block's first 3×3 convolution. It does not change the channel count."""
    squeeze_excite: bool = False
    squeeze_ratio: Literal[4, 8, 16] = 16


class SeNetSettings(Record, frozen=True, kw_only=True):
    blocks: tuple[_Blocks, _Blocks, _Blocks, _Blocks] = (3, 8, 36, 3)


class EfficientNetSettings(Record, frozen=True, kw_only=True):
    depth: Annotated[float, Meta(ge=0.1, le=4.0, extra={"step": 0.1})] = 1.0
    width: Annotated[float, Meta(ge=0.1, le=2.2, extra={"step": 0.1})] = 1.0
    dropout: Annotated[float, Meta(ge=0, le=0.6, extra={"step": 0.01})] = 0.2


class DenseNetSettings(Record, frozen=True, kw_only=True):
    layers: Annotated[
        tuple[Annotated[int, Meta(ge=1, le=128)], ...], Meta(min_length=1, max_length=4)
    ]
    """Layer count of each dense block."""
    growth: Annotated[int, Meta(ge=1, le=64)] = 32


class MobileNetV2Settings(Record, frozen=True, kw_only=True):
    width: _Multiplier = 1.0
    squeeze_excite: bool = False


class MobileNetV3Settings(Record, frozen=True, kw_only=True):
    size: Literal["small", "large"]


class MnasNetSettings(Record, frozen=True, kw_only=True):
    width: _Multiplier = 1.0


class ShuffleNetSettings(Record, frozen=True, kw_only=True):
    width: Literal["0.5x", "1.0x", "1.5x", "2.0x"]


class SqueezeNetSettings(Record, frozen=True, kw_only=True):
    residual: bool = False
