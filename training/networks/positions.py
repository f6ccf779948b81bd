"""The five position encodings that the RLAT paper compares, as attention score modules.

Axes: b is the batch, q the query position, k the key position and d the attention width.
"""

import math
from collections.abc import Callable, Mapping
from typing import Final, override

import torch
from torch import Tensor, nn


class AttentionScores(nn.Module):
    """Scaled dot-product scores (b, q, k) of queries (b, q, d) and keys (b, k, d).

    This base class encodes no position.
    """

    def __init__(self, width: int, max_length: int) -> None:
        super().__init__()
        self.scale = 1 / math.sqrt(width)

    def forward(self, queries: Tensor, keys: Tensor) -> Tensor:
        return self.compute_dot_products(queries, keys) * self.scale

    def compute_dot_products(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Return the unscaled attention scores, shape (b, q, k)."""
        return queries @ keys.transpose(1, 2)


class RotaryScores(AttentionScores):
    """RoPE: rotates each feature pair by an angle proportional to its position (equation 6)."""

    cos: Tensor
    sin: Tensor
    quarter_turn: Tensor

    def __init__(self, width: int, max_length: int) -> None:
        super().__init__(width, max_length)
        pair_angles = _compute_sinusoid_angles(torch.arange(max_length), width)
        angles = pair_angles.repeat_interleave(2, dim=1)
        # As a matrix product, the swap within each pair is one ONNX node instead of a dozen.
        pair_rotation = torch.kron(torch.eye(width // 2), torch.tensor([[0.0, 1.0], [-1.0, 0.0]]))
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)
        self.register_buffer("quarter_turn", pair_rotation, persistent=False)

    @override
    def compute_dot_products(self, queries: Tensor, keys: Tensor) -> Tensor:
        length = queries.shape[1]
        cos, sin = self.cos[:length], self.sin[:length]
        rotated = (x * cos + (x @ self.quarter_turn) * sin for x in (queries, keys))
        return super().compute_dot_products(*rotated)


class _RelativeScores(AttentionScores):
    """The base of encodings that have a table row for each offset q − k."""

    rows: Tensor

    def __init__(self, width: int, max_length: int) -> None:
        super().__init__(width, max_length)
        positions = torch.arange(max_length)
        self.offsets = torch.arange(1 - max_length, max_length)
        row_indices = positions[:, None] - positions + max_length - 1
        self.register_buffer("rows", row_indices, persistent=False)

    def gather_by_offset(self, table: Tensor, length: int) -> Tensor:
        """Return the row of `table` for each query-key offset, shape (`length`, `length`, ...)."""
        return table[self.rows[:length, :length]]


class T5Scores(_RelativeScores):
    """T5: adds a learned bias for each bucket of offsets.

    Each distance below `exact_count` has a separate bucket; larger ones are binned logarithmically
    up to `max_distance`.
    """

    buckets: Tensor

    def __init__(
        self, width: int, max_length: int, exact_count: int = 8, max_distance: int = 128
    ) -> None:
        super().__init__(width, max_length)
        distance = self.offsets.abs()
        log_ratio = (distance.clamp(min=exact_count) / exact_count).log()
        log_fraction = log_ratio / math.log(max_distance / exact_count)
        log_buckets = (exact_count * (1 + log_fraction)).long().clamp(max=2 * exact_count - 1)
        buckets = torch.where(distance < exact_count, distance, log_buckets)
        buckets += 2 * exact_count * (self.offsets < 0)
        self.register_buffer("buckets", buckets, persistent=False)
        self.bias = nn.Parameter(torch.zeros(4 * exact_count))

    def forward(self, queries: Tensor, keys: Tensor) -> Tensor:
        bias = self.gather_by_offset(self.bias[self.buckets], queries.shape[1])
        return super().forward(queries, keys) + bias


class XlnetScores(_RelativeScores):
    """XLNet: projected sinusoids of the offset, with learned content and position query biases."""

    sinusoids: Tensor

    def __init__(self, width: int, max_length: int) -> None:
        super().__init__(width, max_length)
        angles = _compute_sinusoid_angles(self.offsets, width)
        sinusoids = torch.cat([angles.sin(), angles.cos()], dim=1)
        self.register_buffer("sinusoids", sinusoids, persistent=False)
        self.place_key = nn.Linear(width, width, bias=False)
        self.content_query = nn.Parameter(torch.zeros(width))
        self.place_query = nn.Parameter(torch.zeros(width))

    @override
    def compute_dot_products(self, queries: Tensor, keys: Tensor) -> Tensor:
        position_keys = self.gather_by_offset(self.place_key(self.sinusoids), queries.shape[1])
        position_scores = _multiply_by_offset_embeddings(queries + self.place_query, position_keys)
        return super().compute_dot_products(queries + self.content_query, keys) + position_scores


class DebertaScores(_RelativeScores):
    """DeBERTa: sums content-content, content-position and position-content scores."""

    def __init__(self, width: int, max_length: int) -> None:
        super().__init__(width, max_length)
        self.scale = 1 / math.sqrt(3 * width)
        self.places = nn.Parameter(0.02 * torch.randn(len(self.offsets), width))
        self.place_query = nn.Linear(width, width, bias=False)
        self.place_key = nn.Linear(width, width, bias=False)

    @override
    def compute_dot_products(self, queries: Tensor, keys: Tensor) -> Tensor:
        length = queries.shape[1]
        content_to_position = _multiply_by_offset_embeddings(
            queries, self.gather_by_offset(self.place_key(self.places), length)
        )
        position_to_content = _multiply_by_offset_embeddings(
            keys, self.gather_by_offset(self.place_query(self.places), length)
        )
        return (
            super().compute_dot_products(queries, keys)
            + content_to_position
            + position_to_content.transpose(1, 2)
        )


ATTENTION_SCORES: Final[Mapping[str, Callable[[int, int], AttentionScores]]] = {
    "rope": RotaryScores,
    "lape": AttentionScores,  # `Rlat` adds learned absolute positions to the embedding.
    "t5": T5Scores,
    "xlnet": XlnetScores,
    "deberta": DebertaScores,
}


def _compute_sinusoid_angles(positions: Tensor, width: int) -> Tensor:
    """Return position · 10000^(−2i / `width`) in radians, shape (position, `width` / 2)."""
    return torch.outer(positions.float(), 10_000 ** (-torch.arange(0, width, 2) / width))


def _multiply_by_offset_embeddings(vectors: Tensor, table: Tensor) -> Tensor:
    """Return the dot products (b, q, k) of `vectors` (b, q, d) and the `table` (q, k, d)."""
    return (vectors.transpose(0, 1) @ table.transpose(1, 2)).transpose(0, 1)
