"""Executes an evaluation request. Imports no torch."""

from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from rangeline.shared.models import StoredModel
from rangeline.shared.read_options import Reading
from rangeline.training.data import Dataset, describe_skipped, load_dataset
from rangeline.training.evaluation.evaluate import evaluate_model
from rangeline.training.evaluation.results import Evaluation
from rangeline.training.requests import EvaluationRequest, Progress, ProgressCallback


def evaluate_request(
    request: EvaluationRequest, models: Sequence[StoredModel], on_progress: ProgressCallback
) -> list[Evaluation]:
    """Evaluate `models`, those of `request`. Models with equal read options share one dataset."""

    @cache
    def load_test_set(model_defaults: Reading) -> Dataset:
        on_progress(Progress(stage="loading"))
        data = load_dataset(
            Path(request.data),
            request.reading,
            model_defaults,
            selection=request.selection,
            purpose="test",
            expected_classes=[label for model in models for label in model.manifest.classes],
        )
        on_progress(Progress(stage="scoring", note=describe_skipped(data.skipped)))
        return data

    evaluations = []
    for model in models:
        data = load_test_set(model.manifest.reading)
        evaluation = evaluate_model(model, data, request.protocol, threshold=request.threshold)
        for note in _iterate_notes(evaluation):
            on_progress(Progress(stage="scoring", note=note))
        evaluations.append(evaluation)
    return evaluations


def _iterate_notes(evaluation: Evaluation) -> Iterator[str]:
    model = evaluation.model
    if unknown_classes := evaluation.unknown_classes:
        yield (
            f"Treated as unknown vehicles: {', '.join(unknown_classes)}. If a name is misspelt, "
            f"rename its directory: {model.ref} has {', '.join(model.manifest.classes)}."
        )
    if overlap_count := evaluation.training_overlap_count:
        yield (
            f"warning: {overlap_count:,} of these {len(evaluation.data.examples):,} chips were in "
            f"the training set of {model.ref}, so the accuracy is overestimated."
        )
