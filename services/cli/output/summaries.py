"""Summaries of training runs and searches, whether local or queued."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Final

from msgspec.structs import astuple

from rangeline.services.cli.output.console import format_number, print_json, print_table

if TYPE_CHECKING:
    from rangeline.shared.models import ModelStore, StoredModel
    from rangeline.training.evaluation.class_metrics import ClassMetrics
    from rangeline.training.search.records import SearchSummary

_SUMMARY_TRACK_LENGTHS: Final = ("1", "4", "16")


def print_stored_model(
    model: StoredModel, store: ModelStore, as_json: bool, **extra_fields: object
) -> None:
    """Print the classes and validation metrics of a new `model`, and whether it is live."""
    from rangeline.training.evaluation.class_metrics import read_class_metrics

    class_metrics = read_class_metrics(model)
    is_live = store.get_live_version(model.name) == model.version
    provenance = model.manifest.provenance
    if as_json:
        print_json(
            {
                "model": model.name,
                "version": model.version,
                "live": is_live,
                "classes": model.manifest.classes,
                "chips": provenance.n_chips,
                "skipped": provenance.skipped,
                "validation_accuracy": provenance.validation_accuracy,
                "class_metrics": class_metrics,
                "cpu_seconds": provenance.cpu_seconds,
            }
            | extra_fields
        )
        return
    print(f"Stored {model.ref}, with the classes {', '.join(model.manifest.classes)}.")
    if accuracy := provenance.validation_accuracy:
        percentages = ", ".join(f"{accuracy[length]:.1%}" for length in _SUMMARY_TRACK_LENGTHS)
        print(f"Validation accuracy after 1, 4 and 16 chips: {percentages}.")
    print_class_metrics(class_metrics)
    print_serving_status(model.ref, is_live=is_live)


def print_serving_status(ref: str, *, is_live: bool) -> None:
    print("It is live." if is_live else f"To serve it, run `rangeline models promote {ref}`.")


def print_class_metrics(class_metrics: Mapping[str, ClassMetrics]) -> None:
    if not class_metrics:
        return
    recall_headers = [f">recall after {length}" for length in _SUMMARY_TRACK_LENGTHS]
    print_table(
        ["class", ">chips", ">validation", *recall_headers],
        (
            [
                label,
                f"{metrics.chip_count:,}",
                f"{metrics.validation_chip_count:,}",
                *(f"{metrics.recall[length]:.1%}" for length in _SUMMARY_TRACK_LENGTHS),
            ]
            for label, metrics in sorted(class_metrics.items())
        ),
    )


def print_search_summary(summary: SearchSummary) -> None:
    counts = ", ".join(f"{count:,} {state}" for state, count in sorted(summary.trials.items()))
    print(f"\nTrials: {counts}.")
    print(f"Pareto front of accuracy against {summary.measure}, on {summary.accelerator}:")
    print_table(
        [">trial", ">validation", ">latency ms", ">energy mJ", ">size MB"],
        (
            [trial.number, f"{trial.accuracy:.2%}", *map(format_number, astuple(trial.price))]
            for trial in summary.front
            if trial.price
        ),
    )
    print(f"\nTrial {summary.stored.number} is stored:")
    for name, value in sorted(summary.stored.parameters.items()):
        print(f"  {name} = {format_number(value) if isinstance(value, float) else value}")
