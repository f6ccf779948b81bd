"""Learning rate schedules, initialisation, optimisers and input filters."""

import math
from typing import get_args

import pytest
import torch

from rangeline.training import recipes
from rangeline.training.architectures import ARCHITECTURES
from rangeline.training.export.onnx_export import export_graph
from rangeline.training.recipes import Recipe
from rangeline.training.trainer.muon import orthogonalize_matrix
from rangeline.training.trainer.optimization import (
    build_network,
    build_optimizer,
    compute_learning_rate,
)


@pytest.mark.parametrize(
    ("schedule", "rate_by_epoch"),
    [
        ("constant", {0: 1, 59: 1}),
        ("step", {19: 1, 20: 0.1, 40: 0.01}),
        ("exponential", {0: 1, 30: 0.1}),
        ("cosine", {0: 1, 30: 0.5, 60: 0}),
        ("warm_restarts", {0: 1, 5: 0.5, 10: 1, 20: 0.5, 30: 1, 50: 0.5}),
    ],
)
def test_schedule_gives_expected_learning_rates(schedule, rate_by_epoch):
    recipe = Recipe(epochs=60, learning_rate=1.0, schedule=schedule)
    rates = {epoch: compute_learning_rate(recipe, 7 * epoch, 7) for epoch in rate_by_epoch}
    assert rates == pytest.approx(rate_by_epoch)


def test_initialization_has_expected_standard_deviation():
    fan_in, fan_out = 64 * 9, 128 * 9
    expected_deviations = {"normal": 1, "uniform": 3**-0.5, "default": (3 * fan_in) ** -0.5}
    for distribution in "normal", "uniform":
        expected_deviations[f"kaiming_{distribution}"] = math.sqrt(2 / fan_in)
        expected_deviations[f"xavier_{distribution}"] = math.sqrt(2 / (fan_in + fan_out))
    for name in get_args(recipes.Initialization):
        network = build_network(
            ARCHITECTURES["sarnet"].apply_recipe_overrides({"initialization": name}), 3
        )
        weight = next(p for p in network.parameters() if p.shape == (128, 64, 3, 3)).detach()
        assert weight.std() == pytest.approx(expected_deviations[name], rel=0.02)
        assert (weight.max() > 2 * weight.std()) == name.endswith("normal")


@pytest.mark.parametrize("optimizer", get_args(recipes.Optimizer))
def test_optimizer_reduces_loss(optimizer):
    architecture = ARCHITECTURES["rlat"].apply_recipe_overrides(
        {"optimizer": optimizer, "learning_rate": 1e-4}
    )
    network, labels = build_network(architecture, 3), torch.tensor([0, 1, 2, 0])
    torch_optimizer, inputs, losses = (
        build_optimizer(network, architecture.recipe),
        torch.randn(4, 2, 64),
        [],
    )
    for _ in range(4):
        torch_optimizer.zero_grad()
        losses.append(torch.nn.functional.cross_entropy(network(inputs), labels))
        losses[-1].backward()
        torch_optimizer.step()
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("shape", [(16, 80), (80, 16)])
def test_orthogonalization_maps_singular_values_close_to_one(shape):
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    update = orthogonalize_matrix(left * torch.logspace(2, 0.5, 16) @ right)
    in_singular_basis = left.T @ update @ right.T
    torch.testing.assert_close(in_singular_basis, torch.eye(16), atol=0.35, rtol=0)


@pytest.mark.parametrize("name", ["rlat", "sarnet"])
def test_input_smoothing_applies_in_inference_and_noise_only_in_training(name):
    plain, noisy, smooth = (
        build_network(
            ARCHITECTURES[name].apply_recipe_overrides({"preprocessing": choice}), 3
        ).eval()
        for choice in get_args(recipes.Preprocessing)
    )
    shape = ARCHITECTURES[name].preprocessor.input_shape
    inputs = torch.randn(2, *shape)
    assert torch.equal(noisy(inputs), plain(inputs))
    assert not torch.equal(smooth(inputs), plain(inputs))
    assert not torch.equal(noisy.train()(inputs), plain.train()(inputs))
    export_graph(smooth, shape)
