"""Immutable model versions in a directory, which several machines may share.

NAME/1/manifest.json   one directory for each version, published by one rename
NAME/live              the promoted version; without this file, the first
NAME/1.removed         hides a version, and reserves its number

Any other entry is ignored. Damage to one model never affects operations on another.
"""

import errno
import hashlib
import logging
import os
import shutil
import time
import uuid
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Final, NamedTuple

import msgspec

from rangeline.shared.errors import ConflictError, NotFoundError, suggest_choice
from rangeline.shared.files import sync_path, translate_write_errors, write_atomically
from rangeline.shared.models.manifest import Manifest
from rangeline.shared.models.ref import NAME_PATTERN, VERSION_PATTERN, ModelRef, validate_model_name
from rangeline.shared.models.stored_model import (
    MANIFEST_FILE,
    StoredModel,
    build_access_error,
    read_model_file,
    read_stored_model,
)
from rangeline.shared.results import ModelSummary

_LIVE_FILE: Final = "live"
_REMOVED_SUFFIX: Final = ".removed"
_PURGE_DELAY_S: Final = 60
"""Time for a frame that opened a version just before its removal to reach the queue."""
_TIMESTAMP_RESOLUTION_S: Final = 2
"""A directory that changed more recently is not cached: two changes can share a timestamp."""

_log = logging.getLogger(__name__)


class _DirectoryListing(NamedTuple):
    """The entries of one model's directory."""

    versions: list[int]
    """The version directories without a removal marker, ascending."""
    removed_versions: set[int]
    max_reserved_version: int
    has_live_file: bool


