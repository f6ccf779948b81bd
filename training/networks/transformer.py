"""The plain Transformer encoder, with one token for each profile."""

from typing import override

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from rangeline.shared.preprocessing import ProfilePreprocessor
from rangeline.training.architectures.baseline_settings import TransformerSettings
from rangeline.training.networks.base import Network


class Transformer(Network):
    def __init__(
        self, settings: TransformerSettings, preprocessor: ProfilePreprocessor, class_count: int
    ) -> None:
        super().__init__()
        max_length, range_cell_count = preprocessor.input_shape
        self.gain = range_cell_count**0.5  # Scales unit energy to unit variance.
        self.embed = nn.Linear(range_cell_count, settings.width)
        self.positions = nn.Parameter(torch.randn(max_length, settings.width) * 0.02)
        blocks = (
            Block(settings.width, settings.heads, qkv_bias=True, proj_drop=settings.dropout)
            for _ in range(settings.depth)
        )
        self.layers = nn.Sequential(*blocks, nn.LayerNorm(settings.width))
        self.head = nn.Linear(settings.width, class_count)

    @override
    def extract_features(self, inputs: Tensor) -> Tensor:
        tokens = self.embed(inputs * self.gain) + self.positions[: inputs.shape[1]]
        per_profile: Tensor = self.layers(tokens)
        return per_profile.mean(dim=1)
