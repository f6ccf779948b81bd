"""gMLP: dense layers gated by a learned linear mixture of the sequence positions."""

from typing import override

import torch
from torch import Tensor, nn

from rangeline.shared.preprocessing import ProfilePreprocessor
from rangeline.training.architectures.baseline_settings import GmlpSettings
from rangeline.training.networks.base import Network


class GatedBlock(nn.Module):
    """A residual block with a spatial gating unit, on shape (batch, profile, width).

    A sequence shorter than `max_length` uses the top-left submatrix of `mixing`.
    """

    def __init__(self, settings: GmlpSettings, max_length: int) -> None:
        super().__init__()
        self.expand = nn.Sequential(
            nn.LayerNorm(settings.width),
            nn.Linear(settings.width, 2 * settings.gate_width),
            nn.GELU(),
        )
        self.gate_norm = nn.LayerNorm(settings.gate_width)
        # The gate is initialised near 1, so the block starts as a plain feed-forward layer.
        self.mixing = nn.Parameter(torch.randn(max_length, max_length) * 1e-3)
        self.gate_bias = nn.Parameter(torch.ones(max_length, 1))
        self.project = nn.Linear(settings.gate_width, settings.width)

    def forward(self, inputs: Tensor) -> Tensor:
        length = inputs.shape[1]
        values, gate = self.expand(inputs).chunk(2, dim=-1)
        gate = self.mixing[:length, :length] @ self.gate_norm(gate) + self.gate_bias[:length]
        projected: Tensor = self.project(values * gate)
        return inputs + projected


class Gmlp(Network):
    def __init__(
        self, settings: GmlpSettings, preprocessor: ProfilePreprocessor, class_count: int
    ) -> None:
        super().__init__()
        max_length, range_cell_count = preprocessor.input_shape
        self.gain = range_cell_count**0.5  # Scales unit energy to unit variance.
        self.layers = nn.Sequential(
            nn.Linear(range_cell_count, settings.width),
            *(GatedBlock(settings, max_length) for _ in range(settings.depth)),
            nn.LayerNorm(settings.width),
        )
        self.head = nn.Linear(settings.width, class_count)

    @override
    def extract_features(self, inputs: Tensor) -> Tensor:
        per_profile: Tensor = self.layers(inputs * self.gain)
        return per_profile.mean(dim=1)
