"""Fine-tunes or adapts a model, one member at a time."""

from collections.abc import Sequence

import msgspec

from rangeline.shared.models import StoredModel
from rangeline.training.data import Dataset
from rangeline.training.export.model_builder import UnpublishedModel, build_retrained_model
from rangeline.training.requests import AdaptationRequest, FinetuningRequest, ProgressCallback
from rangeline.training.trainer.pipeline import TRAINING_LIBRARIES
from rangeline.training.transfer.adaptation import adapt_member
from rangeline.training.transfer.continuation import MemberTrainer
from rangeline.training.transfer.finetuning import finetune_member
from rangeline.training.transfer.parents import ParentMember
from rangeline.training.transfer.summary import DerivationSummary, summarize_derivation


def retrain_model(
    request: AdaptationRequest | FinetuningRequest,
    parent: StoredModel,
    parent_members: Sequence[ParentMember],
    data: Dataset,
    on_progress: ProgressCallback,
) -> tuple[UnpublishedModel, DerivationSummary]:
    """Train each of `parent_members` on `data`. The summary counts the last member's chips."""
    members = []
    for parent_member in parent_members:
        trainer = MemberTrainer(parent_member, on_progress)
        if isinstance(request, AdaptationRequest):
            used_data = adapt_member(trainer, data, request)
        else:
            used_data = finetune_member(trainer, data, request)
        members.append(trainer.export_member())
    model = build_retrained_model(
        parent, members, data, classes=trainer.classes, libraries=TRAINING_LIBRARIES
    )
    summary = summarize_derivation(parent, data, used_data)
    return model, msgspec.structs.replace(summary, steps=request.steps, seed=request.seed)
