"""Output of a calibration, fine-tuning or adaptation, whether local or queued."""

from typing import TYPE_CHECKING

import msgspec

from rangeline.services.cli.output.console import print_json, print_table
from rangeline.services.cli.output.summaries import print_serving_status

if TYPE_CHECKING:
    from rangeline.shared.models import ModelStore, StoredModel
    from rangeline.training.transfer.summary import CalibrationSummary, DerivationSummary


def print_derived_model(
    model: StoredModel, summary: DerivationSummary, store: ModelStore, as_json: bool
) -> None:
    """Print the new `model`, its `summary`, and whether it is live."""
    is_live, manifest = store.get_live_version(model.name) == model.version, model.manifest
    if as_json:
        print_json(
            {
                "model": model.name,
                "version": model.version,
                "live": is_live,
                "classes": manifest.classes,
                "cpu_seconds": manifest.provenance.cpu_seconds,
            }
            | msgspec.structs.asdict(summary)
        )
        return
    print(f"Stored {model.ref}, with the classes {', '.join(manifest.classes)}.")
    print_derivation_summary(summary)
    print_serving_status(model.ref, is_live=is_live)


def print_derivation_summary(summary: DerivationSummary) -> None:
    used_count = sum(summary.used_chips.values())
    print(f"Derived from {summary.parent}, using {used_count:,} of {summary.chips:,} chips.")
    print_table(
        ["class", ">chips used"],
        (
            [f"{label} (new)" if label in summary.new_classes else label, f"{count:,}"]
            for label, count in sorted(summary.used_chips.items())
        ),
    )
    if summary.calibration:
        _print_calibration_summary(summary.calibration)


def _print_calibration_summary(summary: CalibrationSummary) -> None:
    print(
        f"{summary.rejected_fraction:.1%} of them get no label, and "
        f"{summary.parent_rejected_fraction:.1%} did before. Accuracy: {summary.accuracy:.1%}."
    )
    if summary.unknown_classes:
        print("Classes that the model lacks were excluded from the fit:")
        print_table(
            ["class", ">chips", ">labelled wrongly"],
            (
                [label, f"{result.chips:,}", f"{result.labelled_fraction:.1%}"]
                for label, result in sorted(summary.unknown_classes.items())
            ),
        )
