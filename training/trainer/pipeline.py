"""The training pipeline: fit, calibrate on the validation split, refit, export and publish."""

import hashlib
import time
import uuid
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Final

import msgspec
import numpy as np
import onnx
import onnxruntime
import safetensors.torch
import torch

from rangeline.shared.errors import InvalidInputError
from rangeline.shared.files import write_atomically
from rangeline.shared.models import ModelStore, StoredModel
from rangeline.training.architectures import Architecture, find_architecture
from rangeline.training.data import Dataset, describe_skipped, load_dataset
from rangeline.training.data.preprocessor_fit import fit_preprocessor
from rangeline.training.data.splits import DatasetSplit, ValidationSet, split_dataset
from rangeline.training.data.stored_chips import encode_stored_chips
from rangeline.training.export.calibration import calibrate_graph
from rangeline.training.export.model_builder import (
    NetworkArtifacts,
    build_single_network_model,
)
from rangeline.training.export.onnx_export import export_graph
from rangeline.training.export.ood import append_ood_score
from rangeline.training.export.publishing import find_published_model, publish_with_retries
from rangeline.training.networks.base import Network
from rangeline.training.requests import (
    Progress,
    ProgressCallback,
    TrainingRequest,
    ignore_progress,
    validate_training_request,
)
from rangeline.training.trainer import resources
from rangeline.training.trainer.batches import BatchSampler
from rangeline.training.trainer.checkpoint import Checkpoint
from rangeline.training.trainer.loop import TrainingStage
from rangeline.training.trainer.optimization import build_network

TRAINING_LIBRARIES: Final = torch, onnx, onnxruntime, np
"""The modules whose versions a provenance records."""

_REFIT_LEARNING_RATE_FACTOR: Final = 0.3
"""Large enough to learn the validation aspects, and small enough to preserve the calibration."""


@dataclass(frozen=True, kw_only=True, slots=True)
class FittedNetwork:
    """A network that has been trained on `split.training` only."""

    architecture: Architecture
    """The architecture with the applied recipe, and with its preprocessor fitted to `data`."""
    network: Network
    data: Dataset
    split: DatasetSplit
    validation_set: ValidationSet
    validation_accuracy: float
    """Single-chip accuracy on `validation_set`, which includes augmented views."""
    cpu_seconds: float


def train_model(
    request: TrainingRequest,
    store: ModelStore,
    *,
    run_directory: Path,
    run: str = "",
    on_progress: ProgressCallback = ignore_progress,
) -> StoredModel:
    """Train the requested model and publish it in `store`, with checkpoints in `run_directory`.

    The call is idempotent: with the same `run_directory` it resumes, or returns the model that it
    has published. `run` is the run id in the model's provenance; by default it is generated and
    saved in `run_directory`. An explicit id finds the published model even if that directory is
    lost.
    """
    validate_training_request(request)
    architecture = find_architecture(request.architecture).apply_recipe_overrides(request.recipe)
    run = run or _ensure_run_id(run_directory)
    if model := find_published_model(store, request.name, run):
        return model
    fitted = fit_network(
        architecture,
        load_training_data(request, on_progress),
        run_directory=run_directory,
        on_progress=on_progress,
    )
    return publish_network(
        fitted, request.name, store, run=run, run_directory=run_directory, on_progress=on_progress
    )


def load_training_data(request: TrainingRequest, on_progress: ProgressCallback) -> Dataset:
    """Load the request's dataset, and report the counts of loaded chips and skipped files."""
    on_progress(Progress(stage="loading"))
    data = load_dataset(Path(request.data), request.reading, selection=request.selection)
    note = f"Read {len(data.examples):,} chips. {describe_skipped(data.skipped)}"
    on_progress(Progress(stage="loading", note=note.strip()))
    return data


def fit_network(
    architecture: Architecture,
    data: Dataset,
    *,
    run_directory: Path | None = None,
    on_progress: ProgressCallback = ignore_progress,
) -> FittedNetwork:
    """Split `data` and train a new network on the training part, using `architecture.recipe`.

    If `run_directory` is specified, training saves checkpoints there and resumes from them.
    """
    start_cpu_seconds = time.process_time()
    if len(data.classes) < 2:
        raise InvalidInputError(
            f"{data.root} contains only the class {data.classes[0]!r}, but training needs two or "
            "more. Specify a directory that has a subdirectory for each class."
        )
    keep_rows = "rows" in architecture.recipe.front_end
    fitted_preprocessor = fit_preprocessor(data, architecture.preprocessor, keep_rows=keep_rows)
    architecture = replace(architecture, preprocessor=fitted_preprocessor)
    recipe, preprocessor = architecture.recipe, architecture.preprocessor
    weight_bytes = resources.require_exportable(architecture, len(data.classes))
    resources.require_memory(architecture, weight_bytes)
    split = split_dataset(data, recipe.validation_share, recipe.seed)
    batches = BatchSampler(architecture, split.training, data.classes)
    validation_set = ValidationSet(split.validation, data.classes, preprocessor)
    stage = TrainingStage(
        name="training",
        recipe=recipe,
        batches=batches,
        validation_set=validation_set,
        checkpoint=_create_checkpoint(run_directory, "training", architecture, data),
        on_progress=on_progress,
    )
    network = build_network(architecture, len(data.classes))
    with resources.manage_resources(architecture, network):
        if resources.select_device().type == "cpu":
            bytes_per_sample = resources.measure_activation_bytes(network, preprocessor.input_shape)
            resources.require_memory(
                architecture, weight_bytes, bytes_per_sample * batches.batch_size
            )
        accuracy = stage.train_network(network)
    return FittedNetwork(
        architecture=architecture,
        network=network,
        data=data,
        split=split,
        validation_set=validation_set,
        validation_accuracy=accuracy,
        cpu_seconds=time.process_time() - start_cpu_seconds,
    )


