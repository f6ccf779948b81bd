"""Assembles the manifest and files of a trained, imported or ensemble model. Imports no torch."""

from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import reduce
from types import ModuleType
from typing import Any, Final

import msgspec

from rangeline.shared.models import (
    Calibration,
    Manifest,
    Member,
    ModelStore,
    Provenance,
    StoredModel,
)
from rangeline.shared.preprocessing import Preprocessor
from rangeline.shared.read_options import Reading
from rangeline.training.data import Dataset
from rangeline.training.data.stored_chips import FINGERPRINTS_FILE, read_training_fingerprints
from rangeline.training.evaluation.class_metrics import CLASS_METRICS_FILE, ClassMetrics
from rangeline.training.export.calibration import CalibrationResult

_MEMBER_RECIPES_KEY: Final = "members"
"""The key in an ensemble's recipe that lists the recipe of each member, or None if unknown."""


@dataclass(frozen=True, kw_only=True, slots=True)
class UnpublishedModel:
    manifest: Manifest
    files: Mapping[str, bytes]

    def publish_model(self, store: ModelStore, name: str) -> StoredModel:
        return store.publish_model(name, self.manifest, self.files)


@dataclass(frozen=True, kw_only=True, slots=True)
class NetworkArtifacts:
    architecture: str
    preprocessor: Preprocessor
    parameter_count: int
    graph: bytes
    """The ONNX graph, with its `familiarity` output."""
    weights: bytes | None = None
    """In safetensors format."""
    stored_chips: bytes | None = None
    """The result of `encode_stored_chips`."""
    training_fingerprints: Set[str] = field(default_factory=frozenset)
    """Fingerprints of the training chips; empty for an imported network."""


@dataclass(frozen=True, kw_only=True, slots=True)
class RetrainedMember:
    artifacts: NetworkArtifacts
    calibration: Calibration
    recipe: dict[str, Any]
    """The recipe with which the network was first trained."""


def build_single_network_model(
    network: NetworkArtifacts,
    calibrated: CalibrationResult,
    data: Dataset,
    *,
    classes: Sequence[str],
    recipe: dict[str, Any],
    libraries: Sequence[ModuleType],
    run: str = "",
    cpu_seconds: float = 0.0,
) -> UnpublishedModel:
    """Build the model of a network that was calibrated on a part of `data`."""
    provenance = msgspec.structs.replace(
        _build_provenance(data, recipe, libraries),
        run=run,
        validation_accuracy=calibrated.accuracy,
        cpu_seconds=round(cpu_seconds, 1),
    )
    chip_counts = Counter(data.get_class_indices(classes))
    class_metrics = {
        label: ClassMetrics(
            chip_count=chip_counts[index],
            validation_chip_count=calibrated.chip_counts[index],
            recall={length: recalls[index] for length, recalls in calibrated.recall.items()},
        )
        for index, label in enumerate(classes)
    }
    files: dict[str, bytes] = {}
    member = _add_network(files, "network", network, calibrated.calibration)
    files[CLASS_METRICS_FILE] = msgspec.json.encode(class_metrics)
    return _assemble_model(
        classes, [member], data.reading, provenance, files, network.training_fingerprints
    )


def build_ensemble_model(models: Sequence[StoredModel]) -> UnpublishedModel:
    """Build a model with every member of `models`, which must have the same classes."""
    members: list[Member] = []
    files: dict[str, bytes] = {}
    for model in models:
        for member in model.manifest.members:
            renamed = msgspec.structs.replace(member, name=f"member{len(members) + 1}")
            has_weights = member.weights_file in model.files
            weights = model.read_file(member.weights_file) if has_weights else None
            chips = model.read_file(member.chips_file) if member.chips_file else None
            graph = model.read_file(member.graph_file)
            members.append(_add_member_files(files, renamed, graph, weights, chips))

    recipes = [
        get_member_recipe(model, member) for model in models for member in model.manifest.members
    ]
    fingerprints = set().union(*map(read_training_fingerprints, models))
    sources = [model.manifest.provenance for model in models]
    data_fingerprints = {source.data_fingerprint for source in sources}
    common_fingerprint = data_fingerprints.pop() if len(data_fingerprints) == 1 else ""
    provenance = Provenance(
        data=", ".join(dict.fromkeys(source.data for source in sources)),
        data_fingerprint=common_fingerprint,
        n_chips=sources[0].n_chips if common_fingerprint else len(fingerprints),
        synthetic=any(source.synthetic for source in sources),
        recipe={"ensemble": [model.ref for model in models], _MEMBER_RECIPES_KEY: recipes},
        cpu_seconds=sum(source.cpu_seconds for source in sources),
    )
    reading = reduce(Reading.apply_defaults, (model.manifest.reading for model in models))
    classes = models[0].manifest.classes
    return _assemble_model(classes, members, reading, provenance, files, fingerprints)


