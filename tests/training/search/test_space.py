"""Default search spaces, and user overrides of their dimensions."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rangeline.shared.errors import InvalidInputError
from rangeline.training.architectures import ARCHITECTURES
from rangeline.training.search.space import (
    CategoricalDimension,
    apply_parameters,
    build_search_space,
    get_parameter_value,
)

PUBLISHED_NETWORK_DIMENSIONS = {
    "vgg11": {f"convolutions_{stage}": (0, 10) for stage in range(1, 6)}
    | {
        "width": (1, 4),
        "batch_norm": {False, True},
        "dropout": (0, 0.5, 0.1),
        "hidden_units": {2**power for power in range(7, 14)},
        "pool_size": (1, 10),
    },
    "resnet18": {f"blocks_{stage}": (1, 36) for stage in range(1, 5)}
    | {
        "block": {"basic", "bottleneck"},
        "width": (1, 5),
        "groups": {1, 4, 8, 16, 32, 64},
        "squeeze_excite": {False, True},
        "squeeze_ratio": {4, 8, 16},
    },
    "efficientnet-b0": {
        "depth": (0.1, 4.0, 0.1),
        "width": (0.1, 2.2, 0.1),
        "dropout": (0, 0.6, 0.01),
        "resolution": (32, 250),
    },
    "rlat": {
        "embedding": {64, 128, 256, 512},
        "blocks": (1, 8),
        "depth": {2, 4, 6, 8, 10},
        "position": {"rope", "lape", "t5", "xlnet", "deberta"},
    },
}


def build_space(name, **overrides):
    return build_search_space(
        ARCHITECTURES[name], overrides, search_architecture=name in PUBLISHED_NETWORK_DIMENSIONS
    )


def summarize_dimensions(dimensions):
    return {
        name: set(dimension.values)
        if isinstance(dimension, CategoricalDimension)
        else (dimension.low, dimension.high, *filter(None, [dimension.step]))
        for name, dimension in dimensions.items()
    }


@pytest.mark.parametrize("name", PUBLISHED_NETWORK_DIMENSIONS)
def test_network_dimensions_match_the_papers(name):
    assert summarize_dimensions(build_space(name).network) == PUBLISHED_NETWORK_DIMENSIONS[name]


def test_recipe_dimensions_extend_only_to_include_the_base_recipe():
    recipe = {"weight_decay": 0.01, "optimizer": "adamw", "schedule": "constant"}
    space = build_search_space(
        ARCHITECTURES["lstm"].apply_recipe_overrides(recipe), {}, search_architecture=False
    )
    initializations = {
        f"{scheme}_{distribution}"
        for scheme in ("kaiming", "xavier")
        for distribution in ("normal", "uniform")
    }
    assert summarize_dimensions(space.dimensions) == {
        "batch_size": (1, 512),
        "learning_rate": (1e-5, 1),
        "weight_decay": (1e-6, 0.01),
        "initialization": initializations | {"normal", "uniform", "default"},
        "optimizer": {"adam", "sgd", "sgd_momentum", "rmsprop", "rmsprop_momentum", "adamw"},
        "schedule": {"step", "exponential", "cosine", "constant"},
        "preprocessing": {"none", "gaussian_noise", "gaussian_smoothing"},
    }


@given(st.sampled_from(list(PUBLISHED_NETWORK_DIMENSIONS)), st.data())
def test_every_point_of_a_space_is_a_valid_architecture(name, data):
    point = {}
    for key, dimension in build_space(name).dimensions.items():
        if isinstance(dimension, CategoricalDimension):
            point[key] = data.draw(st.sampled_from(dimension.values))
        else:
            numbers = st.integers if isinstance(dimension.low, int) else st.floats
            point[key] = dimension.find_nearest(data.draw(numbers(dimension.low, dimension.high)))
    architecture = apply_parameters(ARCHITECTURES[name], point)
    assert {key: get_parameter_value(architecture, key) for key in point} == point


def test_values_lists_and_bounds_override_dimensions():
    overrides = {
        "blocks_4": 1,
        "blocks": {"high": 3},
        "groups": {"low": 10},
        "learning_rate": {"low": 1e-3, "high": 1},
        "schedule": ["warm_restarts", "cosine"],
    }
    actual = summarize_dimensions(build_space("resnet18", **overrides).dimensions)
    assert (actual["blocks_1"], actual["blocks_4"], actual["groups"]) == ((1, 3), {1}, {16, 32, 64})
    assert (actual["learning_rate"], actual["schedule"]) == ((1e-3, 1), {"warm_restarts", "cosine"})
    depth = build_space("efficientnet-b0", depth={"low": 1, "high": 1.55}).network["depth"]
    assert (repr(depth.low), depth.high) == ("1.0", 1.5)


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("lstm", {"learning_rat": 1}, "Did you mean 'learning_rate'"),
        ("lstm", {"width": 1}, "`search_architecture`"),
        ("lstm", {"optimizer": []}, "1 to 256 values"),
        ("lstm", {"optimizer": ["lion"]}, "`optimizer`.*lion"),
        ("lstm", {"optimizer": {"low": "adam"}}, "Use a list"),
        ("lstm", {"batch_size": 1.5}, "Expected `int`"),
        ("lstm", {"batch_size": {"min": 2}}, "unknown field `min`"),
        ("lstm", {"batch_size": {"low": 9, "high": 2}}, "from 9 to 2 contains no valid value"),
        ("lstm", {"learning_rate": {"high": float("nan")}}, "`learning_rate`"),
        ("lstm", {"weight_decay": {"low": 0}}, "above zero"),
        ("resnet18", {"blocks": {"high": 37}}, "<= 36"),
    ],
)
def test_invalid_override_is_rejected_with_its_cause(name, overrides, message):
    with pytest.raises(InvalidInputError, match=message):
        build_space(name, **overrides)