def publish_network(
    fitted: FittedNetwork,
    name: str,
    store: ModelStore,
    *,
    run: str = "",
    run_directory: Path | None = None,
    on_progress: ProgressCallback = ignore_progress,
) -> StoredModel:
    """Calibrate, refit `fitted.network` in place if the recipe has `refit`, and store the model.

    `run` is the run id for the provenance, and `run_directory` holds the refit's checkpoint.
    """
    start_cpu_seconds = time.process_time()
    architecture, network, data = fitted.architecture, fitted.network, fitted.data
    with resources.manage_resources(architecture, network):
        on_progress(Progress(stage="calibrating"))
        graph = build_serving_graph(architecture, network, fitted.split.training)
        calibrated = calibrate_graph(
            graph, fitted.validation_set, architecture.recipe.false_rejection_rate
        )
        is_refitted = _refit_network(fitted, run_directory, on_progress)
        on_progress(Progress(stage="exporting"))
        if is_refitted:
            graph = build_serving_graph(architecture, network, data)

    settings = msgspec.to_builtins(architecture.settings)
    model = build_single_network_model(
        build_network_artifacts(architecture, network, graph, data),
        calibrated,
        data,
        classes=data.classes,
        recipe=msgspec.to_builtins(architecture.recipe) | {"network": settings},
        libraries=TRAINING_LIBRARIES,
        run=run,
        cpu_seconds=fitted.cpu_seconds + time.process_time() - start_cpu_seconds,
    )
    return publish_with_retries(model, store, name, on_progress)


def build_serving_graph(
    architecture: Architecture, network: Network, reference_data: Dataset
) -> bytes:
    """Export `network` to ONNX, with an in-distribution score fitted to `reference_data`."""
    graph = export_graph(network, architecture.preprocessor.input_shape)
    augmentation = architecture.recipe.augmentation
    return append_ood_score(graph, architecture.preprocessor, reference_data, augmentation)


def build_network_artifacts(
    architecture: Architecture, network: Network, graph: bytes, data: Dataset
) -> NetworkArtifacts:
    """Collect what a model stores of `network`, which was trained on `data`."""
    weights = {key: tensor.contiguous() for key, tensor in network.state_dict().items()}
    return NetworkArtifacts(
        architecture=architecture.name,
        preprocessor=architecture.preprocessor,
        parameter_count=sum(parameter.numel() for parameter in network.parameters()),
        graph=graph,
        weights=safetensors.torch.save(weights),
        stored_chips=encode_stored_chips(data, architecture.preprocessor),
        training_fingerprints={example.fingerprint for example in data.examples},
    )


def _refit_network(
    fitted: FittedNetwork, run_directory: Path | None, on_progress: ProgressCallback
) -> bool:
    """Continue training on all chips. Return False if `refit` rounds to zero epochs."""
    architecture, data, recipe = fitted.architecture, fitted.data, fitted.architecture.recipe
    if not (epochs := round(recipe.refit * recipe.epochs)):
        return False
    refit_recipe = msgspec.structs.replace(
        recipe,
        epochs=epochs,
        learning_rate=_REFIT_LEARNING_RATE_FACTOR * recipe.learning_rate,
        schedule="cosine",
        warmup=0.1,
        keep="last",
    )
    TrainingStage(
        name="refitting",
        recipe=refit_recipe,
        batches=BatchSampler(architecture, data, data.classes),
        validation_set=None,
        checkpoint=_create_checkpoint(run_directory, "refitting", architecture, data),
        on_progress=on_progress,
    ).train_network(fitted.network)
    return True


def _create_checkpoint(
    run_directory: Path | None, stage_name: str, architecture: Architecture, data: Dataset
) -> Checkpoint | None:
    """Return the stage's checkpoint, keyed on `architecture` and `data`, or None if disabled."""
    if run_directory is None:
        return None
    identity = hashlib.sha256(msgspec.json.encode([architecture.to_identity(), data.fingerprint]))
    return Checkpoint(run_directory / f"{stage_name}.safetensors", identity.hexdigest())


def _ensure_run_id(run_directory: Path) -> str:
    """Return the run id saved in `run_directory`, generating and saving one if there is none."""
    path = run_directory / "run-id"
    if not path.exists() or not path.stat().st_size:
        write_atomically(path, uuid.uuid4().hex.encode())
    return path.read_text()
