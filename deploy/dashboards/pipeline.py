"""The pipeline dashboard: frame throughput, latency, backlog and resource use."""

from typing import Final

from grafana_foundation_sdk.builders.dashboard import Dashboard

from rangeline.deploy.dashboards.panels import (
    Panel,
    build_dashboard,
    build_stat_panel,
    build_time_series_panel,
    format_mean,
    format_quantile,
    format_rate,
)

_FRAME: Final = "rangeline_frame_duration_seconds"
_STAGE: Final = "rangeline_stage_duration_seconds"
_DEAD: Final = "rangeline_dead_frames_total"


def build_pipeline_dashboard() -> Dashboard:
    rows = (
        _build_summary_row(),
        _build_throughput_row(),
        _build_latency_row(),
        _build_load_row(),
        _build_process_row(),
    )
    return build_dashboard(
        "pipeline", "Throughput and latency of frames, from ingest to results.", rows
    )


def _build_summary_row() -> list[Panel]:
    return [
        build_stat_panel(
            "Services down",
            "How many of ingest, inference, jobs, cost and worker have no responding replica.",
            '5 - sum(max by (service) (up{job="rangeline"}))',
            "none",
            red_threshold=1,
        ),
        build_stat_panel(
            "Frames accepted",
            "Per second, over all replicas of ingest.",
            format_rate('rangeline_frames_total{outcome="accepted"}'),
            "suffix: /s",
        ),
        build_stat_panel(
            "End-to-end latency, p99",
            "From a frame's arrival at ingest to its result.",
            format_quantile(0.99, _FRAME),
            "s",
            red_threshold=0.25,
        ),
        build_stat_panel(
            "Oldest waiting frame",
            "How long the oldest frame without a result has waited.",
            "max(rangeline_backlog_age_seconds)",
            "s",
            red_threshold=5,
        ),
        build_stat_panel(
            "Dead letters",
            "Frames whose result was an error, in the selected time range.",
            f"round(sum(increase({_DEAD}[$__range])))",
            "none",
            red_threshold=1,
        ),
        build_stat_panel(
            "Redis memory",
            "Fraction of maxmemory in use. At 80%, ingest rejects frames.",
            "max(rangeline_redis_memory_used_ratio)",
            "percentunit",
            red_threshold=0.7,
        ),
    ]


def _build_throughput_row() -> list[Panel]:
    return [
        build_time_series_panel(
            "Frames per second",
            "Answered equals accepted while inference has capacity. Clients retry refused frames.",
            {
                "{{outcome}}": format_rate("rangeline_frames_total", "outcome"),
                "answered": format_rate(f"{_FRAME}_count"),
                "dead": format_rate(_DEAD),
            },
            "short",
        ),
        build_time_series_panel(
            "Backlog",
            "Accepted frames without a result.",
            {"{{model}}": "max by (model) (rangeline_backlog_frames)"},
            "short",
        ),
        build_time_series_panel(
            "Age of the oldest waiting frame",
            "Rises without limit when a model's queue is stalled.",
            {"{{model}}": "max by (model) (rangeline_backlog_age_seconds)"},
            "s",
        ),
    ]


def _build_latency_row() -> list[Panel]:
    return [
        build_time_series_panel(
            "End-to-end latency",
            "From a frame's arrival at ingest to its result.",
            {f"p{level * 100:.0f}": format_quantile(level, _FRAME) for level in (0.5, 0.9, 0.99)},
            "s",
        ),
        build_time_series_panel(
            "Mean stage latency",
            "Mean time per batch and stage. Queue counts from arrival, so it includes front_end "
            "(preprocessing) and accept. Accept and publish are Redis writes.",
            {"{{stage}}": format_mean(_STAGE, "stage")},
            "s",
        ),
        build_time_series_panel(
            "Stage latency, p99",
            "The 99th percentile of a batch's time in each stage.",
            {"{{stage}}": format_quantile(0.99, _STAGE, "stage")},
            "s",
        ),
    ]


def _build_load_row() -> list[Panel]:
    call_selector = '{method!="GetResult"}'  # it blocks on its frame by design
    return [
        build_time_series_panel(
            "CPU",
            "A replica of ingest or inference saturates at about one core: add another.",
            {
                "{{service}} {{instance}}": format_rate(
                    'process_cpu_seconds_total{job="rangeline"}', "service, instance"
                )
            },
            "percentunit",
        ),
        build_time_series_panel(
            "Batch size",
            "Inference batches what is waiting, so this grows with load.",
            {
                "mean": format_mean("rangeline_batch_size"),
                "p99": format_quantile(0.99, "rangeline_batch_size"),
            },
            "short",
        ),
        build_time_series_panel(
            "Unary call latency, p99",
            "Calls that succeeded. Recognize is the direct path.",
            {
                "{{method}}": format_quantile(
                    0.99, "rangeline_rpc_duration_seconds", "method", call_selector
                )
            },
            "s",
        ),
        build_time_series_panel(
            "Failed calls per second",
            "RESOURCE_EXHAUSTED is overload; UNAUTHENTICATED is a wrong token.",
            {"{{method}} {{code}}": format_rate("rangeline_rpc_failures_total", "method, code")},
            "short",
        ),
    ]


def _build_process_row() -> list[Panel]:
    return [
        build_time_series_panel(
            "Replicas",
            "Replicas whose last scrape succeeded.",
            {"{{service}}": 'sum by (service) (up{job="rangeline"})'},
            "none",
            stacked=True,
        ),
        build_time_series_panel(
            "Memory",
            "Resident memory of the largest replica, without a worker's job process.",
            {"{{service}}": 'max by (service) (process_resident_memory_bytes{job="rangeline"})'},
            "bytes",
        ),
        build_time_series_panel(
            "Cost queries per second",
            "Queries that the cost service completed.",
            {"{{kind}}": format_rate("rangeline_cost_queries_total", "kind")},
            "short",
        ),
    ]
