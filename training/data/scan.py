"""Reads the chips under a directory one at a time, labels them and applies a selection."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rangeline.shared.chips import ChipFile, GroundTruth
from rangeline.shared.errors import InvalidInputError, RangelineError
from rangeline.shared.read_options import DEFAULT_READING, Reading
from rangeline.shared.readers import read_chip
from rangeline.training.data.directory_names import (
    add_directory_metadata,
    is_layout_directory,
    normalize_serial,
)
from rangeline.training.data.labels import label_chips, normalize_class_name, validate_class_names
from rangeline.training.data.listing import (
    Listing,
    Purpose,
    infer_chip_format,
    list_chips,
    select_split,
    skip_duplicate_encodings,
    skip_unlabelled_images,
)
from rangeline.training.selection import SELECT_ALL, Selection


@dataclass(frozen=True, kw_only=True, slots=True)
class ScanEntry[T]:
    """One selected chip file."""

    path: Path
    label: str | None
    truth: GroundTruth
    payload: T
    """The value that the scan's `extract` function returned for the file."""


@dataclass(frozen=True, kw_only=True, slots=True)
class ScanResult[T]:
    entries: list[ScanEntry[T]]
    skipped: dict[str, int]
    """The count of skipped files by reason."""
    empty_class_directories: list[Path]
    """Directories without chips that are siblings of class directories."""


def scan_directory[T](
    root: Path,
    extract: Callable[[ChipFile], T],
    explicit_options: Reading = DEFAULT_READING,
    model_defaults: Reading = DEFAULT_READING,
    *,
    selection: Selection = SELECT_ALL,
    purpose: Purpose | None = None,
    expected_classes: Iterable[str] = (),
    on_error: Callable[[RangelineError], None] | None = None,
) -> ScanResult[T]:
    """Read and label the chips under `root` that match `selection`.

    Only the result of `extract` stays in memory for each file. `purpose` selects the training or
    test split; None reads all splits. `expected_classes` identify class directories in an
    ambiguous tree. With `on_error`, the error for a damaged file or an ambiguous documentation
    directory is passed to it and the scan continues.
    """

    def handle_error(error: RangelineError) -> None:
        if on_error is None:
            raise error
        on_error(error)

    def read_file(path: Path) -> ChipFile:
        return read_chip(path, explicit_options, model_defaults)

    class_names = (*selection.classes, *expected_classes)
    listing = list_chips(root, class_keys=set(map(normalize_class_name, class_names)))
    if purpose:
        select_split(listing, purpose, include_unsplit=bool(selection.depressions_deg))
    skip_duplicate_encodings(listing, explicit_options.scaling)
    skip_unlabelled_images(listing)

    chips: list[tuple[Path, GroundTruth]] = []
    payloads: dict[Path, T] = {}
    for path in listing.files:
        try:
            file = read_file(path)
        except RangelineError as error:
            handle_error(error)
            continue
        chips.append((path, truth := add_directory_metadata(file.truth, path.parent)))
        if is_selected(truth, selection):
            payloads[path] = extract(file)
    labels = label_chips(root, chips, class_names)

    selected_keys = set(map(normalize_class_name, selection.classes))

    def is_selected_class(name: str | None) -> bool:
        return not selected_keys or normalize_class_name(name or "") in selected_keys

    entries = [
        ScanEntry(path=path, label=label, truth=truth, payload=payloads[path])
        for (path, truth), label in zip(chips, labels, strict=True)
        if path in payloads and is_selected_class(label)
    ]
    validate_class_names(
        root, ((entry.path, entry.label, entry.truth.label) for entry in entries if entry.label)
    )
    class_keys = set(map(normalize_class_name, filter(None, labels)))
    _validate_selection(listing, selection, [truth for _, truth in chips], class_keys)
    if chips and not entries:
        raise InvalidInputError(
            f"no chip in {root} matches the whole selection. `rangeline inspect` lists its chips."
        )

    class_parents = _find_class_parents(root, (path for path, _ in chips), class_keys)

    def is_possible_class(directory: Path) -> bool:
        return directory.parent in class_parents and is_selected_class(directory.name)

    for directory in filter(is_possible_class, listing.documentation_directories):
        if chip_path := _find_chip_file(directory, listing, read_file):
            handle_error(
                InvalidInputError(
                    f"{directory} is named like a documentation directory, but is next to class "
                    f"directories and holds chips, such as {chip_path.name}. If it is a class, "
                    "rename it or list every class in `selection.classes`. Otherwise move it out "
                    "of the dataset or list the other classes."
                )
            )
    return ScanResult(
        entries=entries,
        skipped=dict(listing.skipped + Counter({"not selected": len(chips) - len(entries)})),
        empty_class_directories=[
            directory
            for directory in filter(is_possible_class, listing.empty_directories)
            if normalize_class_name(directory.name) not in class_keys
            and not is_layout_directory(directory.name)
        ],
    )


