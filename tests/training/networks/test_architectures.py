"""Tests over the architecture table. `python tests/zoo.py` also trains and exports every entry."""

import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from rangeline.shared.errors import InvalidInputError, NotFoundError
from rangeline.shared.models.recognizer import Graph
from rangeline.training.architectures import ARCHITECTURES, find_architecture
from rangeline.training.export.onnx_export import export_graph
from rangeline.training.networks.vgg import GridPool
from rangeline.training.trainer import require_exportable
from zoo import check_training_step_and_export

BASELINES = ("lstm", "gru", "1d-cnn", "tcn", "gmlp", "xcm", "transformer")
TABLE_3_NAMES = [
    name
    for name, architecture in ARCHITECTURES.items()
    if architecture.input_kind == "image" and architecture.paper_parameters
]
REDUCED_SETTINGS = {
    "vgg": {"hidden_units": 128},
    "densenet": {"layers": [2, 2]},
    **{name: {"blocks": [2, 1, 1, 1]} for name in ("resnext", "se-resnet", "senet", "wide-resnet")},
}
"""Overrides that retain each family's layer types with fewer parameters."""


@cache
def build_meta_network(name):
    with torch.device("meta"):
        return ARCHITECTURES[name].build_network(10)


def count_parameters(network):
    return sum(parameter.numel() for parameter in network.parameters())


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture_builds_on_meta_device_and_is_exportable(name):
    assert require_exportable(ARCHITECTURES[name], 10) >= 4 * count_parameters(
        build_meta_network(name)
    )
    assert all(tensor.is_meta for tensor in build_meta_network(name).state_dict().values())
    assert find_architecture(name) is ARCHITECTURES[name]


@pytest.mark.parametrize(
    "family", dict.fromkeys(architecture.family for architecture in ARCHITECTURES.values())
)
def test_smallest_family_member_trains_and_exports(family):
    members = [
        architecture for architecture in ARCHITECTURES.values() if architecture.family == family
    ]
    smallest = min(
        members, key=lambda architecture: count_parameters(build_meta_network(architecture.name))
    )
    check_training_step_and_export(
        smallest.apply_recipe_overrides({"network": REDUCED_SETTINGS.get(family, {})})
    )


@pytest.mark.parametrize("name", BASELINES)
def test_baseline_has_published_size_and_accepts_every_length(name):
    architecture = ARCHITECTURES[name]
    network = architecture.build_network(10).eval()
    assert count_parameters(network) == pytest.approx(architecture.paper_parameters, rel=0.1)
    graph = Graph(export_graph(network, architecture.preprocessor.input_shape))
    for length in range(1, 33):
        inputs = nn.functional.normalize(
            torch.randn(2, length, architecture.preprocessor.rows), dim=-1
        )
        runtime_logits = graph.compute_outputs(list(inputs.numpy()), ["logits"])
        np.testing.assert_allclose(runtime_logits, network(inputs).detach(), atol=1e-4)


def test_sarnet_exports_feature_maps_for_ood_detection():
    architecture = ARCHITECTURES["sarnet"]
    input_shape = architecture.preprocessor.input_shape
    graph = Graph(export_graph(architecture.build_network(3), input_shape))
    features = graph.compute_outputs([np.ones(input_shape, np.float32)], ["features"])
    assert features.shape == (1, architecture.settings.channels[-1] * 4 * 4)


def test_table_3_is_complete_and_vgg_parameter_counts_match():
    assert len(TABLE_3_NAMES) == 53
    assert count_parameters(build_meta_network("vgg11")) == 128_811_658
    assert count_parameters(build_meta_network("vgg-has")) == 442_070_026


@pytest.mark.parametrize("name", [name for name in TABLE_3_NAMES if re.search("resne[tx]", name)])
def test_resnet_differs_from_paper_only_in_biases_and_shortcut_norms(name):
    modules = dict(build_meta_network(name).named_modules())
    bias_count = sum(
        module.out_channels
        for module in modules.values()
        if isinstance(module, nn.Conv2d) and module.bias is None
    )
    norm_parameter_count = sum(
        count_parameters(module)
        for path, module in modules.items()
        if path.endswith("downsample.1")
    )
    assert (
        count_parameters(build_meta_network(name)) + bias_count - norm_parameter_count
        == ARCHITECTURES[name].paper_parameters
    )


