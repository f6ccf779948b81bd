"""Saves and restores the training state between epochs, in one safetensors file."""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

import safetensors.torch
import torch
from torch import Tensor

from rangeline.shared.errors import UnavailableError
from rangeline.shared.files import replace_atomically
from rangeline.training.networks.base import Network

_SAVE_INTERVAL_FACTOR: Final = 50
"""The minimum interval between saves, as a multiple of the last save's duration."""


@dataclass(kw_only=True, slots=True)
class TrainingState:
    network: Network
    optimizer: torch.optim.Optimizer
    epoch: int = 0
    """Number of completed epochs."""
    validation_accuracy: float = 0.0
    """Validation accuracy of the weights that `Recipe.keep` selects."""
    best_weights: dict[str, Tensor] = field(default_factory=dict)


class Checkpoint:
    """A checkpoint file that is restored only if it was saved with the same `identity`.

    `identity` is a hash of the architecture, the recipe and the data.
    """

    def __init__(self, path: Path, identity: str) -> None:
        self._path, self._identity = path, identity
        self._next_save_time = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next_save_time

    def save_state(self, state: TrainingState) -> None:
        """Replace the file. After a write error, the previous checkpoint is still valid."""
        start_time = time.monotonic()
        groups = {"network": state.network.state_dict(), "best": state.best_weights}
        groups |= {
            str(index): values for index, values in state.optimizer.state_dict()["state"].items()
        }
        tensors = {
            f"{group}/{name}": tensor.cpu().contiguous()
            for group, members in groups.items()
            for name, tensor in members.items()
        }
        metadata = {
            "identity": self._identity,
            "epoch": str(state.epoch),
            "score": repr(state.validation_accuracy),
        }
        try:
            with replace_atomically(self._path) as temporary_path:
                safetensors.torch.save_file(tensors, temporary_path, metadata)
        except safetensors.SafetensorError as error:  # It wraps the `OSError`, without the errno.
            raise UnavailableError(f"cannot write {self._path}: {error}.") from None
        finally:
            self._next_save_time = start_time + _SAVE_INTERVAL_FACTOR * (
                time.monotonic() - start_time
            )

    def restore_state(self, state: TrainingState) -> None:
        """Load the file into `state`, unless it is missing, corrupt or has another identity."""
        groups: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
        try:
            with safetensors.safe_open(self._path, "pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("identity") != self._identity:
                    return
                for key in file.keys():  # noqa: SIM118 - `file` is not iterable
                    group, name = key.split("/", 1)
                    groups[group][name] = file.get_tensor(key)
        except OSError, safetensors.SafetensorError:
            return
        state.epoch, state.validation_accuracy = int(metadata["epoch"]), float(metadata["score"])
        state.network.load_state_dict(groups.pop("network"))
        state.best_weights = groups.pop("best", {})
        # Fused optimisers require each moment to have its parameter's memory layout.
        parameters = list(state.network.parameters())
        moments = {
            int(index): {
                name: torch.empty_like(parameters[int(index)]).copy_(value) if value.ndim else value
                for name, value in saved_moments.items()
            }
            for index, saved_moments in groups.items()
        }
        state.optimizer.load_state_dict(state.optimizer.state_dict() | {"state": moments})
