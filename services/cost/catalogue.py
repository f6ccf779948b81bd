"""Resolves model names to layers, with caches so that each network is loaded once."""

import contextlib
import hashlib
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Final

import msgspec
from cachetools import LRUCache

from rangeline import costmodel, training
from rangeline.costmodel import InputSize, Layers, read_onnx_file
from rangeline.costmodel.comparison import Candidate
from rangeline.costmodel.queries import Attachments
from rangeline.services.cost.layer_loader import NetworkSource, load_in_process, load_in_subprocess
from rangeline.services.cost.traces import compute_trace_key, read_shipped_trace
from rangeline.shared.errors import (
    ConflictError,
    NotFoundError,
    UnavailableError,
    prefix_errors,
    suggest_choice,
)
from rangeline.shared.files import write_atomically
from rangeline.shared.models import ModelStore
from rangeline.shared.settings import Settings
from rangeline.training.architectures import ARCHITECTURES, PAPER_ACCURACY, find_architecture

ARCHITECTURE_PREFIX: Final = "architecture:"
"""Selects an architecture even if a stored model has the same name."""

_MAX_LAYERS_IN_MEMORY: Final = 50_000
_MAX_NETWORKS_ON_DISK: Final = 500
_MAX_CONCURRENT_LOADERS: Final = 2


@dataclass(frozen=True, kw_only=True, slots=True)
class _CatalogueEntry:
    """A resolved model name: where to load its layers from, and its recorded accuracy."""

    source: NetworkSource
    key: str
    """Cache key. Entries with equal keys have equal layers."""
    family: str
    accuracy: float | None = None
    accuracy_source: str = ""


