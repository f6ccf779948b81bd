"""The training loop."""

import math
import time
from dataclasses import dataclass
from typing import Final

import numpy as np
import torch

from rangeline.shared.errors import ConflictError, InvalidInputError, UnavailableError
from rangeline.shared.models.batching import iterate_batches_by_length
from rangeline.training.data.splits import ValidationSet
from rangeline.training.networks.base import Network
from rangeline.training.recipes import Recipe
from rangeline.training.requests import Progress, ProgressCallback
from rangeline.training.trainer.batches import Batch, BatchSampler
from rangeline.training.trainer.checkpoint import Checkpoint, TrainingState
from rangeline.training.trainer.optimization import (
    build_optimizer,
    compute_learning_rate,
    compute_smoothed_targets,
)
from rangeline.training.trainer.resources import has_bfloat16, select_device

_REPORT_INTERVAL_S: Final = 1.0
_TARGET_VALIDATION_COUNT: Final = 20
_MAX_VALIDATION_INTERVAL_EPOCHS: Final = 20
_VALIDATION_BATCH_VALUE_COUNT: Final = 1 << 17


@dataclass(kw_only=True)
class TrainingStage:
    """Trains a network on `batches` for the epochs of `recipe`. `name` is part of the RNG seed."""

    name: str
    recipe: Recipe
    batches: BatchSampler
    validation_set: ValidationSet | None
    """The data for validation after an epoch; None disables validation."""
    checkpoint: Checkpoint | None
    on_progress: ProgressCallback

    def __post_init__(self) -> None:
        self._device = select_device()
        self._uses_bfloat16 = self.recipe.mixed_precision and has_bfloat16(self._device)
        self._class_margins = torch.from_numpy(self.batches.class_margins).to(self._device)
        self._last_save_failed = False

    def train_network(self, network: Network) -> float:
        """Train `network` in place, and return the validation accuracy of the selected weights.

        Training resumes from `checkpoint`, if possible. `network` ends on the CPU in evaluation
        mode.
        """
        network.to(self._device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        state = TrainingState(network=network, optimizer=build_optimizer(network, self.recipe))
        if self.checkpoint:
            self.checkpoint.restore_state(state)
        self._report_progress(state.epoch * len(self.batches))

        while state.epoch < self.recipe.epochs:
            loss = self._train_epoch(state)
            state.epoch += 1
            accuracy = None
            if self.validation_set and self._should_validate(state.epoch):
                accuracy = self._compute_validation_accuracy(network, self.validation_set)
                self._record_accuracy(state, accuracy)
            if self.checkpoint and (self.checkpoint.is_due or state.epoch == self.recipe.epochs):
                self._save_checkpoint(self.checkpoint, state)
            self._report_progress(state.epoch * len(self.batches), loss, accuracy)

        if state.best_weights:
            network.load_state_dict(state.best_weights)
        network.zero_grad()
        network.cpu().eval()
        return state.validation_accuracy

    def _save_checkpoint(self, checkpoint: Checkpoint, state: TrainingState) -> None:
        """Save `state`, best effort: a write error is reported once, and training continues."""
        try:
            checkpoint.save_state(state)
        except (UnavailableError, ConflictError) as error:
            if not self._last_save_failed:
                note = f"warning: {error} Training continues without this checkpoint."
                self._report_progress(state.epoch * len(self.batches), note=note)
            self._last_save_failed = True
        else:
            self._last_save_failed = False

    def _train_epoch(self, state: TrainingState) -> float:
        """Train for the epoch `state.epoch`, and return its mean loss."""
        # The seed depends on the epoch, so a resumed run matches an uninterrupted one.
        rng = np.random.default_rng([self.recipe.seed, state.epoch, *self.name.encode()])
        torch.manual_seed(int(rng.integers(2**32)))
        state.network.train()
        losses, last_report_time = [], time.monotonic()
        first_step = state.epoch * len(self.batches)
        for step, batch in enumerate(self.batches.sample_epoch(rng), first_step):
            losses.append(self._train_step(state, batch, step))
            if time.monotonic() - last_report_time > _REPORT_INTERVAL_S:
                self._report_progress(step, float(np.mean(losses)))
                last_report_time = time.monotonic()
        return float(np.mean(losses))

    def _train_step(self, state: TrainingState, batch: Batch, step: int) -> float:
        """Update the weights on `batch`, the stage's step number `step`, and return the loss."""
        inputs, labels, outlier_fractions = (
            torch.from_numpy(array).to(self._device) for array in batch
        )
        logits = self._compute_logits(state.network, inputs)
        targets = compute_smoothed_targets(labels, logits.shape[1], self.recipe.label_smoothing)
        targets += outlier_fractions[:, None] * (1 / logits.shape[1] - targets)
        loss = torch.nn.functional.cross_entropy(logits - self._class_margins, targets)
        if not math.isfinite(loss_value := loss.item()):
            raise InvalidInputError(
                f"training diverged: the loss became {loss_value} in epoch {state.epoch + 1}. "
                f"Lower `learning_rate` from {self.recipe.learning_rate:g}, or change "
                "`initialization`."
            )
        state.optimizer.param_groups[0]["lr"] = compute_learning_rate(
            self.recipe, step, len(self.batches)
        )
        state.optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        if max_norm := self.recipe.max_gradient_norm:
            torch.nn.utils.clip_grad_norm_(state.network.parameters(), max_norm, foreach=True)
        state.optimizer.step()
        return loss_value

    def _compute_logits(self, network: Network, inputs: torch.Tensor) -> torch.Tensor:
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._uses_bfloat16):
            logits: torch.Tensor = network(inputs)
        return logits.float()

    def _should_validate(self, epoch: int) -> bool:
        """Return whether to validate after `epoch` epochs: periodically, and after the last.

        Validating each of several hundred short epochs would take a sixth of the training time, so
        only `keep="best"` does that.
        """
        interval = min(
            math.ceil(self.recipe.epochs / _TARGET_VALIDATION_COUNT),
            _MAX_VALIDATION_INTERVAL_EPOCHS,
        )
        return self.recipe.keep == "best" or (self.recipe.epochs - epoch) % interval == 0

    @torch.no_grad()
    def _compute_validation_accuracy(
        self, network: Network, validation_set: ValidationSet
    ) -> float:
        """Return the class-weighted accuracy on single chips, where models differ most."""
        network.eval()
        predictions = np.empty_like(validation_set.labels)
        build_input = validation_set.preprocessor.build_single_chip_input
        inputs = [build_input(chip) for chip in validation_set.preprocessed_chips]
        for batch, indices in iterate_batches_by_length(inputs, _VALIDATION_BATCH_VALUE_COUNT):
            logits = self._compute_logits(network, torch.from_numpy(batch).to(self._device))
            predictions[indices] = logits.argmax(dim=1).cpu().numpy()
        return float(
            np.average(predictions == validation_set.labels, weights=validation_set.weights)
        )

    def _record_accuracy(self, state: TrainingState, accuracy: float) -> None:
        """Update `state` with an epoch's `accuracy`; for `keep="best"`, copy the best weights."""
        if self.recipe.keep == "last":
            state.validation_accuracy = accuracy
        elif accuracy >= state.validation_accuracy:
            weights = state.network.state_dict()
            state.validation_accuracy = accuracy
            state.best_weights = {
                name: tensor.to("cpu", copy=True) for name, tensor in weights.items()
            }

    def _report_progress(
        self, step: int, loss: float | None = None, accuracy: float | None = None, note: str = ""
    ) -> None:
        self.on_progress(
            Progress(
                stage=self.name,
                step=step,
                steps=self.recipe.epochs * len(self.batches),
                epoch=step // len(self.batches),
                loss=loss,
                validation_accuracy=accuracy,
                note=note,
            )
        )
