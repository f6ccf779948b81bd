"""Execution of a request, locally or on a worker.

Torch, Optuna and Matplotlib are imported on use: an evaluation runs without the `train` extra,
and a worker loads them only after it forks.
"""

import hashlib
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from rangeline.shared.models import ModelStore, StoredModel
from rangeline.shared.settings import Settings
from rangeline.training.evaluation.class_metrics import read_class_metrics
from rangeline.training.requests import (
    EvaluationRequest,
    ProgressCallback,
    Request,
    SearchRequest,
    TrainingRequest,
)
from rangeline.training.run.validation import open_requested_models
from rangeline.training.search.records import SearchCallback
from rangeline.training.transfer.derivation import derive_model
from rangeline.training.transfer.summary import read_derivation_summary

if TYPE_CHECKING:
    from rangeline.training.search.storage import StudyStorage


@dataclass(frozen=True, slots=True)
class RequestResult:
    model: StoredModel
    """The model that was stored or evaluated."""
    summary: Any
    """A training's `class_metrics` in a dict, a `build_job_result` dict, or a `SearchSummary`."""
    render_report: Callable[[], str] | None = None
    """Returns the HTML report. None for a training, and for an evaluation without `report`."""
    render_csv: Callable[[], str] | None = None
    """Returns each chip's result. None except for an evaluation with `csv`."""


def run_request(
    request: Request,
    settings: Settings,
    store: ModelStore,
    callback: SearchCallback,
    *,
    job_id: str = "",
    studies: StudyStorage | None = None,
) -> RequestResult:
    """Run `request` on the models in `store`. An interrupted training or search resumes.

    A training's checkpoints are keyed by `job_id`, or without one by the request's hash. A search
    uses `studies`, which defaults to the database in `settings`.
    """
    match request:
        case SearchRequest():
            return _run_search(request, settings, store, callback, studies)
        case TrainingRequest():
            return _run_training(request, settings, store, callback.on_progress, job_id)
        case EvaluationRequest():
            return _run_evaluation(request, store, callback.on_progress)
        case _:
            model = derive_model(request, store, run=job_id, on_progress=callback.on_progress)
            return RequestResult(model, read_derivation_summary(model))


def get_job_runs_directory(settings: Settings) -> Path:
    """Return the parent of the jobs' checkpoint directories, which are named by job id."""
    return settings.runs_directory / "jobs"


def _run_training(
    request: TrainingRequest,
    settings: Settings,
    store: ModelStore,
    on_progress: ProgressCallback,
    job_id: str,
) -> RequestResult:
    from rangeline.training.trainer import train_model

    if job_id:
        run_directory = get_job_runs_directory(settings) / job_id
    else:
        digest = hashlib.sha256(msgspec.json.encode(request)).hexdigest()
        run_directory = settings.runs_directory / f"{request.name}-{digest[:12]}"
    model = train_model(
        request, store, run=job_id, run_directory=run_directory, on_progress=on_progress
    )
    if not job_id:  # a worker deletes a job's directory after the outcome is recorded
        shutil.rmtree(run_directory, ignore_errors=True)
    return RequestResult(model, {"class_metrics": read_class_metrics(model)})


def _run_evaluation(
    request: EvaluationRequest, store: ModelStore, on_progress: ProgressCallback
) -> RequestResult:
    from rangeline.training.evaluation.chip_csv import render_chip_csv
    from rangeline.training.evaluation.metrics import build_job_result, compute_metrics
    from rangeline.training.evaluation.request_execution import evaluate_request

    evaluations = evaluate_request(request, open_requested_models(request, store), on_progress)

    def render_html() -> str:
        from rangeline.training.reports import render_evaluation_report

        return render_evaluation_report(*evaluations)

    return RequestResult(
        evaluations[0].model,
        build_job_result([compute_metrics(evaluation) for evaluation in evaluations]),
        render_html if request.report else None,
        partial(render_chip_csv, evaluations) if request.csv else None,
    )


def _run_search(
    request: SearchRequest,
    settings: Settings,
    store: ModelStore,
    callback: SearchCallback,
    studies: StudyStorage | None,
) -> RequestResult:
    from rangeline.training.search.runner import run_search
    from rangeline.training.search.storage import StudyStorage

    search_result = run_search(request, studies or StudyStorage(settings), store, callback)

    def render_html() -> str:
        from rangeline.training.reports import render_search_report

        return render_search_report(search_result)

    return RequestResult(search_result.model, search_result.summary, render_html)
