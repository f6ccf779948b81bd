"""Validation of a request before it is run or queued."""

import msgspec

from rangeline.shared.errors import InvalidInputError, prefix_errors
from rangeline.shared.models import ModelStore, StoredModel, validate_threshold
from rangeline.training.requests import (
    CalibrationRequest,
    DerivationRequest,
    EvaluationRequest,
    Request,
    SearchRequest,
    TrainingRequest,
    validate_data_directory,
    validate_derivation_request,
    validate_training_request,
)
from rangeline.training.search.config import build_search_config
from rangeline.training.transfer.parents import open_parent_members


def validate_request(request: Request) -> None:
    """Validate the fields and the data directory of `request`, without reading any chip."""
    match request:
        case SearchRequest():
            build_search_config(request)
        case TrainingRequest():
            validate_training_request(request)
        case EvaluationRequest():
            validate_data_directory(request.data)
        case _:
            validate_derivation_request(request)


def resolve_derivation_request[R: DerivationRequest](request: R, store: ModelStore) -> R:
    """Return `request` with its name set and its parent's version pinned.

    Raises if the request needs to train a parent that cannot be trained.
    """
    parent = store.open_model(request.model)
    if not isinstance(request, CalibrationRequest):
        open_parent_members(parent, store)
    return msgspec.structs.replace(request, model=parent.ref, name=request.get_model_name())


def open_requested_models(request: EvaluationRequest, store: ModelStore) -> list[StoredModel]:
    """Return the models of `request`. Raise if one is repeated or cannot apply its threshold."""
    models: dict[str, StoredModel] = {}
    for model in map(store.open_model, (request.model, *request.other_models)):
        if model.ref in models:
            raise InvalidInputError(f"{model.ref} is listed twice. List each model once.")
        with prefix_errors(model.ref):
            validate_threshold(request.threshold, model.manifest)
        models[model.ref] = model
    return list(models.values())
