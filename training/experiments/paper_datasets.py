"""Selects the chips that the papers used from a superset, such as AFRL's public discs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Final

import numpy as np

from rangeline.training.data import Dataset, Example, is_selected, normalize_class_name
from rangeline.training.selection import Origin, Selection

_TRAINING_DEPRESSION_DEG: Final = 17
_TEST_DEPRESSION_DEG: Final = 15
_TRAINING_SERIALS: Final = {"bmp2": "9566", "t72": "132"}
"""From Wang et al.'s Table 1. MSTAR's other vehicles of these classes are the variants."""


def select_training_set(data: Dataset) -> Dataset:
    """Select MSTAR's training chips: the papers' serial numbers, at 17° depression."""
    data = select_depression(data, _TRAINING_DEPRESSION_DEG)
    return _filter_with_fallback(data, _has_training_serial)


def select_standard_test_set(data: Dataset, training: Dataset) -> Dataset:
    """Select MSTAR's standard test chips: the vehicles of `training`, at 15° depression."""
    training_vehicles = set(map(_get_class_and_serial, training.examples))
    return _filter_with_fallback(
        select_depression(data, _TEST_DEPRESSION_DEG),
        lambda example: _get_class_and_serial(example) in training_vehicles,
    )


def select_combined_test_set(test: Dataset, variants: Dataset | None) -> Dataset:
    """Select every vehicle of the classes of `test` in either dataset, at 15° depression."""
    test = select_depression(test, _TEST_DEPRESSION_DEG)
    if not variants:
        return test
    return _append_variants(test, select_depression(variants, _TEST_DEPRESSION_DEG))


def select_origin(data: Dataset, origin: Origin) -> Dataset:
    """Select the chips of `origin`, and all chips of any class that has none."""
    selection = Selection(origin=origin)
    return _filter_with_fallback(data, lambda example: is_selected(example.truth, selection))


def subsample_vehicles(data: Dataset, chips_per_vehicle: int | None) -> Dataset:
    """Select at most `chips_per_vehicle` evenly spaced chips of each vehicle; all if it is None."""
    if chips_per_vehicle is None:
        return data
    indices: set[int] = set()
    for chips in data.group_by_vehicle():
        positions = np.linspace(0, len(chips), min(chips_per_vehicle, len(chips)), endpoint=False)
        indices.update(chips[int(position)] for position in positions)
    return data.select_examples(sorted(indices))


def _filter_with_fallback(data: Dataset, predicate: Callable[[Example], bool]) -> Dataset:
    """Select the examples that satisfy `predicate`, and all of any class in which none does."""
    matched_labels = {example.label for example in data.examples if predicate(example)}
    examples = tuple(
        example
        for example in data.examples
        if example.label not in matched_labels or predicate(example)
    )
    return replace(data, examples=examples)


def _append_variants(test: Dataset, variants: Dataset) -> Dataset:
    """Append the chips of `variants` that are of the classes of `test` and not already in it.

    Their labels are converted to the spelling used by `test`.
    """
    test_fingerprints = {example.fingerprint for example in test.examples}
    test_labels = {normalize_class_name(label): label for label in test.classes}
    new_examples = (
        replace(example, label=label)
        for example in variants.examples
        if (label := test_labels.get(normalize_class_name(example.label)))
        and example.fingerprint not in test_fingerprints
    )
    return replace(test, examples=(*test.examples, *new_examples))


def select_depression(data: Dataset, depression_deg: int) -> Dataset:
    """Select the chips at `depression_deg`, and all chips of any class that has none."""
    selection = Selection(depressions_deg=(depression_deg,))
    return _filter_with_fallback(data, lambda example: is_selected(example.truth, selection))


def _get_class_and_serial(example: Example) -> tuple[str, str | None]:
    return normalize_class_name(example.label), example.truth.serial


def _has_training_serial(example: Example) -> bool:
    return _get_class_and_serial(example) in _TRAINING_SERIALS.items()
