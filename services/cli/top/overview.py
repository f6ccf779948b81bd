"""The summary statistics that `rangeline top` shows. Field names are the keys of its JSON."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Final

from rangeline.services.api import metric_names
from rangeline.services.cli.top.metric_window import MetricWindow
from rangeline.shared.models import ModelRef
from rangeline.shared.results import Result
from rangeline.shared.schema import Record
from rangeline.shared.settings import SERVICES

STAGE_LABELS: Final = {"front_end": "preprocess", "whole_way": "end-to-end"}
"""The display labels of the keys of `Overview.latency`, where they differ from the key."""
_OUTCOMES: Final = ("accepted", "duplicate", "invalid", "refused")
_STAGES: Final = ("front_end", "accept", "queue", "model", "publish")


class ServiceStats(Record, frozen=True, kw_only=True):
    replicas: int
    ready: bool
    cpu_cores: float
    """CPU seconds per second of the busiest replica."""


class LatencyStats(Record, frozen=True, kw_only=True):
    mean_s: float
    p99_s: float
    p99_is_floor: bool
    """Whether `p99_s` is only a lower bound, because it lies above the last histogram bucket."""


class ModelStats(Record, frozen=True, kw_only=True):
    answers_per_s: float
    unknown_share: float | None
    """The fraction of predictions that were rejected as unknown."""
    confidence: float | None
    backlog: int
    oldest_s: float
    """The age of the oldest frame in the backlog."""


class Overview(Record, frozen=True, kw_only=True):
    services: dict[str, ServiceStats]
    frames_per_s: dict[str, float]
    latency: dict[str, LatencyStats | None]
    """By stage, plus a frame's end-to-end latency (`whole_way`) and `Recognize` (`direct`)."""
    batch_size: float | None
    redis_memory_share: float | None
    """The fraction of Redis's memory limit that is in use."""
    load: float | None
    """The one-minute load average per core, if the services run on this host."""
    models: dict[str, ModelStats]
    jobs: dict[str, int]
    """The number of jobs in each state."""
    training_progress: list[float]
    """The completed fraction of the training run on each busy worker."""
    tracks: list[Result]
    """The latest result of each recently active track."""


def build_overview(window: MetricWindow, tracks: Sequence[Result], load: float | None) -> Overview:
    frames_per_s = {
        outcome: window.compute_rate(metric_names.FRAMES, outcome=outcome) for outcome in _OUTCOMES
    }
    frames_per_s["answered"] = window.compute_rate(f"{metric_names.FRAME_DURATION}_count")
    frames_per_s["dead"] = window.compute_rate(metric_names.DEAD_FRAMES)
    latency = {
        stage: _summarize_latency(window, metric_names.STAGE_DURATION, stage=stage)
        for stage in _STAGES
    }
    latency["whole_way"] = _summarize_latency(window, metric_names.FRAME_DURATION)
    latency["direct"] = _summarize_latency(window, metric_names.RPC_DURATION, method="Recognize")
    return Overview(
        services={name: _summarize_service(window, name) for name in (*SERVICES, "worker")},
        frames_per_s=frames_per_s,
        latency=latency,
        batch_size=window.compute_mean(metric_names.BATCH_SIZE),
        redis_memory_share=max(window.get_values(metric_names.REDIS_MEMORY_USED), default=None),
        load=load,
        models=_summarize_models(window),
        jobs={
            state: int(max(window.get_values(metric_names.JOBS, state=state)))
            for state in sorted(window.get_label_values(metric_names.JOBS, "state"))
        },
        training_progress=[
            progress
            for instance in sorted(window.get_label_values(metric_names.WORKER_BUSY, "instance"))
            if any(window.get_values(metric_names.WORKER_BUSY, instance=instance))
            for progress in window.get_values(metric_names.TRAINING_PROGRESS, instance=instance)
        ],
        tracks=list(tracks),
    )


def _summarize_service(window: MetricWindow, name: str) -> ServiceStats:
    replica_count = int(sum(window.get_values("up", service=name)))
    cpu_rates = window.iterate_rates("process_cpu_seconds_total", service=name)
    return ServiceStats(
        replicas=replica_count,
        ready=replica_count > 0 and all(window.get_values(metric_names.READY, service=name)),
        cpu_cores=max((rate for _, rate in cpu_rates), default=0.0),
    )


def _summarize_latency(
    window: MetricWindow, histogram: str, **matchers: str
) -> LatencyStats | None:
    """Return the mean and p99 of `histogram`, or None if `window` has no observations."""
    mean_s = window.compute_mean(histogram, **matchers)
    p99_s = window.compute_quantile(0.99, histogram, **matchers)
    if mean_s is None or p99_s is None:
        return None
    is_floor = p99_s >= metric_names.LATENCY_BUCKETS_S[-1]
    return LatencyStats(mean_s=mean_s, p99_s=p99_s, p99_is_floor=is_floor)


def _summarize_models(window: MetricWindow) -> dict[str, ModelStats]:
    """Return, by name, the statistics of the models that have predictions or a backlog.

    Backlog metrics are labelled with `NAME@VERSION`, and prediction metrics with `NAME`.
    """
    refs_by_name = defaultdict(list)
    for ref in window.get_label_values(metric_names.BACKLOG_FRAMES, "model"):
        refs_by_name[ModelRef.parse(ref).name].append(ref)
    names = window.get_label_values(metric_names.RECOGNITIONS, "model") | refs_by_name.keys()
    models = {}
    for name in sorted(names):
        backlog, ages_s = 0.0, []
        for ref in refs_by_name[name]:
            backlog += max(window.get_values(metric_names.BACKLOG_FRAMES, model=ref))
            ages_s += window.get_values(metric_names.BACKLOG_AGE, model=ref)
        prediction_rate = window.compute_rate(metric_names.RECOGNITIONS, model=name)
        if prediction_rate or backlog:
            unknown_rate = window.compute_rate(metric_names.RECOGNITIONS, model=name, label="")
            models[name] = ModelStats(
                answers_per_s=prediction_rate,
                unknown_share=unknown_rate / prediction_rate if prediction_rate else None,
                confidence=window.compute_mean(metric_names.CONFIDENCE, model=name),
                backlog=int(backlog),
                oldest_s=max(ages_s, default=0.0),
            )
    return models
