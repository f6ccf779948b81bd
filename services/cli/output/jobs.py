"""Text and JSON output of a job record."""

from datetime import datetime
from typing import TYPE_CHECKING

import msgspec

from rangeline.services.cli.output.console import format_sparkline, print_fields, print_json
from rangeline.services.cli.output.derivations import print_derivation_summary
from rangeline.services.cli.output.evaluations import print_evaluation_metrics
from rangeline.services.cli.output.flag_names import translate_parameter_names
from rangeline.services.cli.output.summaries import (
    print_class_metrics,
    print_search_summary,
)
from rangeline.training.requests import DerivationRequest, TrainingRequest

if TYPE_CHECKING:
    from rangeline.services.api.job_records import Job


def print_job(job: Job, as_json: bool) -> None:
    if as_json:
        fields = msgspec.to_builtins(job)
        print_json({"job": fields.pop("id"), "kind": job.kind} | fields)
    else:
        _print_job_details(job)


def _print_job_details(job: Job) -> None:
    from rangeline.training.evaluation.class_metrics import ClassMetrics
    from rangeline.training.evaluation.metrics import parse_job_result
    from rangeline.training.search.records import SearchSummary
    from rangeline.training.transfer.summary import DerivationSummary

    request, provenance = job.request, None if job.evaluation else job.provenance
    subject = request.architecture if isinstance(request, TrainingRequest) else request.model
    if isinstance(request, DerivationRequest):  # Its summary describes the data.
        provenance = None
    accuracies = [
        point.validation_accuracy for point in job.curve if point.validation_accuracy is not None
    ]
    fields = {
        "job": job.id,
        "state": job.state,
        job.kind: f"{subject} on {request.data}",
        "submitted": format_local_time(job.submit_time),
        "started": job.start_time and format_local_time(job.start_time),
        "ended": job.end_time and format_local_time(job.end_time),
        "attempts": job.attempts,
        "workers": ", ".join(job.workers),
        "progress": format_progress(job),
        "validation": _format_accuracy_curve(accuracies),
        "study": job.study,
        "model": job.model,
        "seed": provenance and str(provenance.recipe.get("seed")),
        "data": provenance
        and f"{provenance.n_chips:,} chips, fingerprint {provenance.data_fingerprint}",
        "libraries": provenance and ", ".join(map(" ".join, sorted(provenance.libraries.items()))),
        "error": job.error and translate_parameter_names(job.error),
    }
    print_fields(fields)
    if job.result and job.evaluation:
        print_evaluation_metrics(parse_job_result(job.result))
    elif job.result and isinstance(request, DerivationRequest):
        print_derivation_summary(msgspec.convert(job.result, DerivationSummary))
    elif job.result:
        if job.search:
            print_search_summary(msgspec.convert(job.result, SearchSummary))
        class_metrics = job.result.get("class_metrics", {})
        print_class_metrics(msgspec.convert(class_metrics, dict[str, ClassMetrics]))
    if job.model and not job.evaluation and not job.model.endswith("@1"):
        print(f"\nTo make this version live, run `rangeline models promote {job.model}`.")


def _format_accuracy_curve(accuracies: list[float]) -> str:
    """Return a sparkline of at most 40 of the `accuracies`, with the last and best values."""
    sparkline = format_sparkline(accuracies[:: -(-len(accuracies) // 40) or 1])
    return sparkline and f"{sparkline}  last {accuracies[-1]:.1%}, best {max(accuracies):.1%}"


def get_job_model(job: Job) -> str:
    """Return the model ref of `job`, or else the model name in its request."""
    return job.model or getattr(job.request, "name", "") or getattr(job.request, "model", "")


def format_progress(job: Job) -> str:
    """Return the stage and percentage of a running job, and otherwise an empty string."""
    if job.has_ended or not (progress := job.progress):
        return ""
    return progress.stage + (f" {progress.step / progress.steps:.0%}" if progress.steps else "")


def format_local_time(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S}"