def scan_unlabelled_directory(
    root: Path, explicit_options: Reading, model_defaults: Reading, selection: Selection
) -> ScanResult[ChipFile]:
    """Read the chips of all splits under `root` that match `selection`, without labelling them.

    Only `selection.classes`, if set, depends on labels, and so on the directory layout.
    """
    if selection.classes:
        return scan_directory(
            root, lambda file: file, explicit_options, model_defaults, selection=selection
        )
    listing = list_chips(root)
    skip_duplicate_encodings(listing, explicit_options.scaling)
    entries, truths = [], []
    for path in listing.files:
        file = read_chip(path, explicit_options, model_defaults)
        truths.append(truth := add_directory_metadata(file.truth, path.parent))
        if is_selected(truth, selection):
            entries.append(ScanEntry(path=path, label=None, truth=truth, payload=file))
    _validate_selection(listing, selection, truths, set())
    skipped = listing.skipped + Counter({"not selected": len(truths) - len(entries)})
    return ScanResult(entries=entries, skipped=dict(skipped), empty_class_directories=[])


def describe_skipped(skipped: Mapping[str, int]) -> str:
    """Return a sentence with the count of `skipped` files by reason, or "" if there are none."""
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in skipped.items())
    return f"Files skipped: {reasons}." if reasons else ""


def is_selected(truth: GroundTruth, selection: Selection) -> bool:
    """Return whether `truth` matches the depressions, serials and origin of `selection`.

    The class is not checked, since it depends on the directory tree around the chip.
    """
    depressions_deg, serials = selection.depressions_deg, selection.serials
    return (
        (not depressions_deg or _get_nominal_depression(truth) in depressions_deg)
        and (not serials or truth.serial in [*map(normalize_serial, serials)])
        and selection.origin in (None, _get_origin(truth))
    )


def _get_nominal_depression(truth: GroundTruth) -> int | None:
    return None if truth.depression_deg is None else round(truth.depression_deg)


def _get_origin(truth: GroundTruth) -> str:
    return "synthetic" if truth.synthetic else "real"


def _validate_selection(
    listing: Listing, selection: Selection, truths: list[GroundTruth], class_keys: set[str]
) -> None:
    """Reject a value in `selection` that no chip has: a typo would silently shrink the dataset."""
    criteria: list[tuple[str, Iterable[object], Iterable[object]]] = [
        ("class", map(normalize_class_name, selection.classes), class_keys),
        ("depression", selection.depressions_deg, map(_get_nominal_depression, truths)),
        ("serial", map(normalize_serial, selection.serials), (truth.serial for truth in truths)),
        ("origin", filter(None, [selection.origin]), map(_get_origin, truths)),
    ]
    for name, requested_values, chip_values in criteria:
        available = set(chip_values) - {None}
        if truths and (missing := [value for value in requested_values if value not in available]):
            choices = ", ".join(sorted(map(str, available))[:20])
            hint = f"Choose from {choices}." if choices else "No file or directory specifies one."
            message = f"{listing.root} has no chip of {name} {missing[0]}. {hint}"
            raise InvalidInputError(f"{message} {describe_skipped(listing.skipped)}".strip())


def _find_class_parents(root: Path, chip_paths: Iterable[Path], class_keys: set[str]) -> set[Path]:
    """Return the parents of the directories of `chip_paths` that are named for a class."""
    return {
        ancestor.parent
        for directory in {path.parent for path in chip_paths}
        for ancestor in (directory, *directory.parents)
        if ancestor != root and normalize_class_name(ancestor.name) in class_keys
    }


def _find_chip_file(
    directory: Path, listing: Listing, read_file: Callable[[Path], ChipFile]
) -> Path | None:
    """Return a file under `directory` that `read_file` accepts as a chip, or None.

    Images count only if the dataset in `listing` has images too; otherwise they are figures.
    """
    has_images = any(chip_format.is_image for chip_format in listing.files.values())
    for path in sorted(directory.rglob("*")):
        with suppress(RangelineError):
            chip_format = infer_chip_format(path)
            if chip_format and (has_images or not chip_format.is_image):
                read_file(path)
                return path
    return None
