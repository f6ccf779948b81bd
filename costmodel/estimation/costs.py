"""The records that report a cost estimate."""

from typing import Final

from rangeline.shared.schema import Record

LIMITS: Final = ("array", "vector", "buffer", "off-chip", "overhead", "host")


class Traffic(Record, frozen=True, kw_only=True):
    """Bytes read and written at each memory level."""

    scratchpad: float
    buffer: float
    off_chip: float


class Energy(Record, frozen=True, kw_only=True):
    """Energy in millijoules by component. The fields sum to the total."""

    macs: float
    activations: float
    vector: float
    """Pooling, normalisation, element-wise work and copies."""
    scratchpad: float
    buffer: float
    off_chip: float
    host: float
    idle: float


class _CostMetrics(Record, frozen=True, kw_only=True):
    """The metrics that are reported both per layer and per network."""

    macs: int
    compute_cycles: int
    """Cycles of the arrays and the vector unit, excluding stalls."""
    cycles: int
    utilisation: float
    """Fraction of multiplier cycles that perform a MAC."""
    latency_ms: float
    limit: str
    """The bottleneck, one of `LIMITS`, or `fused` for a layer with zero latency."""
    energy_mj: float
    energy_mj_by_part: Energy
    traffic_bytes: Traffic


class LayerCost(_CostMetrics, frozen=True, kw_only=True):
    """The cost of one layer for one batch."""

    name: str
    op: str
    dataflow: str
    """Empty unless the layer runs on the array."""
    on_host: bool
    input_reads: int
    """Input elements that the array reads. This and the next two are SCALE-Sim's SRAM traffic."""
    filter_reads: int
    output_writes: int


class Cost(_CostMetrics, frozen=True, kw_only=True):
    """The steady-state cost of one batch, after the cacheable weights are loaded on the chip."""

    network: str
    accelerator: str
    dataflow: str
    batch: int
    input_shape: tuple[int, ...]
    """Shape of the network's first input."""
    cached_weight_bytes: float
    streamed_weight_bytes: float
    host_operators: tuple[str, ...]
    """Operators that the accelerator does not support."""
    layers: tuple[LayerCost, ...] = ()