def build_recalibrated_model(
    parent: StoredModel, calibrations: Sequence[Calibration]
) -> UnpublishedModel:
    """Build a copy of `parent` with a new calibration for each member, and the same provenance."""
    manifest = parent.manifest
    members = [
        msgspec.structs.replace(member, calibration=calibration)
        for member, calibration in zip(manifest.members, calibrations, strict=True)
    ]
    files = {file: parent.read_file(file) for file in manifest.sha256}
    return _assemble_model(
        manifest.classes, members, manifest.reading, manifest.provenance, files, set()
    )


def build_retrained_model(
    parent: StoredModel,
    retrained_members: Sequence[RetrainedMember],
    data: Dataset,
    *,
    classes: Sequence[str],
    libraries: Sequence[ModuleType],
) -> UnpublishedModel:
    """Build the model of `parent`'s members after further training on `data`.

    It has no validation metrics, because no chips were held out.
    """
    manifest = parent.manifest
    members: list[Member] = []
    files: dict[str, bytes] = {}
    fingerprints = read_training_fingerprints(parent)
    for member, retrained in zip(manifest.members, retrained_members, strict=True):
        members.append(_add_network(files, member.name, retrained.artifacts, retrained.calibration))
        fingerprints |= retrained.artifacts.training_fingerprints
    recipe = manifest.provenance.recipe
    if len(members) > 1:
        recipe = recipe | {_MEMBER_RECIPES_KEY: [member.recipe for member in retrained_members]}
    provenance = msgspec.structs.replace(
        _build_provenance(data, recipe, libraries),
        synthetic=data.synthetic or manifest.provenance.synthetic,
    )
    # The parent's defaults take precedence, so that its clients' files are read as before.
    reading = manifest.reading if manifest.reading.forms else data.reading
    return _assemble_model(classes, members, reading, provenance, files, fingerprints)


def get_member_recipe(model: StoredModel, member: Member) -> dict[str, Any] | None:
    """Return the stored recipe of `member`, or None in an ensemble of formats 1 to 3."""
    recipe, members = model.manifest.provenance.recipe, model.manifest.members
    if "ensemble" not in recipe:
        return recipe
    member_recipes: list[dict[str, Any] | None] = recipe.get(_MEMBER_RECIPES_KEY, [])
    return member_recipes[members.index(member)] if member_recipes else None


def _build_provenance(
    data: Dataset, recipe: dict[str, Any], libraries: Sequence[ModuleType]
) -> Provenance:
    return Provenance(
        data=str(data.root.absolute()),
        data_fingerprint=data.fingerprint,
        n_chips=len(data.examples),
        skipped=dict(data.skipped),
        synthetic=data.synthetic,
        recipe=recipe,
        # Not by distribution name: `onnxruntime-gpu`, for one, provides the module `onnxruntime`.
        libraries={module.__name__: str(module.__version__) for module in libraries},
    )


def _add_network(
    files: dict[str, bytes], name: str, network: NetworkArtifacts, calibration: Calibration
) -> Member:
    """Add the files of `network` to `files`, and return its member record."""
    member = Member(
        name=name,
        architecture=network.architecture,
        preprocessor=network.preprocessor,
        calibration=calibration,
        n_parameters=network.parameter_count,
    )
    return _add_member_files(files, member, network.graph, network.weights, network.stored_chips)


def _add_member_files(
    files: dict[str, bytes],
    member: Member,
    graph: bytes,
    weights: bytes | None,
    stored_chips: bytes | None,
) -> Member:
    """Add `member`'s files to `files`, and return `member` with its `chips_file` set.

    Members with identical stored chips share one file.
    """
    files[member.graph_file] = graph
    if weights:
        files[member.weights_file] = weights
    if not stored_chips:
        return member
    identical_files = (file for file, content in files.items() if content == stored_chips)
    chips_file = next(identical_files, f"{member.name}.chips.msgpack.gz")
    files[chips_file] = stored_chips
    return msgspec.structs.replace(member, chips_file=chips_file)


def _assemble_model(
    classes: Sequence[str],
    members: Sequence[Member],
    reading: Reading,
    provenance: Provenance,
    files: dict[str, bytes],
    fingerprints: Set[str],
) -> UnpublishedModel:
    """Create the manifest, and add the training chips' `fingerprints`, if any, to `files`."""
    manifest = Manifest(
        classes=tuple(classes), members=tuple(members), reading=reading, provenance=provenance
    )
    if fingerprints:
        files = files | {FINGERPRINTS_FILE: "\n".join(sorted(fingerprints)).encode()}
    return UnpublishedModel(manifest=manifest, files=files)
