"""The array form of an estimate, and its conversion to `Cost` records."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rangeline.costmodel.accelerator import Accelerator
from rangeline.costmodel.estimation.allocation import LayerAllocation
from rangeline.costmodel.estimation.costs import LIMITS, Cost, Energy, LayerCost, Traffic
from rangeline.costmodel.graph.layers import FloatArray, Layers


@dataclass(frozen=True, kw_only=True, slots=True, eq=False)
class Estimate:
    """Per-layer results as arrays whose last axis is the layer. See `report` for records."""

    layers: Layers
    accelerator: Accelerator
    dataflow: str
    batch: int
    allocation: LayerAllocation
    layer_dataflows: NDArray[np.str_]
    compute_cycles: FloatArray
    array_traffic: FloatArray
    """Input reads, filter reads and output writes in elements, shape (3, layer)."""
    traffic_bytes: FloatArray
    """Shape (field of `Traffic`, layer)."""
    energies_mj: FloatArray
    """Shape (field of `Energy`, layer)."""
    limits_ms: FloatArray
    """Shape (entry of `LIMITS`, layer)."""
    latencies_ms: FloatArray

    @property
    def latency_ms(self) -> float:
        return float(self.latencies_ms.sum())

    @property
    def energy_mj(self) -> float:
        """Total energy of the batch, including idle power over its latency."""
        return float(self.energies_mj.sum())

    def report(self, network: str = "", *, by_layer: bool = True) -> Cost:
        """Return the totals as a `Cost` named `network`, with per-layer costs if `by_layer`."""
        columns, allocation = self.layers.columns, self.allocation
        limit = self.limits_ms.argmax(axis=0)
        macs = columns.macs * self.batch
        table = np.vstack(
            (
                macs * allocation.on_device,
                self.compute_cycles,
                self.latencies_ms,
                self.traffic_bytes,
                self.energies_mj,
            )
        )
        return Cost(
            **self._build_metrics(*table.sum(axis=1).tolist()),
            macs=self.layers.macs * self.batch,
            limit=LIMITS[np.bincount(limit, self.latencies_ms).argmax()],
            network=network,
            accelerator=self.accelerator.name,
            dataflow=self.dataflow,
            batch=self.batch,
            input_shape=self.layers.input_shapes[0] if self.layers.input_shapes else (),
            cached_weight_bytes=float(allocation.cached_bytes.sum()),
            streamed_weight_bytes=float((allocation.weight_bytes - allocation.cached_bytes).sum()),
            host_operators=tuple(sorted(set(columns.op[allocation.unsupported].tolist()))),
            layers=self._build_layer_costs(table, limit.tolist()) if by_layer else (),
        )

    def _build_layer_costs(self, table: FloatArray, limits: list[int]) -> tuple[LayerCost, ...]:
        """Return a record for each column of `table`. `limits` holds indices into `LIMITS`."""
        return tuple(
            LayerCost(
                **self._build_metrics(*metrics),
                macs=layer.macs * self.batch,
                limit=LIMITS[limit] if metrics[2] else "fused",
                name=layer.name,
                op=layer.op,
                dataflow=dataflow if layer.macs and not on_host else "",
                on_host=on_host,
                input_reads=int(reads[0]),
                filter_reads=int(reads[1]),
                output_writes=int(reads[2]),
            )
            for layer, metrics, limit, dataflow, on_host, reads in zip(
                self.layers.rows,
                table.T.tolist(),
                limits,
                self.layer_dataflows.tolist(),
                self.allocation.on_host.tolist(),
                self.array_traffic.T.tolist(),
                strict=True,
            )
        )

    def _build_metrics(
        self, device_macs: float, compute_cycles: float, latency_ms: float, *parts: float
    ) -> dict[str, Any]:
        """Return the shared cost fields. `parts` holds the `Traffic`, then the `Energy` values."""
        compute = self.accelerator.compute
        cycles = latency_ms * compute.clock_mhz * 1e3
        multiplier_count = compute.pes * compute.rows * compute.columns
        return {
            "compute_cycles": int(compute_cycles),
            "cycles": round(cycles),
            "utilisation": device_macs / (cycles * multiplier_count) if cycles else 0.0,
            "latency_ms": latency_ms,
            "energy_mj": sum(parts[3:]),
            "traffic_bytes": Traffic(**dict(zip(Traffic.__struct_fields__, parts, strict=False))),
            "energy_mj_by_part": Energy(
                **dict(zip(Energy.__struct_fields__, parts[3:], strict=True))
            ),
        }
