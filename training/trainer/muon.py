"""The Muon optimiser (Jordan et al., 2024), which reaches Adam's accuracy in fewer steps.

`torch.optim.Muon` supports neither convolutions nor biases, and computes in bfloat16, which most
CPUs emulate.
"""

import math
from collections.abc import Iterable
from typing import Final, override

import torch
from torch import Tensor, optim

_MOMENTUM: Final = 0.9
_NEWTON_SCHULZ_COEFFICIENTS: Final = (3.4445, -4.775, 2.0315)
"""An odd quintic polynomial whose iteration maps any singular value in (0, 1] close to 1."""
_ITERATION_COUNT: Final = 5
_ADAM_RMS: Final = 0.2
"""Typical RMS of an Adam update. Muon's updates are scaled to it to share one learning rate."""
_MIN_MATRIX_DIMENSION: Final = 16
"""Matrices with a smaller dimension, such as a classifier head's, are updated by AdamW."""


class Muon(optim.AdamW):
    """AdamW, except that matrices and convolutions follow their orthogonalised momentum."""

    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(parameters, lr=lr, weight_decay=weight_decay, fused=True)
        (group,) = self.param_groups
        self._matrices = [
            weights
            for weights in group["params"]
            if weights.ndim > 1 and min(len(weights), weights[0].numel()) >= _MIN_MATRIX_DIMENSION
        ]

    @override
    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        learning_rate, weight_decay = (self.param_groups[0][key] for key in ("lr", "weight_decay"))
        for matrix in self._matrices:
            if (gradient := matrix.grad) is None:
                continue
            if not (state := self.state[matrix]):
                state.update(step=torch.zeros(()), momentum=torch.zeros_like(matrix))
            nesterov_gradient = gradient.lerp_(
                state["momentum"].lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM
            )
            update = orthogonalize_matrix(nesterov_gradient.flatten(1))
            step_size = learning_rate * _ADAM_RMS * math.sqrt(max(update.shape))
            matrix.mul_(1 - learning_rate * weight_decay).sub_(
                update.reshape(matrix.shape), alpha=step_size
            )
            matrix.grad = None  # AdamW skips parameters without a gradient.
        super().step()


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Return `matrix` with all singular values mapped close to 1, by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (torch.linalg.matrix_norm(matrix) + 1e-12)
    for _ in range(_ITERATION_COUNT):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=linear)
    return matrix
