"""The seven sequence baselines of Wang et al., with the parameter counts of their Table 4."""

from typing import Final

from msgspec.structs import replace

from rangeline.shared.preprocessing import ProfilePreprocessor
from rangeline.shared.schema import Record
from rangeline.training.architectures.architecture import Architecture
from rangeline.training.architectures.baseline_settings import (
    GmlpSettings,
    RangeCnnSettings,
    RecurrentSettings,
    TcnSettings,
    TransformerSettings,
    XcmSettings,
)
from rangeline.training.architectures.builders import BuilderId
from rangeline.training.architectures.rlat import STREAM_RECIPE


def _define_baseline(
    name: str, builder: BuilderId, settings: Record, paper_parameters: int, learning_rate: float
) -> Architecture:
    return Architecture(
        name=name,
        family=name,
        builder=builder,
        settings=settings,
        preprocessor=ProfilePreprocessor(),
        recipe=replace(STREAM_RECIPE, epochs=150, optimizer="adamw", learning_rate=learning_rate),
        paper_parameters=paper_parameters,
    )


BASELINES: Final = (
    _define_baseline("lstm", BuilderId.RECURRENT, RecurrentSettings(cell="lstm"), 530_000, 3e-3),
    _define_baseline("gru", BuilderId.RECURRENT, RecurrentSettings(cell="gru"), 400_000, 3e-3),
    _define_baseline("1d-cnn", BuilderId.RANGE_CNN, RangeCnnSettings(), 430_000, 2e-3),
    _define_baseline("tcn", BuilderId.TCN, TcnSettings(), 510_000, 2e-3),
    _define_baseline("gmlp", BuilderId.GMLP, GmlpSettings(), 2_550_000, 1e-3),
    _define_baseline("xcm", BuilderId.XCM, XcmSettings(), 1_060_000, 1e-3),
    _define_baseline("transformer", BuilderId.TRANSFORMER, TransformerSettings(), 4_980_000, 5e-4),
)
