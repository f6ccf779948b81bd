"""What is needed to continue training the members of a stored model. Imports no torch."""

from dataclasses import dataclass, replace
from typing import Any

import msgspec

from rangeline.shared.errors import ConflictError, InvalidInputError, NotFoundError, prefix_errors
from rangeline.shared.models import Member, ModelStore, StoredModel
from rangeline.shared.schema import to_record
from rangeline.training.architectures import Architecture, find_architecture
from rangeline.training.export.model_builder import get_member_recipe
from rangeline.training.recipes import Recipe


@dataclass(frozen=True, kw_only=True, slots=True)
class ParentMember:
    """A trainable member, and the model that holds its recipe and training chips."""

    model: StoredModel
    member: Member
    recipe: dict[str, Any]
    """The stored recipe, whose `network` table has all of the network's settings."""

    def restore_architecture(self) -> Architecture:
        """Return the architecture with the stored settings, preprocessor and recipe.

        A key that an earlier release did not store gets its record's default, which reproduces
        that release, and not the architecture's current value.
        """
        with prefix_errors(f"the recipe of {self.model.ref}"):
            architecture = find_architecture(self.member.architecture)
            recipe = to_record(self.recipe, Recipe)
            settings = to_record(recipe.network, type(architecture.settings))
        return replace(
            architecture, settings=settings, recipe=recipe, preprocessor=self.member.preprocessor
        )


def open_parent_members(model: StoredModel, store: ModelStore) -> list[ParentMember]:
    """Return each member of `model`, or raise if one of them cannot be trained."""
    members = model.manifest.members
    if any(member.weights_file not in model.files for member in members):
        raise InvalidInputError(
            f"{model.ref} has an imported network, which has no trainable weights. Use `rangeline "
            "calibrate`, or train a model with `rangeline train`."
        )
    parents = [
        ParentMember(model=model, member=member, recipe=recipe)
        for member in members
        if (recipe := get_member_recipe(model, member)) is not None
    ]
    if len(parents) == len(members):
        return parents

    # An ensemble of formats 1 to 3 has neither recipes nor chips, but names its source models.
    try:
        sources = [store.open_model(ref) for ref in model.manifest.provenance.recipe["ensemble"]]
    except NotFoundError as error:
        raise ConflictError(
            f"{model.ref} does not store its members' recipes, so it needs the models that it was "
            f"built from, but {error} Restore them, or train the members and combine them again."
        ) from None
    parents = [parent for source in sources for parent in open_parent_members(source, store)]
    if [_get_weights_checksum(parent.model, parent.member) for parent in parents] != [
        _get_weights_checksum(model, member) for member in members
    ]:
        raise ConflictError(
            f"{model.ref} was built from other models than this store's "
            f"{', '.join(source.ref for source in sources)}. Combine its members again."
        )
    return [
        replace(
            parent, member=msgspec.structs.replace(parent.member, calibration=member.calibration)
        )
        for parent, member in zip(parents, members, strict=True)
    ]


def _get_weights_checksum(model: StoredModel, member: Member) -> str:
    return model.manifest.sha256[member.weights_file]
