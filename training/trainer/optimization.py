"""Implements the recipe options of Melzer et al.'s Table 1, and the RLAT paper's loss targets."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Final, override

import torch
from torch import Tensor, nn, optim

from rangeline.training.architectures import Architecture
from rangeline.training.networks.base import Network
from rangeline.training.recipes import Initialization, Optimizer, Preprocessing, Recipe, Schedule
from rangeline.training.trainer.muon import Muon

_NOISE_SIGMA: Final = 0.1
_SMOOTHING_SIGMA_PIXELS: Final = 0.75
_FIRST_RESTART_EPOCHS: Final = 10

_INITIALIZATIONS: Final[Mapping[Initialization, Callable[[Tensor], object]]] = {
    "normal": nn.init.normal_,
    "uniform": partial(nn.init.uniform_, a=-1.0, b=1.0),
    "kaiming_normal": nn.init.kaiming_normal_,
    "kaiming_uniform": nn.init.kaiming_uniform_,
    "xavier_normal": nn.init.xavier_normal_,
    "xavier_uniform": nn.init.xavier_uniform_,
}
_OPTIMIZERS: Final[Mapping[Optimizer, Callable[..., optim.Optimizer]]] = {
    "adam": partial(optim.Adam, fused=True),
    "adamw": partial(optim.AdamW, fused=True),
    "muon": Muon,
    "sgd": optim.SGD,
    "sgd_momentum": partial(optim.SGD, momentum=0.9),
    "rmsprop": optim.RMSprop,
    "rmsprop_momentum": partial(optim.RMSprop, momentum=0.9),
}


def _compute_cosine_decay(progress: float) -> float:
    """Return a learning rate factor that falls from 1 to 0 as `progress` rises from 0 to 1."""
    return (1 + math.cos(math.pi * progress)) / 2


def _compute_warm_restart_decay(epoch: float, epochs: int) -> float:
    """Return the learning rate factor at `epoch`, for cosine cycles of 10, 20, 40, ... epochs."""
    position = epoch / _FIRST_RESTART_EPOCHS + 1
    return _compute_cosine_decay(position / 2 ** math.floor(math.log2(position)) - 1)


_SCHEDULES: Final[Mapping[Schedule, Callable[[float, int], float]]] = {
    "constant": lambda epoch, epochs: 1.0,
    "step": lambda epoch, epochs: 0.1 ** math.floor(3 * epoch / epochs),
    "exponential": lambda epoch, epochs: 0.01 ** (epoch / epochs),
    "cosine": lambda epoch, epochs: _compute_cosine_decay(epoch / epochs),
    "warm_restarts": _compute_warm_restart_decay,
}


def build_network(architecture: Architecture, class_count: int) -> Network:
    """Seed torch and build a network with the recipe's `initialization` and `preprocessing`."""
    recipe = architecture.recipe
    torch.manual_seed(recipe.seed)
    network = architecture.build_network(class_count)
    if recipe.initialization != "default":
        for name, parameter in network.named_parameters():
            if parameter.ndim > 1 and "weight" in name:
                _INITIALIZATIONS[recipe.initialization](parameter)
    return (
        network
        if recipe.preprocessing == "none"
        else InputFilteredNetwork(network, recipe.preprocessing)
    )


def build_optimizer(network: Network, recipe: Recipe) -> optim.Optimizer:
    return _OPTIMIZERS[recipe.optimizer](
        network.parameters(), lr=recipe.learning_rate, weight_decay=recipe.weight_decay
    )


def compute_learning_rate(recipe: Recipe, step: int, steps_per_epoch: int) -> float:
    """Return the learning rate at `step`, including warm-up and decay.

    It depends only on the arguments, so a checkpoint needs no scheduler state.
    """
    warmup_steps = recipe.warmup * recipe.epochs * steps_per_epoch
    warmup_factor = min((step + 1) / (warmup_steps + 1), 1.0)
    decay = _SCHEDULES[recipe.schedule](step / steps_per_epoch, recipe.epochs)
    return recipe.learning_rate * warmup_factor * decay


def compute_smoothed_targets(labels: Tensor, class_count: int, epsilon: float) -> Tensor:
    """Return targets (batch, class): 1 − ε for the label, and ε shared by the other classes.

    This is the RLAT paper's equation 15. PyTorch's label smoothing also gives the label part of ε.
    """
    targets = torch.full(
        (len(labels), class_count), epsilon / (class_count - 1), device=labels.device
    )
    return targets.scatter_(1, labels[:, None], 1 - epsilon)


class InputFilteredNetwork(Network):
    """Applies Gaussian noise or smoothing to the input of `network`.

    Noise is added only in training. Smoothing is exported with the graph, so serving applies it
    too.
    """

    kernel: Tensor

    def __init__(self, network: Network, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.network, self.preprocessing = network, preprocessing
        taps = (-0.5 * (torch.arange(-2, 3) / _SMOOTHING_SIGMA_PIXELS) ** 2).exp()
        self.register_buffer("kernel", taps / taps.sum(), persistent=False)

    @property
    def head(self) -> nn.Module:  # type: ignore[override]
        return self.network.head

    @override
    def extract_features(self, inputs: Tensor) -> Tensor:
        return self.network.extract_features(self._filter_inputs(inputs))

    @override
    def compute_outputs(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return self.network.compute_outputs(self._filter_inputs(inputs))

    def _filter_inputs(self, inputs: Tensor) -> Tensor:
        if self.preprocessing == "gaussian_smoothing":
            return self._smooth_inputs(inputs)
        if self.training:
            return inputs + _NOISE_SIGMA * inputs.std() * torch.randn_like(inputs)
        return inputs

    def _smooth_inputs(self, inputs: Tensor) -> Tensor:
        if inputs.ndim == 3:  # Profiles are smoothed along range only.
            range_kernel = self.kernel.reshape(1, 1, 1, -1)
            return torch.conv2d(inputs.unsqueeze(1), range_kernel, padding=(0, 2)).flatten(1, 2)
        return torch.conv2d(inputs, (self.kernel[:, None] * self.kernel)[None, None], padding=2)
