"""RLAT, the lightweight Transformer for range-profile sequences of Wang et al. (2024).

Equation numbers are the paper's. Tensors are shaped (batch, profile, feature).
"""

import math
from itertools import pairwise
from typing import Final, override

import torch
from torch import Tensor, nn

from rangeline.shared.preprocessing import ProfilePreprocessor
from rangeline.training.architectures import RlatSettings
from rangeline.training.networks.base import Network
from rangeline.training.networks.positions import ATTENTION_SCORES

MAX_GROUPS: Final = 8


class Rlat(Network):
    def __init__(
        self, settings: RlatSettings, preprocessor: ProfilePreprocessor, class_count: int
    ) -> None:
        super().__init__()
        max_length, range_cell_count = preprocessor.input_shape
        width = settings.embedding
        self._is_token_per_chip = preprocessor.profiles_per_step > 1
        self.embedding = (
            RangeStem(settings.stem, preprocessor, width)
            if settings.stem
            else nn.Linear(range_cell_count, width)
        )
        self.places = (
            nn.Parameter(0.02 * torch.randn(max_length, width))
            if settings.position == "lape"
            else None
        )
        self.blocks = nn.Sequential(
            *(LatBlock(settings, max_length) for _ in range(settings.blocks))
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, class_count)

    @override
    def extract_features(self, inputs: Tensor) -> Tensor:
        return self._encode_tokens(self.embedding(inputs))

    @override
    def compute_outputs(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits and, if a token is a chip, the stem's features (batch, chip, feature).

        They retain more of a vehicle than the pooled features. Pooling would also make a long track
        of an unknown vehicle look typical.
        """
        if not (isinstance(self.embedding, RangeStem) and self._is_token_per_chip):
            return super().compute_outputs(inputs)
        chip_features = self.embedding.extract_features(inputs)
        tokens = self.embedding.projection(chip_features)
        return self.head(self._encode_tokens(tokens)), chip_features

    def _encode_tokens(self, embedded: Tensor) -> Tensor:
        if self.places is not None:
            embedded = embedded + self.places[: embedded.shape[1]]
        encoded: Tensor = self.norm(self.blocks(embedded))
        return encoded.mean(dim=1)


class RangeStem(nn.Module):
    """An embedding whose convolutions detect scatterers at any range. It is not in the paper.

    The convolutions also merge a chip's cross-range bands, adjacent ones first, so that each
    attention token represents one chip.
    """

    def __init__(
        self, channels: tuple[int, ...], preprocessor: ProfilePreprocessor, width: int
    ) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        band_count, range_cell_count = preprocessor.profiles_per_step, preprocessor.rows
        for stage, (in_channels, out_channels) in enumerate(pairwise((1, *channels)), 1):
            kernel_height = band_count if stage == len(channels) else math.gcd(band_count, 2)
            if kernel_height > 1:  # The padding supports any sequence length.
                layers.append(nn.ZeroPad2d((0, 0, 0, kernel_height - 1)))
            # Conv2d even for a height of 1, because ONNX Runtime has no fast Conv1d kernel.
            kernel_size, stride = (kernel_height, 5), (kernel_height, 2)
            convolution = nn.Conv2d(
                in_channels, out_channels, kernel_size, stride, padding=(0, 2), bias=False
            )
            layers += [convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)]
            band_count //= kernel_height
            range_cell_count = math.ceil(range_cell_count / 2)
        self.convolutions = nn.Sequential(*layers)
        self.projection = nn.Linear(channels[-1] * range_cell_count, width)

    def forward(self, profiles: Tensor) -> Tensor:
        embedded: Tensor = self.projection(self.extract_features(profiles))
        return embedded

    def extract_features(self, profiles: Tensor) -> Tensor:
        """Return the convolutions' output, shape (batch, token, feature)."""
        feature_maps: Tensor = self.convolutions(profiles.unsqueeze(1))
        return feature_maps.permute(0, 2, 3, 1).flatten(2)


class LatBlock(nn.Module):
    """The local-aggregated attention unit (LAU), followed by the light feed-forward network."""

    def __init__(self, settings: RlatSettings, max_length: int) -> None:
        super().__init__()
        width, attention_width = settings.embedding, settings.embedding // 2
        self.aggregate = LocalAggregation(settings)
        self.query, self.key, self.value = (
            nn.Linear(attention_width, attention_width, bias=False) for _ in range(3)
        )
        self.scores = ATTENTION_SCORES[settings.position](attention_width, max_length)
        self.widen = nn.Linear(attention_width, width, bias=False)
        self.feed_forward = nn.Sequential(
            nn.Linear(width, width // 4), nn.ReLU(), nn.Linear(width // 4, width)
        )

    def forward(self, inputs: Tensor) -> Tensor:
        local = self.aggregate(inputs)
        attention = self.scores(self.query(local), self.key(local)).softmax(dim=-1)  # (10)
        enhanced = inputs + self.widen(attention @ self.value(local))  # (11)
        extracted: Tensor = enhanced + self.feed_forward(enhanced)  # (12)
        return extracted


class LocalAggregation(nn.Module):
    """Grouped layers that expand the features, then reduce them to E / 2 (equations 8 and 9)."""

    def __init__(self, settings: RlatSettings) -> None:
        super().__init__()
        width, max_width = settings.embedding, settings.embedding * settings.expansion
        expanding_count = math.ceil(settings.depth / 2)
        reducing_count = settings.depth - expanding_count
        groups = [
            min(2 ** min(layer, expanding_count - 1), MAX_GROUPS) for layer in range(settings.depth)
        ]
        unrounded_widths = [
            width + (max_width - width) * (layer + 1) / expanding_count
            for layer in range(expanding_count)
        ]
        unrounded_widths += [
            max_width + (width / 2 - max_width) * (layer + 1) / reducing_count
            for layer in range(reducing_count)
        ]
        widths = [MAX_GROUPS * round(value / MAX_GROUPS) for value in unrounded_widths]

        self.first = nn.Linear(width, widths[0])
        self.mixers = nn.ModuleList(nn.Sequential(nn.LayerNorm(w), nn.GELU()) for w in widths[:-1])
        self.layers = nn.ModuleList(
            GroupedLinear(width + in_width, out_width, group_count)
            for in_width, out_width, group_count in zip(
                widths, widths[1:], groups[1:], strict=False
            )
        )

    def forward(self, inputs: Tensor) -> Tensor:
        hidden: Tensor = self.first(inputs)
        for mixer, layer in zip(self.mixers, self.layers, strict=True):
            hidden = layer(inputs, mixer(hidden))  # Skip connection from the block's input.
        return hidden


class GroupedLinear(nn.Module):
    """A block-diagonal linear layer. Each group receives an equal slice of every input tensor."""

    def __init__(self, in_width: int, out_width: int, group_count: int) -> None:
        super().__init__()
        self.groups = nn.ModuleList(
            nn.Linear(in_width // group_count, out_width // group_count) for _ in range(group_count)
        )

    def forward(self, *inputs: Tensor) -> Tensor:
        if len(self.groups) == 1:
            output: Tensor = self.groups[0](torch.cat(inputs, dim=-1))
            return output
        # `int` makes the split size a constant of the exported graph.
        input_slices = [
            torch.split(x, int(x.shape[-1]) // len(self.groups), dim=-1) for x in inputs
        ]
        outputs = [
            group(torch.cat(group_inputs, dim=-1))
            for group, *group_inputs in zip(self.groups, *input_slices, strict=True)
        ]
        return torch.cat(outputs, dim=-1)
