"""A validated search request with its architecture, search space and accelerator resolved."""

import hashlib
from dataclasses import dataclass
from typing import Any, Final

import msgspec

from rangeline.costmodel import DEFAULT_PRESET, Accelerator, to_accelerator
from rangeline.shared.errors import prefix_errors
from rangeline.training.architectures import Architecture, find_architecture
from rangeline.training.requests import CostMetric, SearchRequest, validate_training_request
from rangeline.training.search.space import SearchSpace, build_search_space

_ALWAYS_HASHED_FIELDS: Final = (
    "seed epochs batch_size learning_rate weight_decay label_smoothing initialization optimizer "
    "schedule warmup max_gradient_norm preprocessing augmentation sequences training_share "
    "validation_share keep refit mixed_precision network front_end "
    "shift clutter noise fading interference contrast scatterers defocus turn_deg mirror "
    "rows columns trained_on spacing_m looks bins_per_look exponent remove_mean sequence_length "
    "history clip standardize"
)
"""The recipe and preprocessor fields of release 0.1.0, whose study names hash all of them."""


@dataclass(frozen=True, kw_only=True, slots=True)
class SearchConfig:
    request: SearchRequest
    base: Architecture
    """The requested architecture with the recipe overrides applied. Trials vary it."""
    space: SearchSpace
    accelerator: Accelerator

    @property
    def cost_metric(self) -> CostMetric:
        """The cost axis of the Pareto front, which also breaks ties in accuracy."""
        request, budget = self.request, self.request.budget
        if request.front or budget.energy_mj:
            return request.front or "energy"
        return "latency" if budget.latency_ms else "size" if budget.size_mb else "energy"

    def get_study_name(self, data_fingerprint: str) -> str:
        """Return the Optuna study name, `NAME-HASH`.

        The hash covers everything that makes trials comparable, so a repeated search resumes the
        same study.
        """
        request = self.request
        base = msgspec.to_builtins(self.base.to_identity()) | {
            "recipe": _to_hashed_fields(self.base.recipe),
            "front_end": _to_hashed_fields(self.base.preprocessor),
        }
        identity = base, self.space, self.accelerator, request.budget, request.front
        encoded = msgspec.json.encode([identity, data_fingerprint], order="sorted")
        return f"{request.name}-{hashlib.sha256(encoded).hexdigest()[:8]}"


def build_search_config(request: SearchRequest) -> SearchConfig:
    """Validate `request` and resolve its names, without loading data."""
    validate_training_request(request)
    base = find_architecture(request.architecture).apply_recipe_overrides(request.recipe)
    with prefix_errors("accelerator"):
        accelerator = to_accelerator(request.accelerator or {"base": DEFAULT_PRESET})
    space = build_search_space(base, request.space, search_architecture=request.search_architecture)
    return SearchConfig(request=request, base=base, space=space, accelerator=accelerator)


def _to_hashed_fields(record: msgspec.Struct) -> dict[str, Any]:
    """Convert `record` to a dict, omitting fields added after 0.1.0 that have their default value.

    A new field therefore changes a study name only if the field is used.
    """
    values: dict[str, Any] = msgspec.to_builtins(record)
    for field in msgspec.structs.fields(record):
        value = getattr(record, field.name)
        if value == field.default and field.name not in _ALWAYS_HASHED_FIELDS.split():
            values.pop(field.name, None)
        elif isinstance(value, msgspec.Struct):
            values[field.name] = _to_hashed_fields(value)
    return values
