"""The training dashboard: jobs, trials and each worker's training progress.

Every replica of the jobs service reports the same totals, so queries take their maximum.
"""

from grafana_foundation_sdk.builders.dashboard import Dashboard

from rangeline.deploy.dashboards.panels import (
    Panel,
    build_dashboard,
    build_stat_panel,
    build_time_series_panel,
)


def build_training_dashboard() -> Dashboard:
    return build_dashboard(
        "training",
        "The queue and its workers.",
        [_build_summary_row(), _build_worker_row(), _build_queue_row()],
    )


def _build_summary_row() -> list[Panel]:
    wait_template = "max(increase(rangeline_job_wait_seconds_{}[$__range]))"
    return [
        build_stat_panel(
            "Queued", "Jobs in the queue.", 'max(rangeline_jobs{state="queued"})', "none"
        ),
        build_stat_panel(
            "Running", "Jobs on a worker.", 'max(rangeline_jobs{state="running"})', "none"
        ),
        build_stat_panel(
            "Failed",
            "In the selected time range. `rangeline jobs show` gives the cause.",
            'round(sum(max by (kind) (increase(rangeline_jobs_finished_total{state="failed"}'
            "[$__range]))))",
            "none",
            red_threshold=1,
        ),
        build_stat_panel(
            "Queue wait",
            "Mean over the jobs that started in the selected time range.",
            f"{wait_template.format('sum')} / {wait_template.format('count')}",
            "s",
        ),
    ]


def _build_worker_row() -> list[Panel]:
    return [
        build_time_series_panel(
            "Progress",
            "Completed fraction of each worker's current stage.",
            {"{{instance}}": "rangeline_training_progress_ratio"},
            "percentunit",
        ).max(1),
        build_time_series_panel(
            "Loss", "On training chips.", {"{{instance}}": "rangeline_training_loss"}, "short"
        ),
        build_time_series_panel(
            "Validation accuracy",
            "On chips held out of training.",
            {"{{instance}}": "rangeline_training_validation_accuracy_ratio"},
            "percentunit",
        ).max(1),
    ]


def _build_queue_row() -> list[Panel]:
    return [
        build_time_series_panel(
            "Workers and jobs",
            "Add workers if jobs are queued while none is idle.",
            {
                "busy workers": "sum(rangeline_worker_busy)",
                "idle workers": "sum(1 - rangeline_worker_busy)",
                "{{state}} jobs": 'max by (state) (rangeline_jobs{state=~"queued|running"})',
            },
            "none",
        ),
        build_time_series_panel(
            "Finished jobs",
            "Over the preceding hour.",
            {
                "{{kind}} {{state}}": _format_hourly_increase(
                    "rangeline_jobs_finished_total", "kind, state"
                )
            },
            "none",
        ),
        build_time_series_panel(
            "Finished trials",
            "Over the preceding hour. A healthy search prunes many.",
            {"{{state}}": _format_hourly_increase("rangeline_trials_total", "state")},
            "none",
            stacked=True,
        ),
    ]


def _format_hourly_increase(counter: str, group_by: str) -> str:
    return f"round(max by ({group_by}) (increase({counter}[1h])))"
