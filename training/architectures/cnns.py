"""The 53 image networks of Melzer et al.'s Table 3, in its order and with its parameter counts."""

from collections.abc import Mapping
from functools import partial
from typing import Final

from msgspec.structs import replace

from rangeline.shared.preprocessing import ImagePreprocessor
from rangeline.shared.schema import Record
from rangeline.training.architectures.architecture import Architecture
from rangeline.training.architectures.builders import BuilderId
from rangeline.training.architectures.cnn_settings import (
    DenseNetSettings,
    EfficientNetSettings,
    FixedSettings,
    MnasNetSettings,
    MobileNetV2Settings,
    MobileNetV3Settings,
    ResNetSettings,
    SeNetSettings,
    ShuffleNetSettings,
    SqueezeNetSettings,
    VggSettings,
)
from rangeline.training.recipes import Augmentation, Recipe

_BATCH_NORM_RECIPE: Final = Recipe(
    epochs=30,
    learning_rate=1e-3,
    weight_decay=0.05,
    optimizer="adamw",
    warmup=0.1,
    augmentation=Augmentation(shift=4, clutter=0.5, fading=0.1),
    refit=0.2,
    mixed_precision=True,
)
_DEPTHWISE_RECIPE: Final = replace(
    _BATCH_NORM_RECIPE, epochs=60, learning_rate=1e-2, mixed_precision=False
)
"""Depthwise networks need a higher learning rate, and take twice the CPU time in bfloat16."""
_SQUEEZENET_RECIPE: Final = replace(_BATCH_NORM_RECIPE, learning_rate=3e-4)
_DENSE_LAYER_RECIPE: Final = replace(_BATCH_NORM_RECIPE, learning_rate=1e-4)
"""For dense layers without batch normalisation, whose ReLUs die at a higher learning rate."""

_FAMILIES: Final[Mapping[str, tuple[BuilderId, Recipe]]] = {
    "alexnet": (BuilderId.ALEXNET, _DENSE_LAYER_RECIPE),
    "vgg": (BuilderId.VGG, _DENSE_LAYER_RECIPE),
    "resnet": (BuilderId.RESNET, _BATCH_NORM_RECIPE),
    "wide-resnet": (BuilderId.RESNET, _BATCH_NORM_RECIPE),
    "se-resnet": (BuilderId.RESNET, _BATCH_NORM_RECIPE),
    "resnext": (BuilderId.RESNET, _BATCH_NORM_RECIPE),
    "densenet": (BuilderId.DENSENET, _BATCH_NORM_RECIPE),
    "mobilenet-v2": (BuilderId.MOBILENET_V2, _DEPTHWISE_RECIPE),
    "mobilenet-v3": (BuilderId.MOBILENET_V3, _DEPTHWISE_RECIPE),
    "squeezenet": (BuilderId.SQUEEZENET, _SQUEEZENET_RECIPE),
    "senet": (BuilderId.SENET154, _BATCH_NORM_RECIPE),
    "efficientnet": (BuilderId.EFFICIENTNET, _DEPTHWISE_RECIPE),
    "shufflenet-v2": (BuilderId.SHUFFLENET_V2, _DEPTHWISE_RECIPE),
    "mnasnet-a1": (BuilderId.MNASNET_A1, _DEPTHWISE_RECIPE),
}


def _define_cnn(
    name: str, family: str, settings: Record, paper_parameters: int, input_size: int = 64
) -> Architecture:
    """Return an architecture of `family` whose input is a square of `input_size` pixels.

    The default of 64 pixels contains any MSTAR vehicle, at a quarter of a full chip's cost.
    """
    builder, recipe = _FAMILIES[family]
    return Architecture(
        name=name,
        family=family,
        builder=builder,
        settings=settings,
        preprocessor=ImagePreprocessor(rows=input_size, columns=input_size),
        recipe=recipe,
        paper_parameters=paper_parameters,
    )


