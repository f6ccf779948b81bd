"""The models and results that experiments share, also between concurrent processes."""

import hashlib
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from rangeline.shared.models import ModelStore, StoredModel
from rangeline.training import trainer
from rangeline.training.architectures import Architecture
from rangeline.training.data import Dataset
from rangeline.training.data.dataset import remove_labels
from rangeline.training.export.ensembles import build_ensemble
from rangeline.training.requests import (
    AdaptationRequest,
    FinetuningRequest,
    Progress,
    ProgressCallback,
)
from rangeline.training.search.locks import FileLocks
from rangeline.training.transfer.derivation import derive_model


class ExperimentCache:
    """A directory of checkpoints, models and results, keyed by a digest of their inputs.

    The default models are cached because they are small, and several experiments use each one.
    """

    def __init__(self, directory: Path, on_progress: ProgressCallback) -> None:
        self.directory, self._on_progress = directory, on_progress
        self._store, self._locks = ModelStore(directory / "models"), FileLocks(directory / "locks")

    @contextmanager
    def lock_entry(self, key: str) -> Iterator[None]:
        """Hold the lock of the entry `key`, after waiting for any process that is building it."""
        with self._locks.acquire_lock(key, wait=False) as is_acquired:
            if is_acquired:
                yield
                return
        note = "Waiting for another process that is training this model."
        self._on_progress(Progress(stage="loading", note=note))
        with self._locks.acquire_lock(key):
            yield

    def load_or_train_model(self, members: Sequence[Architecture], data: Dataset) -> StoredModel:
        """Return the model or ensemble of `members`, training only those that are not cached."""
        member_names = [self._load_or_train_member(member, data).name for member in members]
        name = "-".join(member_names)
        return self._load_or_build(name, lambda: build_ensemble(member_names, name, self._store))

    def load_or_adapt_model(
        self, parent: StoredModel, options: Mapping[str, Any], data: Dataset
    ) -> StoredModel:
        """Return `parent` adapted to `data`, without its labels. `options` are request fields."""
        request = AdaptationRequest(model=parent.ref, data=str(data.root), **options)
        return self._load_or_derive_model("adapted", request, remove_labels(data))

    def load_or_finetune_model(
        self, parent: StoredModel, options: Mapping[str, Any], data: Dataset
    ) -> StoredModel:
        """Return `parent` fine-tuned on `data`. `options` are request fields."""
        request = FinetuningRequest(model=parent.ref, data=str(data.root), **options)
        return self._load_or_derive_model("finetuned", request, data)

    def train_model(
        self, architecture: Architecture, data: Dataset, key: str, store: ModelStore
    ) -> StoredModel:
        """Train with checkpoints in the entry `key`, and publish to `store` under that name."""
        run_directory, on_progress = self.directory / key, self._on_progress
        fitted = trainer.fit_network(
            architecture, data, run_directory=run_directory, on_progress=on_progress
        )
        return trainer.publish_network(
            fitted, key, store, run_directory=run_directory, on_progress=on_progress
        )

    def _load_or_train_member(self, architecture: Architecture, data: Dataset) -> StoredModel:
        key = compute_cache_key(architecture, data)

        def train_member() -> StoredModel:
            model = self.train_model(architecture, data, key, self._store)
            shutil.rmtree(self.directory / key, ignore_errors=True)
            return model

        return self._load_or_build(key, train_member)

    def _load_or_derive_model(
        self, prefix: str, request: AdaptationRequest | FinetuningRequest, data: Dataset
    ) -> StoredModel:
        # The parent's files are part of the key, because it may be deleted and trained again.
        parent_checksums = self._store.open_model(request.model).manifest.sha256
        key_request = msgspec.structs.replace(request, data=data.fingerprint)
        name = f"{prefix}-{_compute_digest(key_request, parent_checksums)}"
        request = msgspec.structs.replace(request, name=name)
        return self._load_or_build(
            name,
            lambda: derive_model(request, self._store, data=data, on_progress=self._on_progress),
        )

    def _load_or_build(self, name: str, build_model: Callable[[], StoredModel]) -> StoredModel:
        with self.lock_entry(name):
            return (
                self._store.open_model(name) if self._store.list_versions(name) else build_model()
            )


def compute_cache_key(architecture: Architecture, *datasets: Dataset) -> str:
    """Return a digest of the network, preprocessor and recipe of `architecture`, and `datasets`."""
    # `network` and `front_end` are overrides already applied to the settings and the preprocessor.
    recipe = msgspec.structs.replace(architecture.recipe, network={}, front_end={})
    network = architecture.builder, architecture.settings, architecture.preprocessor
    return _compute_digest(*network, recipe, [data.fingerprint for data in datasets])


def _compute_digest(*values: object) -> str:
    return hashlib.sha256(msgspec.json.encode(values)).hexdigest()[:16]
