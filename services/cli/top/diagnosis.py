"""Warnings derived from an overview: the most likely cause of each symptom, and its remedy."""

from collections.abc import Iterator
from typing import Final

from rangeline.services.cli.top.overview import STAGE_LABELS, Overview

HIGH_LATENCY_S: Final = 0.25
SATURATED_CPU_CORES: Final = 0.9
_PROCESSING_STAGES: Final = ("front_end", "accept", "model", "publish")


def list_warnings(overview: Overview) -> list[str]:
    """Return warnings of at most 80 columns each. A healthy system has none."""
    warnings = [*_iterate_outage_warnings(overview)] or [*_iterate_latency_warnings(overview)]
    if overview.frames_per_s["refused"]:
        warnings.append("Ingest rejects frames at a limit (backlog, tracks or memory).")
    if overview.frames_per_s["invalid"]:
        warnings.append("Frames are invalid. RANGELINE_LOG_LEVEL=info logs the clients' errors.")
    if overview.frames_per_s["dead"]:
        warnings.append("Accepted frames are failing. Run `rangeline dead-letters list`.")
    if overview.jobs.get("queued") and not overview.services["worker"].replicas:
        warnings.append("Jobs are queued, but no worker is up. Run `rangeline worker`.")
    return warnings


def _iterate_outage_warnings(overview: Overview) -> Iterator[str]:
    for name in "ingest", "inference":
        if (service := overview.services[name]).replicas and not service.ready:
            yield "Services are not ready, usually due to Redis. Run `rangeline status`."
            return
    for name, effect in ("ingest", "no frame is accepted"), ("inference", "the backlog grows"):
        if not overview.services[name].replicas:
            yield f"{name.title()} is down or hung, so {effect}. Run `rangeline status`."


def _iterate_latency_warnings(overview: Overview) -> Iterator[str]:
    """Yield the slowest stage and the likely bottleneck if a p99 or backlog age is high."""
    latency = {stage: stats for stage, stats in overview.latency.items() if stats}
    delays_s = [model.oldest_s for model in overview.models.values()]
    delays_s += [latency[path].p99_s for path in ("whole_way", "direct") if path in latency]
    if max(delays_s, default=0) <= HIGH_LATENCY_S:
        return
    if "model" not in latency:
        yield "Frames are queued, but no batch completed recently. See the inference log."
        return
    measured_stages = (stage for stage in _PROCESSING_STAGES if stage in latency)
    slowest_stage = max(measured_stages, key=lambda stage: latency[stage].mean_s)
    label = STAGE_LABELS.get(slowest_stage, slowest_stage)
    yield f"Latency is high. The slowest stage, excluding the queue, is `{label}`."
    if overview.services["inference"].cpu_cores > SATURATED_CPU_CORES:
        yield "Inference is CPU-bound: add replicas or threads, or serve a smaller model."
    elif overview.services["ingest"].cpu_cores > SATURATED_CPU_CORES:
        yield "Ingest is CPU-bound: add replicas, or send arrays or smaller chips."
    elif (overview.load or 0) > 1:
        yield "The host's CPUs are oversubscribed, which slows every stage."
    elif slowest_stage in ("accept", "publish"):
        yield "Redis has high disk or network latency. See RANGELINE_REDIS_FSYNC."