class LayerCatalogue:
    """Looks up layers in memory, the shipped traces and the disk cache before loading them.

    It is thread-safe. With `use_subprocess`, networks are loaded in a child process.
    """

    def __init__(self, settings: Settings, *, use_subprocess: bool) -> None:
        self._store = ModelStore(settings.models_directory)
        self._cache_directory = settings.home_directory / "cache" / "layers"
        self._load_layers = load_in_subprocess if use_subprocess else load_in_process
        self._memory: LRUCache[str, Layers] = LRUCache(_MAX_LAYERS_IN_MEMORY, lambda v: len(v.rows))
        self._memory_lock = threading.Lock()
        self._loader_semaphore = threading.Semaphore(_MAX_CONCURRENT_LOADERS)

    def load_candidates(
        self, names: Sequence[tuple[str, InputSize]], attachments: Attachments
    ) -> list[Candidate]:
        """Return the layers and accuracy of each (model name, input size) in `names`, in order."""
        stored_names = self._store.list_names()
        entries = [
            self._resolve_name(name, size, attachments, stored_names) for name, size in names
        ]
        layers = {
            entry.key: cached for entry in entries if (cached := self._get_cached_layers(entry))
        }
        if any(entry.key not in layers for entry in entries):
            with self._loader_semaphore:
                # Another thread may have loaded these networks while this one waited.
                layers |= {
                    entry.key: cached
                    for entry in entries
                    if (cached := self._get_cached_layers(entry))
                }
                if missing := {entry.key: entry for entry in entries if entry.key not in layers}:
                    networks = self._load_layers(
                        [entry.source for entry in missing.values()], self._store
                    )
                    for entry, network in zip(missing.values(), networks, strict=True):
                        layers[entry.key] = self._cache_in_memory(entry.key, network)
                        self._cache_on_disk(entry, network)
        return [
            Candidate(
                name=entry.source.name,
                layers=layers[entry.key],
                family=entry.family,
                accuracy=entry.accuracy,
                accuracy_source=entry.accuracy_source if entry.accuracy is not None else "",
            )
            for entry in entries
        ]

    def _resolve_name(
        self, name: str, size: InputSize, attachments: Attachments, stored_names: list[str]
    ) -> _CatalogueEntry:
        """Resolve `name` as an attached graph, a stored model or an architecture, in that order."""
        size_key = f"{size.sequence_length}-{size.pixels}"
        if (graph := attachments.graphs.get(name)) is not None:
            with prefix_errors(name):
                data = graph if isinstance(graph, bytes) else read_onnx_file(graph)
            source = NetworkSource(kind="graph", name=name, size=size, graph=data)
            return _CatalogueEntry(
                source=source, key=f"{_hash_bytes(data)}-{size_key}", family="ONNX file"
            )
        if "@" in name or name in stored_names:
            return self._resolve_model(name, size, size_key)
        try:
            architecture = find_architecture(name.removeprefix(ARCHITECTURE_PREFIX))
        except NotFoundError:
            hint = suggest_choice(name, [*stored_names, *ARCHITECTURES])
            raise NotFoundError(
                f"{name!r:.80} is not a stored model, architecture or .onnx file. {hint}"
            ) from None
        published = PAPER_ACCURACY["MSTAR"].get(architecture.name)
        return _CatalogueEntry(
            source=NetworkSource(kind="architecture", name=architecture.name, size=size),
            key=compute_trace_key(architecture, size),
            family=architecture.family,
            accuracy=round(max(filter(None, published)) / 100, 4) if published else None,
            accuracy_source="Melzer et al., MSTAR",
        )

    def _resolve_model(self, name: str, size: InputSize, size_key: str) -> _CatalogueEntry:
        """Resolve the stored model `name`. Its accuracy source identifies its training data."""
        model = self._store.open_model(name)
        members, checksums = model.manifest.members, model.manifest.sha256
        fingerprint = model.manifest.provenance.data_fingerprint
        data_label = f"data {fingerprint[:16]}" if fingerprint else f"data of {model.ref}"
        return _CatalogueEntry(
            source=NetworkSource(kind="model", name=model.ref, size=size),
            key=f"{_hash_bytes(msgspec.json.encode((members, checksums)))}-{size_key}",
            family="stored model",
            accuracy=model.manifest.provenance.validation_accuracy.get("1"),
            accuracy_source=f"validation, one chip, {data_label}",
        )

    def _get_cached_layers(self, entry: _CatalogueEntry) -> Layers | None:
        """Return the layers of `entry` from any cache level, or None on a miss."""
        with self._memory_lock:
            if layers := self._memory.get(entry.key):
                return layers
        layers = read_shipped_trace(entry.key) if entry.source.kind == "architecture" else None
        if layers is None and entry.source.kind != "graph":
            with contextlib.suppress(OSError, msgspec.DecodeError):
                layers = msgspec.json.decode(self._get_cache_path(entry).read_bytes(), type=Layers)
        return layers and self._cache_in_memory(entry.key, layers)

    def _cache_in_memory(self, key: str, layers: Layers) -> Layers:
        with self._memory_lock, contextlib.suppress(ValueError):  # larger than the cache
            self._memory[key] = layers
        return layers

    def _cache_on_disk(self, entry: _CatalogueEntry, layers: Layers) -> None:
        """Write `layers` to the disk cache and evict the oldest files. Attachments are skipped."""
        if entry.source.kind == "graph":
            return
        # The cache is best effort: a failed write only means that the network is read again.
        with contextlib.suppress(OSError, ConflictError, UnavailableError):
            write_atomically(self._get_cache_path(entry), msgspec.json.encode(layers))
            by_age = sorted(self._cache_directory.iterdir(), key=lambda file: file.stat().st_mtime)
            for file in by_age[:-_MAX_NETWORKS_ON_DISK]:
                file.unlink()

    def _get_cache_path(self, entry: _CatalogueEntry) -> Path:
        return self._cache_directory / f"{entry.key}-{_hash_source_code()}.json"


@cache
def _hash_source_code() -> str:
    """Return a hash of the code that produces layers, which invalidates the cache on upgrade."""
    files = [*Path(costmodel.__file__).parent.rglob("*.py")]
    for package in ("networks", "tracing"):
        files += Path(training.__file__).with_name(package).glob("*.py")
    return _hash_bytes(b"".join(file.read_bytes() for file in sorted(files)))


def _hash_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
