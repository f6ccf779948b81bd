"""Combines stored models into an ensemble. It needs no data or torch: members stay calibrated."""

from collections.abc import Sequence
from itertools import combinations
from typing import Final

from rangeline.shared.errors import InvalidInputError
from rangeline.shared.models import ModelStore, StoredModel
from rangeline.training.export.model_builder import build_ensemble_model

MAX_MEMBERS: Final = 32


def build_ensemble(refs: Sequence[str], name: str, store: ModelStore) -> StoredModel:
    """Publish a model `name` that averages the calibrated logits of the models `refs`.

    A model in `refs` may itself be an ensemble.
    """
    models = [store.open_model(ref) for ref in refs]
    _validate_ensemble(models)
    return build_ensemble_model(models).publish_model(store, name)


def _validate_ensemble(models: Sequence[StoredModel]) -> None:
    """Raise `InvalidInputError` unless `models` can be combined into one ensemble."""
    members = [member for model in models for member in model.manifest.members]
    model_count = len({model.ref for model in models})
    if model_count < 2 or len(members) > MAX_MEMBERS:
        raise InvalidInputError(
            f"an ensemble needs two or more different models, with at most {MAX_MEMBERS} networks "
            f"in total (got models: {model_count}, networks: {len(members)})."
        )
    if len({member.preprocessor.trained_on == "profiles" for member in members}) > 1:
        raise InvalidInputError(
            "some of these models take precomputed HRRPs and others take images, so no input is "
            "valid for all of them. Combine models with the same input type."
        )
    for first, second in combinations(models, 2):
        if first.manifest.classes != second.manifest.classes:
            raise InvalidInputError(
                f"{first.ref} has the classes {', '.join(first.manifest.classes)}, but "
                f"{second.ref} has {', '.join(second.manifest.classes)}. Combine models with the "
                "same classes."
            )
        if first.manifest.reading.conflicts_with(second.manifest.reading):
            raise InvalidInputError(
                f"{first.ref} and {second.ref} have conflicting read options for scaling or "
                "orientation. Combine models that read files alike."
            )
