"""Lists and filters the chip files under a directory, without decoding them."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Final, Literal

from rangeline.shared.errors import NotFoundError
from rangeline.shared.read_options import Scaling
from rangeline.shared.readers import FORMATS, Format, detect_format, parse_path_metadata
from rangeline.training.data.directory_names import (
    get_split_name,
    is_documentation_directory,
    is_encoding_directory,
    is_layout_directory,
    is_system_directory,
)
from rangeline.training.data.labels import normalize_class_name

type Purpose = Literal["train", "test"]

_UNRECOGNIZED_REASON: Final = "stray"


@dataclass(slots=True)
class Listing:
    """The chip files under `root` with their formats, and what was skipped."""

    root: Path
    files: dict[Path, Format] = field(default_factory=dict)
    empty_directories: list[Path] = field(default_factory=list)
    """Directories with no chip file at any depth."""
    documentation_directories: list[Path] = field(default_factory=list)
    """Directories that were skipped for a name such as `docs` or `tools`."""
    skipped: Counter[str] = field(default_factory=Counter)
    """The count of skipped files by reason. Manifests store the reasons as keys."""

    def skip_files(self, paths: list[Path], reason: str) -> None:
        for path in paths:
            del self.files[path]
            self.skipped[reason] += 1


def list_chips(
    root: Path,
    on_unreadable: Callable[[Path], None] | None = None,
    class_keys: Collection[str] = (),
) -> Listing:
    """List the chip files under `root`, following symbolic links.

    A directory or file that cannot be opened is passed to `on_unreadable`; without that callback
    it raises `NotFoundError`. System directories are skipped, and so are documentation
    directories unless their normalised name is in `class_keys`.
    """
    if not root.is_dir():
        raise NotFoundError(
            f"{root} is not a directory. Specify one that has a subdirectory for each class."
        )
    listing, directories = Listing(root), []
    nonempty_directories: set[Path] = set()
    for directory, file_names in _list_data_directories(listing, on_unreadable, class_keys):
        directories.append(directory)
        previous_count = len(listing.files)
        for name in sorted(file_names):
            path = directory / name
            try:
                chip_format = infer_chip_format(path)
            except NotFoundError:
                if on_unreadable is None:
                    raise
                on_unreadable(path)
                continue
            if chip_format:
                listing.files[path] = chip_format
            else:
                listing.skipped[_UNRECOGNIZED_REASON] += 1
        if len(listing.files) > previous_count:
            nonempty_directories.update([directory, *directory.parents])
    listing.empty_directories = [path for path in directories if path not in nonempty_directories]
    return listing


def _list_data_directories(
    listing: Listing, on_unreadable: Callable[[Path], None] | None, class_keys: Collection[str]
) -> list[tuple[Path, list[str]]]:
    """Return (directory, file names) under `listing.root`, and record the skipped directories.

    A directory that several symbolic links reach is returned once for each split that contains
    it. A path outside all splits is returned only if no split contains the directory.
    """

    def handle_error(error: OSError) -> None:
        if on_unreadable is None:
            raise NotFoundError(
                f"{error.filename} cannot be read ({error.strerror}). Check the directory."
            )
        on_unreadable(Path(error.filename))

    root = listing.root
    visited: dict[tuple[Path, str | None], tuple[Path, list[str]]] = {}
    for path, subdirectory_names, file_names in os.walk(
        root, followlinks=True, onerror=handle_error
    ):
        directory = Path(path)
        resolved_path, split = directory.resolve(), get_split_name(root, directory)
        ancestors = directory.relative_to(root).parents
        is_cycle = any((root / ancestor).resolve() == resolved_path for ancestor in ancestors)
        if is_cycle or (resolved_path, split) in visited:
            subdirectory_names.clear()
            continue
        visited[resolved_path, split] = directory, file_names
        documentation_names = [
            name
            for name in sorted(filter(is_documentation_directory, subdirectory_names))
            if normalize_class_name(name) not in class_keys
        ]
        listing.documentation_directories += [directory / name for name in documentation_names]
        skipped_names = {*documentation_names, *filter(is_system_directory, subdirectory_names)}
        for name in skipped_names:
            listing.skipped.update(
                _UNRECOGNIZED_REASON for *_, files in os.walk(directory / name) for _ in files
            )
        subdirectory_names[:] = sorted(set(subdirectory_names) - skipped_names)
    paths_in_splits = {resolved_path for resolved_path, split in visited if split}
    return [
        entry
        for (resolved_path, split), entry in visited.items()
        if split or resolved_path not in paths_in_splits
    ]


def select_split(listing: Listing, purpose: Purpose, *, include_unsplit: bool) -> None:
    """Skip the files of every split but `purpose`, unless that would leave no file.

    Files outside all splits could be training or test data. If the `purpose` split exists, they
    are retained only with `include_unsplit`.
    """
    paths_by_split = defaultdict(list)
    for path in listing.files:
        paths_by_split[get_split_name(listing.root, path.parent)].append(path)
    selected = {purpose, None} if include_unsplit or purpose not in paths_by_split else {purpose}
    if selected & paths_by_split.keys():
        for split, paths in paths_by_split.items():
            if split not in selected:
                listing.skip_files(paths, f"in {split} folders" if split else f"outside {purpose}")


def skip_duplicate_encodings(listing: Listing, scaling: Scaling | None) -> None:
    """Retain only the best encoding of each chip, such as a Phoenix file over its JPEG preview.

    Encodings are ranked in the order of `FORMATS`. Among SAMPLE's renderings of a chip, the one in
    `scaling` (by default `qpm`) is preferred.
    """
    formats = {chip_format.name: chip_format for chip_format in listing.files.values()}
    if len(formats) == 1 and not formats.popitem()[1].is_image:
        return
    encodings_by_chip = defaultdict(list)
    for path, chip_format in listing.files.items():
        metadata = parse_path_metadata(str(path))
        directory = path.parent.parent if is_encoding_directory(path.parent.name) else path.parent
        scope = None if metadata.is_sample else directory  # SAMPLE's names are globally unique
        rank = FORMATS.index(chip_format), metadata.scaling != (scaling or "qpm")
        encodings_by_chip[scope, metadata.stem].append((rank, path))
    for encodings in encodings_by_chip.values():
        best_rank = min(rank for rank, _ in encodings)
        duplicate_paths = [path for rank, path in encodings if rank > best_rank]
        listing.skip_files(duplicate_paths, "repeating a chip")


def skip_unlabelled_images(listing: Listing) -> None:
    """Skip images above the class directories, such as plots, unless they have SAMPLE's names."""
    if not any(chip_format.is_image for chip_format in listing.files.values()):
        return
    ancestors = {
        ancestor
        for directory in {path.parent for path in listing.files}
        for ancestor in directory.parents
    }
    unlabelled_paths = [
        path
        for path, chip_format in listing.files.items()
        if chip_format.is_image
        and path.parent in ancestors
        and all(map(is_layout_directory, path.parent.relative_to(listing.root).parts))
        and not parse_path_metadata(path.name).is_sample
    ]
    listing.skip_files(unlabelled_paths, "in no class folder")


def infer_chip_format(path: Path) -> Format | None:
    """Return the format of `path` from its suffix or signature, or None if it is not a chip file.

    A chip format's suffix is sufficient, so that a damaged chip is reported rather than skipped.
    """
    if path.name.startswith("."):
        return None
    suffix_format = _find_format_by_suffix(path.suffix[1:].lower())
    # Only images may be skipped without being read, so only their signature must be checked.
    if suffix_format and not suffix_format.is_image:
        return suffix_format
    return (detect_format(path) if path.is_file() else None) or suffix_format


@lru_cache(maxsize=256)
def _find_format_by_suffix(suffix: str) -> Format | None:
    return next((entry for entry in FORMATS if re.fullmatch(entry.suffix_pattern, suffix)), None)