def test_docs_list_actual_and_published_parameter_counts():
    page = (Path(__file__).parents[3] / "docs" / "architectures.md").read_text()
    for name in (*BASELINES, *TABLE_3_NAMES):
        parameter_count, paper_count = (
            count_parameters(build_meta_network(name)),
            ARCHITECTURES[name].paper_parameters,
        )
        assert f"| `{name}` | {parameter_count:,} | {paper_count:,} |" in page


@pytest.mark.parametrize(
    ("name", "network", "size"),
    [
        ("vgg11", {"convolutions": [0] * 5, "hidden_units": 128, "pool_size": 10}, 64),
        ("vgg11", {"hidden_units": 128, "pool_size": 3, "batch_norm": False}, 17),
        ("resnet18", {"blocks": [1] * 4, "groups": 64, "squeeze_excite": True}, 32),
        ("resnet50", {"blocks": [1] * 4, "groups": 4, "squeeze_excite": True, "width": 3}, 32),
        ("efficientnet-b0", {"depth": 0.1, "width": 0.1, "dropout": 0.6}, 250),
        ("efficientnet-b0", {"depth": 0.1, "width": 2.2}, 33),
    ],
)
def test_extreme_table_2_settings_train_and_export(name, network, size):
    overrides = {"network": network, "front_end": {"rows": size, "columns": size}}
    check_training_step_and_export(ARCHITECTURES[name].apply_recipe_overrides(overrides))


def test_deepest_table_2_networks_build():
    deepest = {"resnet18": {"blocks": [36] * 4}, "efficientnet-b0": {"depth": 4.0}}
    for name, network in deepest.items():
        weight_bytes = require_exportable(
            ARCHITECTURES[name].apply_recipe_overrides({"network": network}), 10
        )
        assert weight_bytes > 3 * 4 * count_parameters(build_meta_network(name))


def test_largest_table_2_vgg_exceeds_onnx_size_limit():
    largest = {"convolutions": [10] * 5, "width": 4, "hidden_units": 8192, "pool_size": 10}
    with pytest.raises(InvalidInputError, match="2 GiB"):
        require_exportable(ARCHITECTURES["vgg11"].apply_recipe_overrides({"network": largest}), 10)


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("resnet18", {"network": {"groups": 3}}, "groups"),
        ("vgg11", {"network": {"width": 5}}, "width"),
        ("transformer", {"network": {"heads": 7}}, "multiple of heads"),
        ("alexnet", {"front_end": {"rows": 62}}, "at least 63"),
        ("densenet121", {"front_end": {"rows": 28}}, "at least 29"),
        ("squeezenet", {"front_end": {"columns": 20}}, "at least 21"),
    ],
)
def test_invalid_sizes_are_rejected(name, overrides, message):
    with pytest.raises(InvalidInputError, match=message):
        require_exportable(ARCHITECTURES[name].apply_recipe_overrides(overrides), 10)


@pytest.mark.parametrize(
    ("name", "size"), [("alexnet", 63), ("densenet121", 29), ("squeezenet", 21)]
)
def test_minimum_input_size_is_accepted(name, size):
    architecture = ARCHITECTURES[name].apply_recipe_overrides(
        {"front_end": {"rows": size, "columns": size}}
    )
    with torch.device("meta"):
        assert architecture.build_network(3).eval()(torch.empty(1, 1, size, size)).shape == (1, 3)


@pytest.mark.parametrize(("rows", "columns", "size"), [(2, 2, 7), (9, 5, 4), (4, 4, 1)])
def test_grid_pool_matches_adaptive_average_pooling(rows, columns, size):
    feature_maps = torch.randn(2, 3, rows, columns)
    torch.testing.assert_close(
        GridPool(rows, columns, size)(feature_maps), nn.AdaptiveAvgPool2d(size)(feature_maps)
    )


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("ShuffleNet-V2_0.5x", "shufflenet-v2-0.5x"),
        ("efficientnet_b0", "efficientnet-b0"),
        ("VGG HAS", "vgg-has"),
        ("WideResNet50", "wide-resnet50"),
        ("1D_CNN", "1d-cnn"),
    ],
)
def test_lookup_ignores_case_and_punctuation(spelling, name):
    assert find_architecture(spelling).name == name


def test_unknown_name_error_suggests_closest_match():
    with pytest.raises(NotFoundError, match="Did you mean 'resnext50-32'"):
        find_architecture("resnext50_32x4d")
