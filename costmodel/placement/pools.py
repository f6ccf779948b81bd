"""Sizes pools of one device type, for a dedicated stream or for streams that share devices."""

import bisect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Final

from rangeline.costmodel.accelerator import Accelerator
from rangeline.costmodel.estimation.allocation import LayerAllocation
from rangeline.costmodel.estimation.costs import Cost
from rangeline.costmodel.estimation.estimate import estimate
from rangeline.costmodel.graph.layers import InputSize, Layers
from rangeline.costmodel.placement.plan import Pool, StreamAssignment
from rangeline.costmodel.placement.queueing import compute_tail_wait_ms
from rangeline.costmodel.placement.workload import Stream, Workload

ModelKey = tuple[str, InputSize]

_LOAD_STEPS: Final = 2**16


@dataclass(frozen=True, slots=True)
class PoolCandidate:
    """The device count and total power of a pool that the solver may select."""

    streams: Sequence[Stream]
    count: int
    watts: float


class DeviceType:
    """The capacity, latency and power of one accelerator for the models of a workload."""

    def __init__(
        self,
        name: str,
        accelerator: Accelerator,
        layers: Mapping[ModelKey, Layers],
        workload: Workload,
    ) -> None:
        self.name = name
        self.idle_w = accelerator.power.idle_w
        self._accelerator = accelerator
        self._layers = layers
        self._tail_probability = 1 - workload.percentile / 100
        self._max_load = workload.max_utilisation
        self._cache_capacity_bytes = {
            model: LayerAllocation(network, accelerator).cache_capacity_bytes
            for model, network in layers.items()
        }
        self._get_cost = cache(self._estimate_with_cache)
        self._get_capacity = cache(self._compute_capacity)

    def estimate_dedicated_cost(self, stream: Stream) -> Cost:
        """Return the cost of one frame of `stream` with the whole parameter cache available."""
        model = _get_model_key(stream)
        return self._get_cost(model, self._cache_capacity_bytes[model])

    def compute_max_frame_rate(self, stream: Stream) -> float:
        """Return the highest frames/s at which one dedicated device meets the target of `stream`.

        The result is 0 if one inference exceeds the target.
        """
        return self._get_capacity(
            self.estimate_dedicated_cost(stream).latency_ms, stream.latency_ms
        )

    def build_pool(self, streams: Sequence[Stream], count: int) -> Pool:
        """Return the utilisation, power and tail latencies of `count` devices serving `streams`."""
        costs = self._estimate_pooled_costs(streams)
        loads = _compute_loads(streams, costs, count)
        wait_ms = compute_tail_wait_ms(
            loads, [cost.latency_ms for cost in costs], self._tail_probability
        )
        return Pool(
            accelerator=self.name,
            count=count,
            utilisation=sum(loads),
            watts=self._compute_watts(streams, costs, count),
            streams=tuple(
                StreamAssignment(
                    stream=stream.label,
                    model=stream.model,
                    frames_per_s=stream.frames_per_s,
                    inference_ms=cost.latency_ms,
                    tail_ms=cost.latency_ms + wait_ms,
                    target_ms=stream.latency_ms,
                    streamed_weight_bytes=cost.streamed_weight_bytes,
                    host_operators=cost.host_operators,
                    host_only=not cost.compute_cycles and bool(cost.host_operators),
                )
                for stream, cost in zip(streams, costs, strict=True)
            ),
        )

    def compute_min_device_count(self, streams: Sequence[Stream]) -> int:
        """Return the fewest devices that serve `streams` within `max_utilisation`."""
        return self._compute_min_count(
            _compute_loads(streams, self._estimate_pooled_costs(streams), 1)
        )

    def find_shared_pool(self, streams: Sequence[Stream]) -> PoolCandidate | None:
        """Return the smallest pool that meets the latency targets of all `streams`.

        Returns None unless it has fewer devices than a dedicated pool per stream would.
        """
        capacities = [self.compute_max_frame_rate(stream) for stream in streams]
        if not all(capacities):
            return None
        dedicated_count = sum(
            math.ceil(s.frames_per_s / c) for s, c in zip(streams, capacities, strict=True)
        )
        costs = self._estimate_pooled_costs(streams)
        times_ms = [cost.latency_ms for cost in costs]
        slack_ms = min(s.latency_ms - time for s, time in zip(streams, times_ms, strict=True))
        if slack_ms < 0:
            return None

        loads = _compute_loads(streams, costs, 1)

        def is_sufficient(count: int) -> bool:
            return (
                compute_tail_wait_ms(
                    [load / count for load in loads], times_ms, self._tail_probability
                )
                <= slack_ms
            )

        counts = range(self._compute_min_count(loads), dedicated_count)
        if (
            count := counts.start + bisect.bisect_left(counts, True, key=is_sufficient)
        ) >= dedicated_count:
            return None
        return PoolCandidate(streams, count, self._compute_watts(streams, costs, count))

    def _compute_min_count(self, loads: Sequence[float]) -> int:
        return math.ceil(sum(loads) / self._max_load)

    def _compute_watts(self, streams: Sequence[Stream], costs: Sequence[Cost], count: int) -> float:
        return count * self.idle_w + sum(map(compute_dynamic_watts, streams, costs, strict=True))

    def _compute_capacity(self, time_ms: float, target_ms: float) -> float:
        """Return the highest frames/s that meet `target_ms`, for inferences of `time_ms`."""
        step = self._max_load / _LOAD_STEPS

        def is_over_target(steps: int) -> bool:
            return (
                time_ms + compute_tail_wait_ms([steps * step], [time_ms], self._tail_probability)
                > target_ms
            )

        steps = bisect.bisect_left(range(1, _LOAD_STEPS + 1), True, key=is_over_target)
        return steps * step * 1000 / time_ms

    def _estimate_pooled_costs(self, streams: Sequence[Stream]) -> list[Cost]:
        """Return the cost per frame of each of `streams` when they share one parameter cache.

        Models get cache space in descending order of frame rate, which saves most traffic.
        """
        models, rates = [*map(_get_model_key, streams)], dict[ModelKey, float]()
        for model, stream in zip(models, streams, strict=True):
            rates[model] = rates.get(model, 0) + stream.frames_per_s
        remaining_bytes = min(self._cache_capacity_bytes[model] for model in rates)
        costs = {}
        for model in sorted(rates, key=rates.__getitem__, reverse=True):
            cost = self._get_cost(model, self._cache_capacity_bytes[model])
            if cost.cached_weight_bytes > remaining_bytes:
                # Rounding down to whole KiB makes memoised estimates recur.
                cost = self._get_cost(model, remaining_bytes // 1024 * 1024)
            costs[model] = cost
            remaining_bytes -= cost.cached_weight_bytes
        return [costs[model] for model in models]

    def _estimate_with_cache(self, model: ModelKey, cache_bytes: float) -> Cost:
        result = estimate(self._layers[model], self._accelerator, cache_bytes=cache_bytes)
        return result.report(by_layer=False)


def compute_dynamic_watts(stream: Stream, cost: Cost) -> float:
    """Return the power above idle that `stream` draws, at `cost` per frame."""
    return stream.frames_per_s * (cost.energy_mj - cost.energy_mj_by_part.idle) / 1000


def _get_model_key(stream: Stream) -> ModelKey:
    return stream.model, stream.size


def _compute_loads(streams: Sequence[Stream], costs: Sequence[Cost], count: int) -> list[float]:
    """Return the utilisation that each stream contributes to each of `count` devices."""
    pairs = zip(streams, costs, strict=True)
    return [stream.frames_per_s * cost.latency_ms / 1000 / count for stream, cost in pairs]
