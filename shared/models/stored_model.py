"""One version's directory: its manifest, and checksummed access to its files."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Final

import msgspec

from rangeline.shared.errors import ConflictError, InvalidInputError, NotFoundError, suggest_choice
from rangeline.shared.models.manifest import FORMAT, Manifest
from rangeline.shared.models.postprocessing import Recognition
from rangeline.shared.models.ref import ModelRef
from rangeline.shared.results import Answer

MANIFEST_FILE: Final = "manifest.json"


class ModelAccessError(ConflictError):
    """This process cannot open a model that may be intact, so another host may succeed.

    The causes are permissions, I/O errors, and a manifest format from a newer release.
    """


@dataclass(frozen=True, kw_only=True, slots=True, eq=False)
class StoredModel:
    """An immutable model version in the store. Equality and hashing are by identity."""

    name: str
    version: int
    manifest: Manifest
    directory: Path

    @property
    def ref(self) -> str:
        """`NAME@VERSION`, which identifies this version permanently."""
        return f"{self.name}@{self.version}"

    def read_file(self, file: str) -> bytes:
        """Return the content of `file`, verified against its checksum in the manifest."""
        if file not in self.files:
            raise NotFoundError(
                f"{self.ref} has no file {file!r}. {suggest_choice(file, self.files)}"
            )
        data = read_model_file(self.directory / file, self.ref)
        if file != MANIFEST_FILE and hashlib.sha256(data).hexdigest() != self.manifest.sha256[file]:
            raise build_damage_error(self.ref, f"{file} fails its checksum")
        return data

    @property
    def files(self) -> list[str]:
        return [MANIFEST_FILE, *self.manifest.sha256]

    @property
    def graph_paths(self) -> list[Path]:
        return [self.directory / member.graph_file for member in self.manifest.members]

    @property
    def graph_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.graph_paths if path.exists())

    def to_answer(self, recognition: Recognition) -> Answer:
        """Return `recognition` as a public prediction that names this version."""
        return Answer(
            model=self.name,
            version=self.version,
            label=recognition.label,
            probabilities=recognition.probabilities,
            chips=recognition.chips,
            in_distribution_score=recognition.in_distribution_score,
        )


class _FormatHeader(msgspec.Struct):
    format: int


def read_stored_model(root: Path, name: str, version: int) -> StoredModel:
    """Read the manifest of a version in the store at `root`, or raise `ConflictError`."""
    ref, directory = str(ModelRef(name, version)), root / name / str(version)
    encoded = read_model_file(directory / MANIFEST_FILE, ref)
    try:
        if msgspec.json.decode(encoded, type=_FormatHeader).format > FORMAT:
            raise ModelAccessError(f"{ref} was stored by a newer Rangeline. Upgrade to open it.")
        manifest = msgspec.json.decode(encoded, type=Manifest)
    except (msgspec.DecodeError, UnicodeError, RecursionError, InvalidInputError) as error:
        raise build_damage_error(ref, f"{MANIFEST_FILE} is not valid ({error})") from None
    if not manifest.classes or not manifest.members:
        raise build_damage_error(ref, f"{MANIFEST_FILE} lists no classes or no members")
    return StoredModel(name=name, version=version, manifest=manifest, directory=directory)


def read_model_file(path: Path, ref: str) -> bytes:
    """Return the content of `path`, a file of the model `ref`, or raise `ConflictError`."""
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        raise build_damage_error(ref, f"{path.name} cannot be read ({error.strerror})") from None
    except OSError as error:
        raise build_access_error(path, error) from None


def build_damage_error(ref: str, cause: str) -> ConflictError:
    return ConflictError(
        f"model {ref} is damaged: {cause}. Restore it, promote another version, or remove it."
    )


def build_access_error(path: Path, error: OSError) -> ModelAccessError:
    return ModelAccessError(
        f"cannot read {path}: {error.strerror}. Check the path and its permissions."
    )
