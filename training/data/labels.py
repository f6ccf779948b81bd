"""Assigns a class to each chip, from its header and its directory path."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Final, NamedTuple

from rangeline.shared.chips import GroundTruth
from rangeline.shared.errors import InvalidInputError
from rangeline.training.data.directory_names import (
    is_layout_directory,
    normalize_serial,
    remove_serial_suffix,
)

_PUBLIC_CLASSES: Final = frozenset(
    {"2s1", "bmp2", "brdm2", "btr60", "btr70", "d7", "t62", "t72", "zil131", "zsu234", "slicy"}
    | {"m1", "m2", "m35", "m60", "m548"}
)
"""The class keys of the MSTAR and SAMPLE datasets."""
_ALIASES: Final = {"slicey": "slicy", "zsu23": "zsu234"}
_ROLE_PATTERN: Final = re.compile(r"(tank|transport|truck|gun|bulldozer)$")
_SURROGATE_PATTERN: Final = re.compile(r"[\ud800-\udfff]")
_DIGIT_SEPARATOR_PATTERN: Final = re.compile(r"(?<=\d) +(?=\d)")
"""Punctuation is significant only between digits: `1.5t` is not `15t`."""


@lru_cache(maxsize=4096)
def normalize_class_name(label: str) -> str:
    """Return the class key of `label`, which is equal for all spellings of one class.

    For example, `BTR_60`, `btr60_transport` and `BTR60(SN_K10)` all give `btr60`.
    """
    name = unicodedata.normalize("NFC", remove_serial_suffix(label).casefold())
    spaced_name = "".join(character if _is_significant(character) else " " for character in name)
    parts = [part.replace(" ", "") for part in _DIGIT_SEPARATOR_PATTERN.split(spaced_name)]
    vehicle_key = _ROLE_PATTERN.sub("", "".join(parts))
    vehicle_key = _ALIASES.get(vehicle_key, vehicle_key)
    return vehicle_key if vehicle_key in _PUBLIC_CLASSES else ".".join(parts) or label


def _is_significant(character: str) -> bool:
    """Return True for letters, numbers, marks (vowels in some scripts), symbols and raw bytes."""
    category = unicodedata.category(character)
    return category[0] in "LNMS" or category == "Cs"


def validate_class_names(root: Path, chips: Iterable[tuple[Path, str, str | None]]) -> None:
    """Reject class names that are not text, or that normalisation would merge by accident.

    `chips` holds (path, class, label in the header). Spellings may differ between parent
    directories, such as splits, but sibling directories are intended as distinct classes.
    """
    example_paths = {
        (path.parent, label, header_label): path for path, label, header_label in chips
    }
    sources: dict[tuple[Path | None, str], dict[str, Path]] = defaultdict(dict)
    undecodable_paths: dict[Path, None] = {}
    for (directory, label, header_label), path in example_paths.items():
        key = normalize_class_name(label)
        ancestors = (entry for entry in (directory, *directory.parents) if root in entry.parents)
        class_directory = next(
            (ancestor for ancestor in ancestors if normalize_class_name(ancestor.name) == key), None
        )
        if _SURROGATE_PATTERN.search(label):
            undecodable_paths[class_directory or path] = None
        elif class_directory:
            spelling = remove_serial_suffix(class_directory.name)
            sources[class_directory.parent, key][spelling] = class_directory
        elif header_label and normalize_class_name(header_label) == key:
            sources[None, key][remove_serial_suffix(header_label)] = path
    if undecodable_paths:
        raise InvalidInputError(
            f"the class names of {_format_paths(undecodable_paths)} are not valid UTF-8. Rename "
            "them, or extract the archive again with its file name encoding (`unzip -O`)."
        )
    for (_, key), paths in sources.items():
        roles = {role[0] for name in paths if (role := _ROLE_PATTERN.search(name.casefold()))}
        if len(roles if key in _PUBLIC_CLASSES else paths) > 1:
            raise InvalidInputError(
                f"{_format_paths(paths.values())} would be merged into the class {key!r}, because "
                "case, punctuation, Unicode normalisation and MSTAR's role words are ignored in "
                "class names. Move each class into one directory with a distinct name."
            )


def _format_paths(paths: Iterable[Path]) -> str:
    return ", ".join(os.fsencode(path).decode(errors="backslashreplace") for path in paths)


class _ChipGroup(NamedTuple):
    """The chips of one directory whose headers agree. They all get the same label."""

    directory: Path
    header_label: str | None
    serial: str | None


def label_chips(
    root: Path, chips: Sequence[tuple[Path, GroundTruth]], expected_classes: Iterable[str]
) -> list[str | None]:
    """Return the class of each of `chips`, with one spelling per class, or None if it has none.

    In order of precedence, a chip's class is a directory named in `expected_classes`, a directory
    named for a known vehicle, a user-defined directory, or the label in its header.
    """
    groups = [_ChipGroup(path.parent, truth.label, truth.serial) for path, truth in chips]
    example_paths = dict(zip(groups, (path for path, _ in chips), strict=True))
    header_keys = {normalize_class_name(label) for _, label, _ in example_paths if label}
    vehicle_keys = _PUBLIC_CLASSES | header_keys
    known_keys = {*map(normalize_class_name, expected_classes)} | vehicle_keys
    candidates = {group: _list_candidate_names(root, group, known_keys) for group in example_paths}
    prefix_length = _get_common_prefix_length(list(candidates.values()))
    plausible_keys = _PUBLIC_CLASSES | {
        normalize_class_name(name) for names in candidates.values() for name in names
    }

    # User-defined directories override headers, unless they split one of the headers' classes.
    directories_by_header = defaultdict(set)
    for (_, header_label, _), names in candidates.items():
        if header_label:
            outermost_name = tuple(names[prefix_length:][:1])
            directories_by_header[normalize_class_name(header_label)].add(outermost_name)
    overrides_headers = len(header_keys) == 1 or all(
        len(directories) == 1 for directories in directories_by_header.values()
    )

    directory_labels: dict[_ChipGroup, str | None] = {}
    for group, names in candidates.items():
        header_label, distinct_names = group.header_label, names[prefix_length:]
        known_names = [name for name in names if normalize_class_name(name) in known_keys]
        if custom_names := [
            name for name in known_names if normalize_class_name(name) not in vehicle_keys
        ]:
            label: str | None = custom_names[-1]
        elif known_names and header_label and normalize_class_name(header_label) in plausible_keys:
            label = _match_header_label(example_paths[group], header_label, known_names)
        elif known_names:
            label = known_names[-1]
        elif header_label:
            label = distinct_names[0] if distinct_names and overrides_headers else None
        else:
            label = _select_outermost_name(
                root, distinct_names or names[-1:], candidates.values(), prefix_length
            )
        directory_labels[group] = label

    spellings = _choose_spellings(
        directory_labels.values(), (group.header_label for group in directory_labels)
    )
    labels = (directory_labels[group] or group.header_label for group in groups)
    return [spellings[normalize_class_name(label)] if label else None for label in labels]


def _choose_spellings(
    directory_labels: Iterable[str | None], header_labels: Iterable[str | None]
) -> dict[str, str]:
    """Map each class key to its first directory's spelling or, failing that, to a header's."""
    spellings: dict[str, str] = {}
    for label in filter(None, directory_labels):
        spellings.setdefault(normalize_class_name(label), remove_serial_suffix(label))
    for label in filter(None, header_labels):
        key = normalize_class_name(label)
        spellings.setdefault(key, key.upper() if key in _PUBLIC_CLASSES else label)
    return spellings


def _list_candidate_names(root: Path, group: _ChipGroup, known_keys: set[str]) -> list[str]:
    """Return the directory names in the path of `group` that could be its class, outermost first.

    If there is none below `root`, then `root` may itself be the directory of a known class.
    """
    serial = normalize_serial(group.serial or "")

    def is_candidate(name: str) -> bool:
        return normalize_class_name(name) in known_keys or not (
            is_layout_directory(name) or normalize_serial(name) == serial
        )

    root_names = [*filter(is_candidate, root.absolute().parts)][-1:]
    names = [*filter(is_candidate, group.directory.relative_to(root).parts)]
    return names or [name for name in root_names if normalize_class_name(name) in known_keys]


def _get_common_prefix_length(name_lists: list[list[str]]) -> int:
    """Return how many outer directories all chips have in common. These cannot name classes."""
    levels = list(zip(*filter(None, name_lists), strict=False))
    return next((depth for depth, level in enumerate(levels) if len(set(level)) > 1), len(levels))


def _match_header_label(path: Path, header_label: str, directory_names: list[str]) -> str:
    """Return the directory name of the class `header_label`, or reject `path` as misfiled."""
    for name in directory_names:
        if normalize_class_name(name) == normalize_class_name(header_label):
            return name
    raise InvalidInputError(
        f"{path} has the label {header_label} in its header, but is in the directory "
        f"{directory_names[-1]!r}. Move it to the directory of its class, or remove it."
    )


def _select_outermost_name(
    root: Path, names: list[str], name_lists: Iterable[list[str]], prefix_length: int
) -> str | None:
    """Return the first of a chip's candidate class `names`, or None if there are none.

    Raise if that directory has several subdirectories among the chips' `name_lists`, since either
    level could then be the classes.
    """
    if len(names) > 1:
        inner_names = {
            other_names[-1]
            for other_names in name_lists
            if other_names[prefix_length:][:1] == names[:1] and other_names[-1] != names[0]
        }
        if len(inner_names) > 1:
            raise InvalidInputError(
                f"{root}: either {names[0]!r} or its subdirectories, such as {names[-1]!r}, could "
                "be classes. List every class in `selection.classes`."
            )
    return names[0] if names else None
