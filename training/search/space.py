"""Search spaces: Melzer et al.'s Table 1 (recipes) and Table 2 (CNN sizes), and RLAT's sizes.

The field names of these records are hashed into study names, so they must not change.
"""

import math
from collections.abc import Mapping
from typing import Any, Final, get_args

import msgspec
from msgspec import inspect
from msgspec.structs import replace

from rangeline.shared.errors import InvalidInputError, prefix_errors, suggest_choice
from rangeline.shared.schema import Record, to_record
from rangeline.training.architectures import Architecture, Position, RlatSettings
from rangeline.training.architectures.cnn_settings import (
    EfficientNetSettings,
    ResNetSettings,
    VggSettings,
)
from rangeline.training.recipes import Initialization, Preprocessing

MAX_CHOICES: Final = 256


class CategoricalDimension(Record, frozen=True, kw_only=True):
    values: tuple[Any, ...]

    def find_nearest(self, value: Any) -> Any:
        """Return the choice nearest to `value`, or the first choice for an unlisted string."""
        if value in self.values or isinstance(value, str):
            return value if value in self.values else self.values[0]
        return min(self.values, key=lambda choice: abs(choice - value))


class NumericDimension(Record, frozen=True, kw_only=True):
    """A closed interval. Its values are integers if `low` is an `int`."""

    low: int | float
    high: int | float
    step: float | None = None
    log: bool = False
    """Whether values are sampled log-uniformly."""

    def find_nearest(self, value: float) -> float:
        """Round `value` to the grid of `step` and clip it to the interval."""
        if self.step:
            value = round(self.low + round((value - self.low) / self.step) * self.step, 9)
        return min(max(value, self.low), self.high)


class _Bounds(Record, frozen=True, kw_only=True):
    low: int | float | None = None
    high: int | float | None = None


type Dimension = CategoricalDimension | NumericDimension

_RECIPE_DIMENSIONS: Final[Mapping[str, Dimension]] = {
    "batch_size": NumericDimension(low=1, high=512, log=True),
    "learning_rate": NumericDimension(low=1e-5, high=1.0, log=True),
    "weight_decay": NumericDimension(low=1e-6, high=5e-4, log=True),
    "initialization": CategoricalDimension(values=get_args(Initialization)[1:]),
    "optimizer": CategoricalDimension(
        values=("adam", "sgd", "sgd_momentum", "rmsprop", "rmsprop_momentum")
    ),
    "schedule": CategoricalDimension(values=("step", "exponential", "cosine")),
    "preprocessing": CategoricalDimension(values=get_args(Preprocessing)),
}
"""Melzer et al.'s Table 1."""


def _derive_dimensions(settings_type: type[Record]) -> dict[str, Dimension]:
    """Derive a dimension from each field's msgspec constraints, which are the ranges of Table 2.

    A tuple field gives one dimension per network stage, named `FIELD_1`, `FIELD_2` and so on.
    """
    dimensions = {}
    for field in msgspec.structs.fields(settings_type):
        if isinstance(type_info := inspect.type_info(field.type), inspect.TupleType):
            for stage, item_type in enumerate(type_info.item_types, 1):
                dimensions[f"{field.name}_{stage}"] = _to_dimension(item_type)
        else:
            dimensions[field.name] = _to_dimension(type_info)
    return dimensions


def _to_dimension(type_info: Any) -> Dimension:
    """Return the dimension that spans the valid values of a `msgspec.inspect` type."""
    match type_info:
        case inspect.BoolType():
            return CategoricalDimension(values=(False, True))
        case inspect.LiteralType():
            return CategoricalDimension(values=type_info.values)
        case inspect.IntType(ge=int(low), le=int(high)):
            # With uniform sampling, nearly every ResNet would exceed any budget.
            return NumericDimension(low=low, high=high, log=low > 0)
    return NumericDimension(
        low=float(type_info.type.ge), high=float(type_info.type.le), step=type_info.extra["step"]
    )


_NETWORK_DIMENSIONS: Final[Mapping[type, Mapping[str, Dimension]]] = {
    VggSettings: _derive_dimensions(VggSettings),
    ResNetSettings: _derive_dimensions(ResNetSettings),
    EfficientNetSettings: _derive_dimensions(EfficientNetSettings)
    | {"resolution": NumericDimension(low=32, high=250, log=True)},
    RlatSettings: {
        "embedding": CategoricalDimension(values=(64, 128, 256, 512)),
        "blocks": NumericDimension(low=1, high=8, log=True),
        "depth": CategoricalDimension(values=(2, 4, 6, 8, 10)),
        "position": CategoricalDimension(values=get_args(Position)),
    },
}
CONDITIONAL_PARAMETERS: Final = {"squeeze_ratio": "squeeze_excite"}
"""Maps a parameter to the boolean parameter that must be true for it to have an effect."""


class SearchSpace(Record, frozen=True, kw_only=True):
    network: dict[str, Dimension]
    training: dict[str, Dimension]

    @property
    def dimensions(self) -> dict[str, Dimension]:
        return self.network | self.training


