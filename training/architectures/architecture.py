"""The record that describes a network, its preprocessor and its training recipe."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Final, Literal

import msgspec

from rangeline.shared.errors import prefix_errors
from rangeline.shared.preprocessing import Preprocessor
from rangeline.shared.schema import Record, apply_overrides
from rangeline.training.architectures.builders import BuilderId, import_builder
from rangeline.training.recipes import Recipe

if TYPE_CHECKING:
    from rangeline.training.networks.base import Network

_OPTIONAL_IDENTITY_KEYS: Final = frozenset({"depression", "outliers", "false_rejection_rate"})
"""Recipe keys that 0.3.0 lacks. Its checkpoints stay valid while these have their defaults."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Architecture:
    name: str
    family: str
    builder: BuilderId
    settings: Record
    """The network's hyperparameters, in the record type of its family."""
    preprocessor: Preprocessor
    recipe: Recipe
    """The default recipe, which needs no tuning."""
    paper_parameters: int | None = None
    """The published parameter count, for ten classes."""

    @property
    def input_kind(self) -> Literal["sequence", "image"]:
        return self.preprocessor.input_kind

    def apply_recipe_overrides(self, overrides: Mapping[str, Any]) -> Architecture:
        """Return a copy with `overrides` validated and applied to the recipe.

        The recipe's `network` and `front_end` tables are then applied to `settings` and
        `preprocessor`.
        """
        with prefix_errors("recipe"):
            recipe = apply_overrides(self.recipe, overrides)
        with prefix_errors("recipe, under [network]"):
            settings = apply_overrides(self.settings, recipe.network)
        with prefix_errors("recipe, under [front_end]"):
            preprocessor = apply_overrides(self.preprocessor, recipe.front_end)
        return replace(self, recipe=recipe, settings=settings, preprocessor=preprocessor)

    def to_identity(self) -> dict[str, Any]:
        """Return the values that are hashed into study names and checkpoint identities.

        The keys and their order are a stored format, and do not follow the field names.
        """
        return {
            "name": self.name,
            "family": self.family,
            "builder": self.builder,
            "settings": self.settings,
            "front_end": self.preprocessor,
            "recipe": _omit_unused_keys(self.recipe),
            "paper_parameters": self.paper_parameters,
        }

    def build_network(self, class_count: int) -> Network:
        """Construct an untrained network with `class_count` logits, using torch's global RNG."""
        return import_builder(self.builder)(self.settings, self.preprocessor, class_count)


def _omit_unused_keys(record: msgspec.Struct) -> dict[str, Any]:
    """Return the fields of `record`, without the `_OPTIONAL_IDENTITY_KEYS` at their defaults."""
    return {
        field.name: _omit_unused_keys(value) if isinstance(value, msgspec.Struct) else value
        for field in msgspec.structs.fields(record)
        if (value := getattr(record, field.name)) != field.default
        or field.name not in _OPTIONAL_IDENTITY_KEYS
    }
