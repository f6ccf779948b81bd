"""Maps stable builder ids to the callables that construct the networks."""

import pkgutil
from collections.abc import Callable, Mapping
from enum import StrEnum
from typing import TYPE_CHECKING, Final

from rangeline.shared.preprocessing import Preprocessor
from rangeline.shared.schema import Record

if TYPE_CHECKING:
    from rangeline.training.networks.base import Network

type NetworkBuilder = Callable[[Record, Preprocessor, int], Network]
"""Takes an architecture's settings, its preprocessor and the class count."""


class BuilderId(StrEnum):
    """An opaque id of a network builder.

    The values are hashed into study names, trace keys, experiment caches and checkpoints, so they
    must not change when a builder is renamed or moved.
    """

    ALEXNET = "vgg:alexnet"
    DENSENET = "densenet:densenet"
    EFFICIENTNET = "mobile:efficientnet"
    GMLP = "gmlp:Gmlp"
    MNASNET_A1 = "mobile:mnasnet_a1"
    MOBILENET_V2 = "mobile:mobilenet_v2"
    MOBILENET_V3 = "mobile:mobilenet_v3"
    RANGE_CNN = "range_cnn:RangeCnn"
    RECURRENT = "recurrent:Recurrent"
    RESNET = "resnet:resnet"
    RLAT = "rlat:Rlat"
    SARNET = "sarnet:Sarnet"
    SENET154 = "resnet:senet154"
    SHUFFLENET_V2 = "mobile:shufflenet_v2"
    SQUEEZENET = "squeezenet:squeezenet"
    TCN = "tcn:Tcn"
    TRANSFORMER = "transformer:Transformer"
    VGG = "vgg:vgg"
    XCM = "xcm:Xcm"


_IMPORT_PATHS: Final[Mapping[BuilderId, str]] = {
    BuilderId.ALEXNET: "vgg:build_alexnet",
    BuilderId.DENSENET: "densenet:build_densenet",
    BuilderId.EFFICIENTNET: "mobile:build_efficientnet",
    BuilderId.GMLP: "gmlp:Gmlp",
    BuilderId.MNASNET_A1: "mobile:build_mnasnet_a1",
    BuilderId.MOBILENET_V2: "mobile:build_mobilenet_v2",
    BuilderId.MOBILENET_V3: "mobile:build_mobilenet_v3",
    BuilderId.RANGE_CNN: "range_cnn:RangeCnn",
    BuilderId.RECURRENT: "recurrent:RecurrentNetwork",
    BuilderId.RESNET: "resnet:build_resnet",
    BuilderId.RLAT: "rlat:Rlat",
    BuilderId.SARNET: "sarnet:Sarnet",
    BuilderId.SENET154: "resnet:build_senet154",
    BuilderId.SHUFFLENET_V2: "mobile:build_shufflenet_v2",
    BuilderId.SQUEEZENET: "squeezenet:build_squeezenet",
    BuilderId.TCN: "tcn:Tcn",
    BuilderId.TRANSFORMER: "transformer:Transformer",
    BuilderId.VGG: "vgg:build_vgg",
    BuilderId.XCM: "xcm:Xcm",
}
"""The `module:callable` of each builder, relative to `rangeline.training.networks`."""


def import_builder(builder_id: BuilderId) -> NetworkBuilder:
    """Import one builder, so that torch, torchvision and timm are loaded only when needed."""
    builder: NetworkBuilder = pkgutil.resolve_name(
        f"rangeline.training.networks.{_IMPORT_PATHS[builder_id]}"
    )
    return builder
