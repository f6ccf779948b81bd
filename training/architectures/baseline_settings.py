"""Hyperparameters of the sequence baselines that RLAT is compared with."""

from typing import Annotated, Literal

from msgspec import Meta

from rangeline.shared.schema import Record

_Width = Annotated[int, Meta(ge=8, le=2048)]
_Depth = Annotated[int, Meta(ge=1, le=12)]
_Dropout = Annotated[float, Meta(ge=0, lt=1)]


class RecurrentSettings(Record, frozen=True, kw_only=True):
    cell: Literal["lstm", "gru"]
    width: _Width = 128
    depth: _Depth = 4


class RangeCnnSettings(Record, frozen=True, kw_only=True):
    filters: Annotated[tuple[_Width, ...], Meta(min_length=1, max_length=8)] = (32, 64, 128, 256)
    """Filter count of each stage. Every stage halves the range axis."""
    hidden_units: _Width = 256


class TcnSettings(Record, frozen=True, kw_only=True):
    width: _Width = 128
    depth: _Depth = 5
    """Number of residual blocks. The dilation doubles with each block."""
    dropout: _Dropout = 0.1


class GmlpSettings(Record, frozen=True, kw_only=True):
    width: _Width = 256
    gate_width: _Width = 544
    depth: _Depth = 6


class XcmSettings(Record, frozen=True, kw_only=True):
    filters: _Width = 256
    reach: Annotated[int, Meta(ge=0, le=64)] = 15
    """Kernel radius along the sequence, in profiles: the kernel size is 2 × `reach` + 1."""


class TransformerSettings(Record, frozen=True, kw_only=True):
    width: _Width = 256
    heads: Annotated[int, Meta(ge=1, le=64)] = 8
    depth: _Depth = 6
    dropout: _Dropout = 0.0

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise ValueError("width must be a multiple of heads")
