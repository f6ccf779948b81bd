"""Each chip's result as CSV. Imports no torch."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Final

from rangeline.training.data import normalize_class_name
from rangeline.training.evaluation.evaluate import evaluate_model
from rangeline.training.evaluation.results import Evaluation, TrackResult

_FORMULA_PATTERN: Final = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
"""The prefixes with which a spreadsheet reads a cell as a formula, including full-width forms."""


def render_chip_csv(evaluations: Sequence[Evaluation]) -> str:
    """Return one row for each model and chip, with a probability column for every model's class."""
    columns: dict[str, str] = {}
    for evaluation in evaluations:
        for label in evaluation.model.manifest.classes:
            columns.setdefault(normalize_class_name(label), f"probability_{label}")
    rows = [
        _build_row(evaluation, result, columns)
        for evaluation in evaluations
        for result in sorted(
            _get_chip_results(evaluation), key=lambda result: result.first_example.path
        )
    ]
    buffer = io.StringIO()
    # Text is always quoted, so that a `;` in a name does not start a cell in any locale.
    writer = csv.DictWriter(buffer, list(rows[0]), quoting=csv.QUOTE_STRINGS)
    writer.writeheader()
    writer.writerows(rows)
    return buffer.getvalue()


def _get_chip_results(evaluation: Evaluation) -> list[TrackResult]:
    """Return the result of each whole chip. Under `blocks`, a track of length 1 is one look."""
    if evaluation.protocol == "blocks":
        evaluation = evaluate_model(
            evaluation.model, evaluation.data, lengths=[1], threshold=evaluation.threshold
        )
    return evaluation.results[1]


def _build_row(
    evaluation: Evaluation, result: TrackResult, probability_columns: dict[str, str]
) -> dict[str, object]:
    """Return the cells of `result`. `probability_columns` maps a class key to its column name."""
    example, recognition = result.first_example, result.recognition
    probabilities = {
        normalize_class_name(label): probability
        for label, probability in recognition.probabilities.items()
    }
    cells = {
        "model": evaluation.model.ref,
        "file": str(example.path.relative_to(evaluation.data.root)),
        "true_class": result.true_label,
        "known": result.is_known,
        "serial": example.truth.serial,
        "azimuth_deg": example.truth.azimuth_deg,
        "depression_deg": example.truth.depression_deg,
        "most_probable_class": result.predicted_label,
        "label": recognition.label,
        "in_distribution_score": recognition.in_distribution_score,
    } | {column: probabilities.get(key) for key, column in probability_columns.items()}
    return {column: _escape_formula(value) for column, value in cells.items()}


def _escape_formula(value: object) -> object:
    """Prefix text that a spreadsheet would evaluate with an apostrophe."""
    return f"'{value}" if isinstance(value, str) and _FORMULA_PATTERN.match(value) else value