class ModelStore:
    """Publishes, opens, promotes and removes the model versions under `root`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        # The last argument of each is a timestamp, which invalidates the cached entry.
        self._read_cached = lru_cache(maxsize=1024)(
            lambda name, version, _: read_stored_model(root, name, version)
        )
        self._resolve_cached = lru_cache(maxsize=256)(lambda ref, _: self._resolve_ref(ref))

    def publish_model(
        self, name: str, manifest: Manifest, files: Mapping[str, bytes]
    ) -> StoredModel:
        """Store the next version of `name` atomically. The first version goes live."""
        validate_model_name(name)
        checksums = {file: hashlib.sha256(data).hexdigest() for file, data in files.items()}
        encoded = msgspec.json.encode(msgspec.structs.replace(manifest, sha256=checksums))
        temporary_directory = self.root / name / f".draft-{uuid.uuid4().hex}"
        try:
            with translate_write_errors(self.root / name):
                temporary_directory.mkdir(parents=True)
                for file, data in {**files, MANIFEST_FILE: msgspec.json.format(encoded)}.items():
                    (temporary_directory / file).write_bytes(data)
                    sync_path(temporary_directory / file)
                sync_path(temporary_directory)
                version = self._rename_to_next_version(temporary_directory, name)
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)
        return self._open_version(name, version)

    def open_model(self, ref: str, *, in_use: bool = False) -> StoredModel:
        """Return the version that `NAME@VERSION` names, or the live version of `NAME`.

        A removed version opens only for a track that has it `in_use`.
        """
        parsed = ModelRef.parse(ref)
        if in_use and parsed.version is not None:
            return self._open_version(parsed.name, parsed.version)
        stamp = self._get_change_stamp(parsed.name)
        return self._resolve_cached(parsed, stamp) if stamp else self._resolve_ref(parsed)

    def promote_model(
        self, ref: str, validate_model: Callable[[StoredModel], object], *, force: bool = False
    ) -> StoredModel:
        """Make a version live, unless `validate_model` raises. `NAME` alone selects the newest.

        Without `force`, a version that lacks classes of the live version is rejected.
        """
        name, version = ModelRef.parse(ref)
        model = self._resolve_ref(
            ModelRef(name, version or max(self.list_versions(name), default=None))
        )
        for file in model.files:
            model.read_file(file)
        validate_model(model)
        if not force and (loss := self._describe_class_loss(model)):
            raise ConflictError(f"{loss} To promote it anyway, set `force`.")
        self._move_invalid_live_entry(name)
        write_atomically(self.root / name / _LIVE_FILE, b"%d\n" % model.version)
        return model

    def remove_model(self, ref: str) -> list[str]:
        """Hide one version, or all of `NAME`, from new work. Files remain until they are purged."""
        name, version = ModelRef.parse(ref)
        live_version, versions = self.get_live_version(name), self.list_versions(name)
        selected = [number for number in versions if version in (None, number)]
        if not selected:
            raise self._build_not_found_error(name, version)
        if selected == [live_version] != versions:
            raise ConflictError(f"{ref} is live. Promote another version first, or remove {name}.")
        with translate_write_errors(directory := self.root / name):
            # Newest first: without a live file, an interruption must not change the first version.
            for number in reversed(selected):
                (directory / f"{number}{_REMOVED_SUFFIX}").touch()
            if selected == versions:
                self._move_invalid_live_entry(name)
                (directory / _LIVE_FILE).unlink(missing_ok=True)
            sync_path(directory)
        return [str(ModelRef(name, number)) for number in selected]

    def purge_removed_models(self, in_use: Container[str]) -> None:
        """Delete the files of the removed versions that no track or frame has `in_use`."""
        for marker in self.root.glob(f"*/*{_REMOVED_SUFFIX}"):
            name, version = marker.parent.name, marker.stem
            if VERSION_PATTERN.fullmatch(version) and f"{name}@{version}" not in in_use:
                with suppress(OSError):  # the next purge retries
                    if time.time() - marker.lstat().st_mtime > _PURGE_DELAY_S:
                        shutil.rmtree(marker.with_name(version), ignore_errors=True)

    def list_models(self) -> list[StoredModel]:
        """Return every version that opens, by name and number. Log a warning for damaged ones."""
        models = []
        for name in self.list_names():
            versions = []
            try:
                versions = self.list_versions(name)
                self._read_live_version(name)
            except (ConflictError, NotFoundError) as error:
                _log.warning("%s", error)
            for version in versions:
                try:
                    models.append(self._open_version(name, version))
                except (ConflictError, NotFoundError) as error:
                    _log.warning("%s", error)
        return models

    def summarize_model(self, model: StoredModel) -> ModelSummary:
        return ModelSummary(
            name=model.name,
            version=model.version,
            live=self.get_live_version(model.name) == model.version,
            classes=model.manifest.classes,
            architectures=tuple(member.architecture for member in model.manifest.members),
            create_time=model.manifest.created,
            validation_accuracy=model.manifest.provenance.validation_accuracy.get("1"),
            data_fingerprint=model.manifest.provenance.data_fingerprint,
        )

    def list_names(self) -> list[str]:
        """Return the names that have a version or whose directory is unreadable, sorted."""
        try:
            entries = sorted(path.name for path in self.root.iterdir())
        except FileNotFoundError:
            return []
        except OSError as error:
            raise build_access_error(self.root, error) from None
        names = []
        for name in filter(NAME_PATTERN.fullmatch, entries):
            with suppress(ConflictError):
                if not self.list_versions(name):
                    continue
            names.append(name)
        return names

    def list_versions(self, name: str) -> list[int]:
        """Return the stored versions of `name`, oldest first, including damaged ones."""
        return self._list_entries(name).versions

    def get_live_version(self, name: str) -> int | None:
        """Return the live version of `name`, or None if it has no valid one."""
        with suppress(ConflictError, NotFoundError):
            return self._read_live_version(name)
        return None

    def _resolve_ref(self, ref: ModelRef) -> StoredModel:
        """Open the version of `ref`, or the live one. A removed version is not found."""
        name, version = ref
        if version is not None and version not in self.list_versions(name):
            raise self._build_not_found_error(name, version)
        return self._open_version(name, version or self._read_live_version(name))

    def _read_live_version(self, name: str) -> int:
        """Return the live version. Another is never substituted, since it was not promoted."""
        listing = self._list_entries(name)
        if not listing.versions:
            raise self._build_not_found_error(name)
        if listing.has_live_file:
            version = self._read_live_file(name)
        else:
            version = 1
            while version in listing.removed_versions:
                version += 1
        if version in listing.versions:
            return version
        cause = (
            f"version {version} is missing" if version else f"its `{_LIVE_FILE}` file is not valid"
        )
        raise ConflictError(
            f"model {name} has no live version: {cause}. Promote one of its versions "
            f"({', '.join(map(str, listing.versions))}), or remove it."
        )

    def _read_live_file(self, name: str) -> int | None:
        """Return the version number in the live file, or None if it does not hold one."""
        if not (path := self.root / name / _LIVE_FILE).is_file():
            return None
        text = read_model_file(path, name).decode(errors="replace").strip()
        return int(text) if VERSION_PATTERN.fullmatch(text) else None

    def _move_invalid_live_entry(self, name: str) -> None:
        """Rename a directory that occupies the live file's path, which a write cannot replace."""
        if (path := self.root / name / _LIVE_FILE).is_dir(follow_symlinks=False):
            with translate_write_errors(path):
                path.rename(path.with_name(f"{_LIVE_FILE}.invalid-{uuid.uuid4().hex[:8]}"))

    def _describe_class_loss(self, model: StoredModel) -> str | None:
        """Describe the classes of the live version that `model` lacks, or return None."""
        try:
            live_model = self._resolve_ref(ModelRef(model.name))
        except ConflictError:  # the promotion is the repair
            return None
        return describe_class_loss(
            model.ref, model.manifest.classes, live_model.ref, live_model.manifest.classes
        )

    def _get_change_stamp(self, name: str) -> tuple[float, int] | None:
        """Return a value that changes with `name`'s entries, and each second for manual edits."""
        try:
            changed_s = os.stat(f"{self.root}/{name}").st_ctime  # noqa: PTH116 - hot path
        except OSError:
            return None
        now_s = time.time()
        return (changed_s, int(now_s)) if now_s - changed_s > _TIMESTAMP_RESOLUTION_S else None

    def _list_entries(self, name: str) -> _DirectoryListing:
        try:
            with os.scandir(self.root / name) as iterator:
                entries = {entry.name: entry for entry in iterator}
        except FileNotFoundError, NotADirectoryError:
            return _DirectoryListing([], set(), 0, False)
        except OSError as error:
            raise build_access_error(self.root / name, error) from None
        stems = {entry.removesuffix(_REMOVED_SUFFIX) for entry in entries}
        numbers = sorted(map(int, filter(VERSION_PATTERN.fullmatch, stems)))
        removed = {number for number in numbers if f"{number}{_REMOVED_SUFFIX}" in entries}
        versions = [
            number
            for number in numbers
            if number not in removed and not entries[str(number)].is_file(follow_symlinks=False)
        ]
        return _DirectoryListing(versions, removed, max(numbers, default=0), _LIVE_FILE in entries)

    def _open_version(self, name: str, version: int) -> StoredModel:
        """Open a version, even a removed one. It is cached until its manifest file changes."""
        directory = f"{self.root}/{name}/{version}"
        try:
            status = os.stat(f"{directory}/{MANIFEST_FILE}")  # noqa: PTH116 - hot path
        except OSError as error:
            if isinstance(error, FileNotFoundError) and not os.path.lexists(directory):
                raise self._build_not_found_error(name, version) from None
            return read_stored_model(self.root, name, version)  # raises the specific error
        return self._read_cached(name, version, status.st_mtime_ns)

    def _rename_to_next_version(self, temporary_directory: Path, name: str) -> int:
        """Rename `temporary_directory` to the next unused version number, and return that."""
        while True:
            version = 1 + self._list_entries(name).max_reserved_version
            if version == self._read_live_file(name):  # a dangling pointer must not make it live
                version += 1
            if not VERSION_PATTERN.fullmatch(str(version)):
                raise ConflictError(f"{self.root / name} has no unused version number left.")
            try:
                sync_path(temporary_directory.rename(self.root / name / str(version)).parent)
                return version
            except OSError as error:  # another publisher may have taken that number first
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise

    def _build_not_found_error(self, name: str, version: int | None = None) -> NotFoundError:
        if versions := self.list_versions(name):
            hint = f"Its versions are {', '.join(map(str, versions))}."
            return NotFoundError(f"model {name!r} has no version {version}. {hint}")
        names = self.list_names()
        hint = (
            suggest_choice(name, names) if names else "The store is empty: run `rangeline train`."
        )
        return NotFoundError(f"there is no model named {name!r}. {hint}")


def describe_class_loss(
    ref: str, classes: Sequence[str], live_ref: str, live_classes: Sequence[str]
) -> str | None:
    """Return a sentence that lists the `live_classes` absent from `classes`, or None."""
    if missing_classes := sorted({*live_classes} - {*classes}):
        return f"{ref} lacks classes of the live version {live_ref}: {', '.join(missing_classes)}."
    return None