def _scale_efficientnet(depth: float, width: float, dropout: float) -> EfficientNetSettings:
    """Return the settings of EfficientNet-B0 with these depth and width multipliers."""
    return EfficientNetSettings(depth=depth, width=width, dropout=dropout)


_resnet18 = partial(ResNetSettings, blocks=(2, 2, 2, 2))
_resnet34 = partial(ResNetSettings, blocks=(3, 4, 6, 3))
_resnet50 = partial(ResNetSettings, blocks=(3, 4, 6, 3), block="bottleneck")
_resnet101 = partial(ResNetSettings, blocks=(3, 4, 23, 3), block="bottleneck")
_resnet152 = partial(ResNetSettings, blocks=(3, 8, 36, 3), block="bottleneck")
_se_mobilenet = partial(MobileNetV2Settings, squeeze_excite=True)
_VGG_HAS: Final = VggSettings(
    convolutions=(0, 1, 1, 6, 6), width=4, dropout=0.0, hidden_units=1024, pool_size=1
)
_RESNET_HAS: Final = ResNetSettings(blocks=(10, 9, 27, 1), width=4, groups=64)

CNNS: Final = (
    # AlexNet's strides would reduce a 64-pixel input to a 1×1 feature map.
    _define_cnn("alexnet", "alexnet", FixedSettings(), 58_299_082, input_size=96),
    _define_cnn("vgg11", "vgg", VggSettings(convolutions=(1, 1, 2, 2, 2)), 128_811_658),
    _define_cnn("vgg13", "vgg", VggSettings(convolutions=(2, 2, 2, 2, 2)), 128_996_554),
    _define_cnn("vgg16", "vgg", VggSettings(convolutions=(2, 2, 3, 3, 3)), 134_308_810),
    _define_cnn("vgg19", "vgg", VggSettings(convolutions=(2, 2, 4, 4, 4)), 139_621_066),
    _define_cnn("vgg-has", "vgg", _VGG_HAS, 442_070_026),
    _define_cnn("resnet18", "resnet", _resnet18(), 11_178_378),
    _define_cnn("resnet34", "resnet", _resnet34(), 21_290_250),
    _define_cnn("resnet50", "resnet", _resnet50(), 23_541_130),
    _define_cnn("resnet101", "resnet", _resnet101(), 42_559_370),
    _define_cnn("resnet152", "resnet", _resnet152(), 58_226_058),
    _define_cnn("wide-resnet18", "wide-resnet", _resnet18(width=5), 279_041_930),
    _define_cnn("wide-resnet34", "wide-resnet", _resnet34(width=5), 531_616_010),
    _define_cnn("wide-resnet50", "wide-resnet", _resnet50(width=2), 66_874_890),
    _define_cnn("wide-resnet101", "wide-resnet", _resnet101(width=2), 124_913_162),
    _define_cnn("se-resnet18", "se-resnet", _resnet18(squeeze_excite=True), 11_267_458),
    _define_cnn("se-resnet34", "se-resnet", _resnet34(squeeze_excite=True), 21_451_446),
    _define_cnn("resnet-has", "resnet", _RESNET_HAS, 327_303_690),
    _define_cnn("resnext50-32", "resnext", _resnet50(groups=32), 12_577_546),
    _define_cnn("resnext101-32", "resnext", _resnet101(groups=32), 21_882_122),
    _define_cnn("resnext101-64", "resnext", _resnet101(groups=64), 21_548_618),
    _define_cnn("densenet-l40-k12", "densenet", DenseNetSettings(layers=(40,), growth=12), 862_150),
    _define_cnn(
        "densenet-l100-k24", "densenet", DenseNetSettings(layers=(100,), growth=24), 17_237_266
    ),
    _define_cnn("densenet121", "densenet", DenseNetSettings(layers=(6, 12, 24, 16)), 7_488_778),
    _define_cnn("densenet169", "densenet", DenseNetSettings(layers=(6, 12, 32, 32)), 13_887_690),
    _define_cnn("densenet201", "densenet", DenseNetSettings(layers=(6, 12, 48, 32)), 19_959_370),
    _define_cnn("densenet264", "densenet", DenseNetSettings(layers=(6, 12, 64, 48)), 34_294_986),
    _define_cnn("mobilenet-v2", "mobilenet-v2", MobileNetV2Settings(), 5_531_082),
    _define_cnn("mobilenet-v2-1.4x", "mobilenet-v2", MobileNetV2Settings(width=1.4), 10_755_092),
    _define_cnn("se-mobilenet-v2", "mobilenet-v2", _se_mobilenet(), 5_561_095),
    _define_cnn("se-mobilenet-v2-1.4x", "mobilenet-v2", _se_mobilenet(width=1.4), 10_812_047),
    _define_cnn("mobilenet-v3-small", "mobilenet-v3", MobileNetV3Settings(size="small"), 1_695_168),
    _define_cnn("mobilenet-v3-large", "mobilenet-v3", MobileNetV3Settings(size="large"), 4_225_224),
    _define_cnn("squeezenet", "squeezenet", SqueezeNetSettings(), 731_146),
    _define_cnn("residual-squeezenet", "squeezenet", SqueezeNetSettings(residual=True), 731_146),
    _define_cnn("senet154", "senet", SeNetSettings(), 51_480_954),
    _define_cnn("efficientnet-b0", "efficientnet", _scale_efficientnet(1.0, 1.0, 0.2), 7_166_938),
    _define_cnn("efficientnet-b1", "efficientnet", _scale_efficientnet(1.1, 1.0, 0.2), 12_084_990),
    _define_cnn("efficientnet-b2", "efficientnet", _scale_efficientnet(1.2, 1.1, 0.3), 14_302_002),
    _define_cnn("efficientnet-b3", "efficientnet", _scale_efficientnet(1.4, 1.2, 0.3), 20_032_858),
    _define_cnn("efficientnet-b4", "efficientnet", _scale_efficientnet(1.8, 1.4, 0.4), 33_187_304),
    _define_cnn("efficientnet-b5", "efficientnet", _scale_efficientnet(2.2, 1.6, 0.4), 54_166_898),
    _define_cnn("efficientnet-b6", "efficientnet", _scale_efficientnet(2.6, 1.8, 0.5), 78_226_124),
    _define_cnn("efficientnet-b7", "efficientnet", _scale_efficientnet(3.1, 2.0, 0.5), 123_397_762),
    _define_cnn(
        "efficientnet-has",
        "efficientnet",
        _scale_efficientnet(1.2, 1.7, 0.51),
        34_782_636,
        input_size=57,
    ),
    _define_cnn("shufflenet-v2-0.5x", "shufflenet-v2", ShuffleNetSettings(width="0.5x"), 352_666),
    _define_cnn("shufflenet-v2-1.0x", "shufflenet-v2", ShuffleNetSettings(width="1.0x"), 1_265_906),
    _define_cnn("shufflenet-v2-1.5x", "shufflenet-v2", ShuffleNetSettings(width="1.5x"), 2_492_186),
    _define_cnn("shufflenet-v2-2.0x", "shufflenet-v2", ShuffleNetSettings(width="2.0x"), 4_358_514),
    _define_cnn("mnasnet-a1-0.35x", "mnasnet-a1", MnasNetSettings(width=0.35), 836_150),
    _define_cnn("mnasnet-a1-0.5x", "mnasnet-a1", MnasNetSettings(width=0.5), 1_388_772),
    _define_cnn("mnasnet-a1-1.0x", "mnasnet-a1", MnasNetSettings(width=1.0), 3_879_200),
    _define_cnn("mnasnet-a1-1.4x", "mnasnet-a1", MnasNetSettings(width=1.4), 7_333_302),
)
