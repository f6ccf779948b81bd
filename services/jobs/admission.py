"""Authorization and validation of a request before it is queued."""

import os
from pathlib import Path

import msgspec

from rangeline.services.runtime.auth import is_loopback
from rangeline.shared.errors import ForbiddenError, InvalidInputError
from rangeline.shared.models import ModelStore
from rangeline.shared.settings import Settings
from rangeline.training.requests import DerivationRequest, EvaluationRequest, Request
from rangeline.training.run.validation import (
    open_requested_models,
    resolve_derivation_request,
    validate_request,
)


def resolve_request(request: Request, settings: Settings) -> Request:
    """Validate `request`, and return it with its data directory and model version resolved."""
    request = msgspec.structs.replace(
        request, data=_authorize_data_directory(request.data, settings)
    )
    validate_request(request)
    if isinstance(request, DerivationRequest):
        return resolve_derivation_request(request, ModelStore(settings.models_directory))
    if isinstance(request, EvaluationRequest):
        models = open_requested_models(request, ModelStore(settings.models_directory))
        first_ref, *other_refs = (model.ref for model in models)
        return msgspec.structs.replace(request, model=first_ref, other_models=tuple(other_refs))
    return request


def _authorize_data_directory(data: str, settings: Settings) -> str:
    """Return `data` if clients may read it, with symbolic links resolved if `data_roots` is set.

    Call this before accessing the directory, so that an error does not reveal whether it exists.
    """
    if not Path(data).is_absolute() or "\0" in data:
        raise InvalidInputError(f"`data` must be an absolute path, not {data!r:.200}.")
    if settings.data_roots is None:
        if is_loopback(settings.host):
            return data
        raise ForbiddenError(
            "the jobs service is reachable from other machines, so it accepts only data under "
            "RANGELINE_DATA_ROOTS. Set that variable in the service's environment."
        )
    directory = Path(os.path.realpath(data))
    roots = [Path(root).expanduser() for root in settings.data_roots.split(os.pathsep) if root]
    if not any(directory.is_relative_to(root.resolve()) for root in roots):
        raise ForbiddenError(
            f"{data:.200} is outside RANGELINE_DATA_ROOTS. Specify a directory under "
            f"{' or '.join(map(str, roots))}."
        )
    return str(directory)
