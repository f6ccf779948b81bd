"""Output of predictions, one per line."""

from collections.abc import Mapping
from typing import Final

import msgspec

from rangeline.services.cli.output.console import print_error, print_json
from rangeline.shared.results import Answer, Result

_TOP_CLASS_COUNT: Final = 3


def print_prediction(subject: str, answer: Answer, as_json: bool, **extra_fields: object) -> None:
    """Print the prediction for `subject` (a file or track) to stdout, or its error to stderr.

    `extra_fields` are added to the JSON object.
    """
    if answer.error is not None:
        print_error(answer.error if subject in answer.error else f"{subject}: {answer.error}")
    elif as_json:
        fields = msgspec.structs.asdict(answer)
        print_json(extra_fields | {key: value for key, value in fields.items() if key != "error"})
    else:
        score = answer.in_distribution_score
        suffix = "" if score is None else f"  score {format_score(score)}"
        suffix += "  duplicate" if isinstance(answer, Result) and answer.duplicate else ""
        label, probabilities = answer.label or "unknown", format_top_classes(answer.probabilities)
        print(f"{subject}  {label}  ({probabilities}){suffix}", flush=True)


def format_score(score: float | None) -> str:
    return "-" if score is None else f"{score:+.2f}"


def format_top_classes(probabilities: Mapping[str, float]) -> str:
    ranked = sorted(probabilities.items(), key=lambda item: -item[1])
    return ", ".join(
        f"{label} {probability:.1%}" for label, probability in ranked[:_TOP_CLASS_COUNT]
    )
