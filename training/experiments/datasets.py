"""An experiment's input datasets, and their division into training, adaptation and test sets."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Final

import numpy as np

from rangeline.shared.errors import InvalidInputError
from rangeline.training.data import Dataset, is_selected, normalize_class_name
from rangeline.training.experiments import paper_datasets
from rangeline.training.selection import Selection

ALL_SECTORS: Final = "all sectors"
"""The name of a test set that includes the adaptation set."""

_SECTOR_COUNT: Final = 12
_SAMPLE_ADAPTATION_SELECTION: Final = Selection(depressions_deg=(14, 15, 16), origin="real")
_SAMPLE_TEST_SELECTION: Final = Selection(depressions_deg=(17,), origin="real")


@dataclass(frozen=True, kw_only=True, slots=True)
class InputDatasets:
    """The directories that the user specified. An `ExperimentSpec` lists the optional ones."""

    training: Dataset
    test: Dataset
    other_tests: tuple[Dataset, ...] = ()
    variants: Dataset | None = None
    """Other vehicles of the training classes."""
    unknown: Dataset | None = None
    """Chips that include classes that `training` lacks."""
    original: Dataset | None = None
    """Test chips from the conditions of `training`, where `test` is from other conditions."""


@dataclass(frozen=True, kw_only=True, slots=True)
class SelectedDatasets:
    training_set: Dataset
    test_sets: Mapping[str, Dataset]
    adaptation_set: Dataset | None = None
    """The chips that `adapt` gets, without their labels."""


def select_standard_datasets(inputs: InputDatasets) -> SelectedDatasets:
    """Select MSTAR's `standard` test set: the training vehicles, at 15° instead of 17°."""
    training = paper_datasets.select_training_set(inputs.training)
    standard = paper_datasets.select_standard_test_set(inputs.test, training)
    return SelectedDatasets(training_set=training, test_sets={"standard": standard})


def select_datasets_with_variants(inputs: InputDatasets) -> SelectedDatasets:
    """Also select `variants`, if there are any: `standard` plus the classes' other vehicles."""
    selected = select_standard_datasets(inputs)
    combined = paper_datasets.select_combined_test_set(inputs.test, inputs.variants)
    if len(combined.examples) == len(selected.test_sets["standard"].examples):
        return selected
    return replace(selected, test_sets={**selected.test_sets, "variants": combined})


def select_rejection_datasets(inputs: InputDatasets) -> SelectedDatasets:
    """Also select `unknown`: the classes of `inputs.unknown` that are not training classes."""
    selected = select_datasets_with_variants(inputs)
    if not inputs.unknown:
        return selected
    unknown = exclude_classes(inputs.unknown, *inputs.training.classes)
    if not unknown.examples:
        raise InvalidInputError(
            f"every class in {unknown.root} is a training class. Set `unknown` to a directory "
            "that has other classes."
        )
    return replace(selected, test_sets={**selected.test_sets, "unknown": unknown})


def select_named_test_sets(inputs: InputDatasets) -> SelectedDatasets:
    """Use each test directory whole, under its name, or under its path if names repeat."""
    tests = inputs.test, *inputs.other_tests
    test_sets = {data.root.absolute().name: data for data in tests}
    if len(test_sets) < len(tests):
        test_sets = {str(data.root): data for data in tests}
    training = paper_datasets.select_training_set(inputs.training)
    return SelectedDatasets(training_set=training, test_sets=test_sets)


def select_depression_datasets(inputs: InputDatasets) -> SelectedDatasets:
    """Divide the 30° chips into alternate sectors, for adaptation and for testing."""
    training = paper_datasets.select_training_set(inputs.training)
    test = paper_datasets.select_depression(inputs.test, 30)
    adaptation_set, other_sectors = split_alternate_sectors(test)
    test_sets = {"other sectors": other_sectors, ALL_SECTORS: test}
    if inputs.original:
        test_sets["original"] = paper_datasets.select_standard_test_set(inputs.original, training)
    return SelectedDatasets(
        training_set=training, test_sets=test_sets, adaptation_set=adaptation_set
    )


def select_sample_datasets(inputs: InputDatasets) -> SelectedDatasets:
    """Select SAMPLE's synthetic chips for training, and its measured chips for testing."""
    return SelectedDatasets(
        training_set=paper_datasets.select_origin(inputs.training, "synthetic"),
        test_sets={"standard": paper_datasets.select_origin(inputs.test, "real")},
    )


def select_sample_adaptation_datasets(inputs: InputDatasets) -> SelectedDatasets:
    """Divide SAMPLE's measured chips by depression: 14° to 16° to adapt, and 17° to test."""
    selected = select_sample_datasets(inputs)
    measured = selected.test_sets["standard"]
    return replace(
        selected,
        test_sets={
            "17°": _select_sample_chips(measured, _SAMPLE_TEST_SELECTION),
            "all (not blind)": measured,
        },
        adaptation_set=_select_sample_chips(measured, _SAMPLE_ADAPTATION_SELECTION),
    )


def _select_sample_chips(data: Dataset, selection: Selection) -> Dataset:
    examples = tuple(example for example in data.examples if is_selected(example.truth, selection))
    if not examples:
        angles = " or ".join(f"{angle_deg}°" for angle_deg in selection.depressions_deg)
        raise InvalidInputError(
            f"{data.root} has no measured chip at {angles} depression. Specify SAMPLE's root."
        )
    return replace(data, examples=examples)


def split_alternate_sectors(data: Dataset) -> tuple[Dataset, Dataset]:
    """Return the chips of the even and of the odd 30° azimuth sectors.

    Without azimuth, a sector is a twelfth of a class's files in name order.
    """
    indices_by_class = defaultdict(list)
    for index, example in sorted(enumerate(data.examples), key=lambda pair: pair[1].path.name):
        indices_by_class[example.label].append(index)
    revolutions = np.zeros(len(data.examples))
    if data.has_azimuth:
        revolutions[:] = [(example.truth.azimuth_deg or 0) / 360 for example in data.examples]
    else:
        for indices in indices_by_class.values():
            revolutions[indices] = np.arange(len(indices)) / len(indices)
    is_odd = np.floor(_SECTOR_COUNT * revolutions + 1e-9) % 2 == 1
    if is_odd.all() or not is_odd.any():
        raise InvalidInputError(
            f"{data.root} has too few aspects to divide into alternate 30° sectors. Provide chips "
            "from all around each vehicle."
        )
    return (
        data.select_examples(np.flatnonzero(~is_odd).tolist()),
        data.select_examples(np.flatnonzero(is_odd).tolist()),
    )


def select_classes(data: Dataset, *labels: str) -> Dataset:
    """Return the chips of the classes `labels`, in any spelling."""
    other_labels = exclude_classes(data, *labels).classes
    return exclude_classes(data, *other_labels)


def exclude_classes(data: Dataset, *labels: str) -> Dataset:
    """Return the chips of all classes except `labels`, in any spelling."""
    keys = set(map(normalize_class_name, labels))
    examples = (
        example for example in data.examples if normalize_class_name(example.label) not in keys
    )
    return replace(data, examples=tuple(examples))
