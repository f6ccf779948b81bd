"""Tests of RLAT against the paper's equations."""

import math

import pytest
import torch

from rangeline.training.architectures import ARCHITECTURES
from rangeline.training.export.onnx_export import export_graph
from rangeline.training.networks.positions import ATTENTION_SCORES, RotaryScores
from rangeline.training.networks.rlat import GroupedLinear
from rangeline.training.trainer.optimization import compute_smoothed_targets

RLAT_NAMES = [name for name, architecture in ARCHITECTURES.items() if architecture.family == "rlat"]


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.mark.parametrize("position", ["rope", "t5", "xlnet", "deberta"])
def test_scores_depend_only_on_relative_position(position):
    score_module = ATTENTION_SCORES[position](16, 32)
    for parameter in score_module.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    query, key = torch.randn(2, 1, 1, 16).expand(2, 1, 32, 16)
    scores = score_module(query, key)[0]
    torch.testing.assert_close(scores[1:, 1:], scores[:-1, :-1], atol=1e-4, rtol=0)
    assert scores[0].std() > 0.05


def test_rope_matches_rotary_matrix_of_equation_6():
    def build_rotation_matrix(position):
        angles = [position * 10_000 ** (-2 * i / 8) for i in range(4)]
        pairs = [[[math.cos(a), -math.sin(a)], [math.sin(a), math.cos(a)]] for a in angles]
        return torch.block_diag(*torch.tensor(pairs))

    queries, keys = torch.randn(2, 1, 6, 8)
    expected = (
        (build_rotation_matrix(5) @ queries[0, 5])
        @ (build_rotation_matrix(2) @ keys[0, 2])
        / math.sqrt(8)
    )
    torch.testing.assert_close(RotaryScores(8, 32)(queries, keys)[0, 5, 2], expected)


def test_grouped_linear_equals_block_diagonal_matrix():
    layer, inputs = GroupedLinear(24, 12, group_count=4), torch.randn(3, 5, 24)
    matrix = torch.block_diag(*(group.weight for group in layer.groups))
    bias = torch.cat([group.bias for group in layer.groups])
    assert matrix.count_nonzero() == 24 * 12 // 4
    torch.testing.assert_close(layer(inputs), inputs @ matrix.T + bias)


def test_smoothed_targets_match_equation_15():
    targets = compute_smoothed_targets(torch.tensor([2, 0]), 3, 0.1)
    torch.testing.assert_close(targets, torch.tensor([[0.05, 0.05, 0.9], [0.9, 0.05, 0.05]]))


def test_paper_variant_has_published_size_and_group_counts():
    architecture = ARCHITECTURES["rlat-paper"]
    network = architecture.build_network(10)
    parameter_count = sum(parameter.numel() for parameter in network.parameters())
    assert parameter_count == pytest.approx(architecture.paper_parameters, rel=0.05)
    later_layers = network.blocks[0].aggregate.layers
    assert [len(layer.groups) for layer in later_layers] == [2, 4, 4, 4, 4]


@pytest.mark.parametrize("name", RLAT_NAMES)
def test_variant_depends_on_profile_order_and_exports(name):
    architecture = ARCHITECTURES[name]
    network = architecture.build_network(3).eval()
    for parameter in network.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    inputs = torch.randn(1, *architecture.preprocessor.input_shape)
    assert (network(inputs) - network(inputs.flip(1))).abs().max() > 1e-4
    export_graph(network, architecture.preprocessor.input_shape)


@pytest.mark.parametrize("strips", [1, 4, 5, 8, 12])
def test_stem_embeds_each_chip_as_one_independent_token(strips):
    architecture = ARCHITECTURES["rlat"].apply_recipe_overrides({"front_end": {"strips": strips}})
    stem, chips = architecture.build_network(3).eval().embedding, torch.randn(3, 2, strips, 64)
    separate_tokens = torch.cat([stem(chip) for chip in chips], dim=1)
    assert separate_tokens.shape == (2, 3, 64)
    torch.testing.assert_close(stem(torch.cat(list(chips), dim=1)), separate_tokens)


@pytest.mark.parametrize("embedding", [16, 48, 512])
@pytest.mark.parametrize("depth", [2, 3, 10])
def test_any_embedding_and_depth_builds(embedding, depth):
    sizes = {"embedding": embedding, "depth": depth, "blocks": 1}
    architecture = ARCHITECTURES["rlat-paper"].apply_recipe_overrides({"network": sizes})
    assert architecture.build_network(4)(torch.randn(2, 3, 128)).shape == (2, 4)