def build_search_space(
    base: Architecture, overrides: Mapping[str, Any], *, search_architecture: bool
) -> SearchSpace:
    """Return the papers' space, extended to include the values of `base`, with `overrides` applied.

    `overrides` has the format of `SearchRequest.space`. The network's sizes are included only if
    `search_architecture` is true.
    """
    if search_architecture and type(base.settings) not in _NETWORK_DIMENSIONS:
        raise InvalidInputError(
            f"{base.name} has no sizes to search. Use a VGG, ResNet, EfficientNet or RLAT, such as "
            "`resnet18`, or omit `search_architecture` to search only the recipe."
        )
    network_dimensions = _NETWORK_DIMENSIONS[type(base.settings)] if search_architecture else {}
    defaults = {
        name: _extend_dimension(dimension, get_parameter_value(base, name))
        for name, dimension in {**network_dimensions, **_RECIPE_DIMENSIONS}.items()
    }
    dimensions = dict(defaults)
    for key, override in sorted(overrides.items()):  # Sorted so that `blocks_2` overrides `blocks`.
        names = [name for name in dimensions if key in (name, _parse_parameter_name(name)[0])]
        if not names:
            hint = "" if search_architecture else " Network sizes require `search_architecture`."
            raise InvalidInputError(
                f"space: {key!r:.80} is not a search parameter. "
                f"{suggest_choice(key[:80], dimensions)}{hint}"
            )
        with prefix_errors(f"space, `{key}`"):
            dimensions |= {
                name: _override_dimension(base, name, defaults[name], override) for name in names
            }
    return SearchSpace(
        network={name: dimensions[name] for name in network_dimensions},
        training={name: dimensions[name] for name in _RECIPE_DIMENSIONS},
    )


def get_parameter_value(architecture: Architecture, name: str) -> Any:
    """Return the value that the search parameter `name` has in `architecture`."""
    if name in _RECIPE_DIMENSIONS:
        return getattr(architecture.recipe, name)
    if name == "resolution":
        return architecture.preprocessor.rows
    field, stage_index = _parse_parameter_name(name)
    value = getattr(architecture.settings, field)
    return value if stage_index is None else value[stage_index]


def apply_parameters(base: Architecture, parameters: Mapping[str, Any]) -> Architecture:
    """Return `base` with a trial's `parameters` applied to its recipe, network and preprocessor."""
    recipe: dict[str, Any] = {"network": {}, "front_end": {}}
    for name, value in parameters.items():
        field, stage_index = _parse_parameter_name(name)
        if name in _RECIPE_DIMENSIONS:
            recipe[name] = value
        elif name == "resolution":
            recipe["front_end"] = {"rows": value, "columns": value}
        elif stage_index is None:
            recipe["network"][name] = round(value, 9) if isinstance(value, float) else value
        else:
            stage_values = recipe["network"].setdefault(field, list(getattr(base.settings, field)))
            stage_values[stage_index] = value
    return base.apply_recipe_overrides(recipe)


def _parse_parameter_name(name: str) -> tuple[str, int | None]:
    """Split `name` into a field and a zero-based stage index: `blocks_2` gives ("blocks", 1)."""
    field, _, number = name.rpartition("_")
    return (field, int(number) - 1) if number.isdigit() else (name, None)


def _extend_dimension(dimension: Dimension, value: Any) -> Dimension:
    """Return `dimension` extended to include `value`. A log-scale one is not extended to zero."""
    if isinstance(dimension, CategoricalDimension):
        return CategoricalDimension(values=tuple(dict.fromkeys((*dimension.values, value))))
    if dimension.log and not value:
        return dimension
    return replace(dimension, low=min(dimension.low, value), high=max(dimension.high, value))


def _override_dimension(
    base: Architecture, name: str, default: Dimension, override: Any
) -> Dimension:
    """Return the dimension of parameter `name` that the user's `override` makes of `default`.

    `override` is one value, a list of values, or a dict with `low`, `high` or both.
    """

    def normalize_value(value: Any) -> Any:
        """Validate `value` and convert it to the field's type, so 1 and 1.0 give the same study."""
        return get_parameter_value(apply_parameters(base, {name: value}), name)

    if not isinstance(override, dict):
        values = override if isinstance(override, list | tuple) else [override]
        if not 1 <= len(values) <= MAX_CHOICES:
            raise InvalidInputError(f"expected 1 to {MAX_CHOICES} values, got {len(values)}.")
        return CategoricalDimension(values=tuple(dict.fromkeys(map(normalize_value, values))))

    default_values = (
        (default.low, default.high) if isinstance(default, NumericDimension) else default.values
    )
    if any(isinstance(value, str | bool) for value in default_values):
        raise InvalidInputError(
            "`low` and `high` do not apply to an unordered parameter. "
            f"Use a list, such as {list(default_values[:2])}."
        )
    bounds = to_record(override, _Bounds)
    low = min(default_values) if bounds.low is None else bounds.low
    high = max(default_values) if bounds.high is None else bounds.high
    if isinstance(default, CategoricalDimension):
        if values_in_range := tuple(value for value in default.values if low <= value <= high):
            return CategoricalDimension(values=values_in_range)
    elif (low := normalize_value(low)) <= (high := normalize_value(high)):
        if default.log and not low:
            raise InvalidInputError("`low` must be above zero, because sampling is log-uniform.")
        if default.step:
            high = round(low + math.floor((high - low) / default.step + 1e-9) * default.step, 9)
        return replace(default, low=low, high=high)
    raise InvalidInputError(f"the range from {low} to {high} contains no valid value. Widen it.")
