"""A directory of labelled chips, loaded into memory."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rangeline.shared.chips import Chip, ChipFile, GroundTruth
from rangeline.shared.errors import InvalidInputError, prefix_errors
from rangeline.shared.read_options import DEFAULT_READING, Reading
from rangeline.shared.readers import merge_model_defaults
from rangeline.training.data.labels import normalize_class_name
from rangeline.training.data.listing import Purpose
from rangeline.training.data.scan import (
    ScanEntry,
    describe_skipped,
    scan_directory,
    scan_unlabelled_directory,
)
from rangeline.training.selection import SELECT_ALL, Selection


@dataclass(frozen=True, kw_only=True, slots=True, eq=False)
class Example:
    """One labelled chip and the file that it was read from."""

    path: Path
    label: str
    chip: Chip
    truth: GroundTruth
    is_model_labelled: bool = False
    """Whether `label` is a model's prediction (a pseudo-label) rather than the user's."""
    source_fingerprint: str = ""
    """For a chip that a model stores, the fingerprint of the chip that it was cropped from."""

    @property
    def fingerprint(self) -> str:
        """A hash of the pixels, independent of the file name."""
        return (
            self.source_fingerprint or hashlib.sha256(self.chip.pixels.tobytes()).hexdigest()[:16]
        )


@dataclass(frozen=True, kw_only=True, slots=True, eq=False)
class Dataset:
    """The labelled chips that were loaded from the directory `root`."""

    root: Path
    examples: tuple[Example, ...]
    reading: Reading = DEFAULT_READING
    """The resolved read options, which become the defaults of a model trained on this data."""
    skipped: Mapping[str, int] = field(default_factory=dict)
    """The count of skipped files by reason."""
    selection: Selection = SELECT_ALL
    """The filter with which the chips were loaded."""

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(sorted({example.label for example in self.examples}))

    @property
    def has_azimuth(self) -> bool:
        return all(example.truth.azimuth_deg is not None for example in self.examples)

    @property
    def synthetic(self) -> bool:
        return any(example.truth.synthetic for example in self.examples)

    @property
    def fingerprint(self) -> str:
        """A hash of the labels and pixels, independent of the order of the examples."""
        digests = sorted(f"{example.label}/{example.fingerprint}" for example in self.examples)
        return hashlib.sha256("\n".join(digests).encode()).hexdigest()[:16]

    def group_by_vehicle(self) -> list[list[int]]:
        """Return the example indices of each vehicle: one (class, serial, origin).

        Indices are sorted by azimuth, or by file name where the azimuth is unknown.
        """
        groups = defaultdict(list)
        for index, example in enumerate(self.examples):
            sort_key = example.truth.azimuth_deg or 0.0, example.path.name
            vehicle = example.label, example.truth.serial or "", example.truth.synthetic
            groups[vehicle].append((sort_key, index))
        return [[index for _, index in sorted(groups[vehicle])] for vehicle in sorted(groups)]

    def select_examples(self, indices: Sequence[int]) -> Dataset:
        return replace(self, examples=tuple(self.examples[index] for index in indices))

    def get_class_indices(self, classes: Sequence[str]) -> list[int]:
        """Return each example's index in a model's `classes`, matching any spelling."""
        indices = {normalize_class_name(label): index for index, label in enumerate(classes)}
        for label in self.classes:
            if normalize_class_name(label) not in indices:
                raise InvalidInputError(
                    f"{self.root} has a class {label!r} that the model does not know. "
                    f"Select among its classes ({', '.join(classes)}) with `selection.classes`."
                )
        return [indices[normalize_class_name(example.label)] for example in self.examples]


def load_dataset(
    root: Path,
    explicit_options: Reading = DEFAULT_READING,
    model_defaults: Reading = DEFAULT_READING,
    *,
    selection: Selection = SELECT_ALL,
    purpose: Purpose = "train",
    expected_classes: Sequence[str] = (),
) -> Dataset:
    """Load the chips under `root` that match `selection`.

    If `root` has training and test splits, `purpose` selects one. When loading data for an existing
    model, `model_defaults` and `expected_classes` are that model's read options and classes.
    """
    scan = scan_directory(
        root,
        lambda file: file,
        explicit_options,
        model_defaults,
        selection=selection,
        purpose=purpose,
        expected_classes=expected_classes,
    )
    if not scan.entries:
        raise InvalidInputError(
            f"{root} holds no chips. Put them in one subdirectory per class. "
            + describe_skipped(scan.skipped)
        )
    if scan.empty_class_directories:
        raise InvalidInputError(
            f"the class directory {scan.empty_class_directories[0]} holds no chips. "
            "Add chips, remove it, or list the other classes in `selection.classes`."
        )
    return Dataset(
        root=root,
        examples=tuple(example for entry in scan.entries for example in _iterate_examples(entry)),
        reading=merge_model_defaults(entry.payload.reading for entry in scan.entries),
        skipped=scan.skipped,
        selection=selection,
    )


def load_unlabelled_dataset(
    root: Path, explicit_options: Reading, model_defaults: Reading, selection: Selection
) -> Dataset:
    """Load the distinct chips under `root`, in any layout, as `remove_labels` returns them."""
    scan = scan_unlabelled_directory(root, explicit_options, model_defaults, selection)
    if not scan.entries:
        raise InvalidInputError(
            f"{root} holds no selected chips. `rangeline inspect` lists its files. "
            + describe_skipped(scan.skipped)
        )
    entries = (replace(entry, label="") for entry in scan.entries)
    data = Dataset(
        root=root,
        examples=tuple(example for entry in entries for example in _iterate_examples(entry)),
        reading=merge_model_defaults(entry.payload.reading for entry in scan.entries),
        skipped=scan.skipped,
    )
    return remove_labels(data)


def remove_labels(data: Dataset) -> Dataset:
    """Return the distinct chips of `data`, with empty labels and no serials.

    They are sorted by fingerprint, because the order of their paths could reveal their classes.
    """
    examples = {
        example.fingerprint: replace(
            example, label="", truth=replace(example.truth, label=None, serial=None)
        )
        for example in data.examples
    }
    return replace(data, examples=tuple(examples[key] for key in sorted(examples)))


def _iterate_examples(entry: ScanEntry[ChipFile]) -> Iterator[Example]:
    """Yield the chip of `entry`, or one example per profile of a precomputed HRRP file."""
    if entry.label is None:
        raise InvalidInputError(
            f"{entry.path} has no class label. Move it into a directory named for its class."
        )
    chip = entry.payload.chip
    if chip.kind != "profiles":
        yield Example(path=entry.path, label=entry.label, chip=chip, truth=entry.truth)
        return
    for profile in chip.pixels.T:
        with prefix_errors(entry.path):
            profile_chip = replace(chip, pixels=profile[:, None])
        yield Example(path=entry.path, label=entry.label, chip=profile_chip, truth=entry.truth)
