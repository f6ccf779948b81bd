"""`rangeline compare`."""

import re
from contextlib import nullcontext
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from rangeline.services.cli.commands.cost import (
    ACCELERATOR_HELP,
    DATAFLOW_HELP,
    BatchOption,
    InputSizeOption,
    SequenceLengthOption,
)
from rangeline.services.cli.options import JsonOption
from rangeline.services.cli.output.console import (
    format_number,
    print_json,
    print_notice,
    print_table,
)
from rangeline.services.cli.request_files import require_train_extra
from rangeline.shared.errors import InvalidInputError
from rangeline.shared.files import replace_atomically, translate_write_errors
from rangeline.shared.schema import to_record
from rangeline.shared.settings import Settings

if TYPE_CHECKING:
    from rangeline.costmodel.comparison import ComparisonRow


def compare_models(
    models: Annotated[
        list[str] | None,
        Argument(
            metavar="MODEL",
            help="Stored models, architectures or .onnx files. By default, all architectures.",
        ),
    ] = None,
    accelerators: Annotated[
        list[str] | None,
        Option("--accelerator", metavar="NAME", help=f"{ACCELERATOR_HELP} Repeatable."),
    ] = None,
    dataflows: Annotated[
        list[str] | None, Option("--dataflow", metavar="NAME", help=f"{DATAFLOW_HELP} Repeatable.")
    ] = None,
    batch: BatchOption = 1,
    sequence_length: SequenceLengthOption = None,
    input_size: InputSizeOption = None,
    accuracy: Annotated[
        list[str] | None,
        Option(metavar="MODEL=FRACTION", help="Accuracy on a common test set. Repeatable."),
    ] = None,
    csv: Annotated[
        Path | None, Option(metavar="FILE", help="Also write the table to this CSV file.")
    ] = None,
    figures: Annotated[
        Path | None, Option(metavar="DIRECTORY", help="Directory for cost and tradespace charts.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Compare the costs of several models on several accelerators."""
    from rangeline.costmodel.queries import Attachments, ComparisonQuery, select_query_fields
    from rangeline.services.cost.estimator import CostEstimator

    if figures:
        require_train_extra("--figures", "matplotlib")
    values = select_query_fields(ComparisonQuery, locals())
    values["accuracy"] = dict(map(_parse_accuracy, accuracy or ()))
    query = to_record(values, ComparisonQuery)
    attachments = Attachments.from_names(query.models, query.accelerators)
    rows = CostEstimator(Settings.from_environment()).compare_models(query, attachments)
    if csv:
        _save_csv(rows, csv)
    for (device, dataflow_name), grouped_rows in groupby(
        rows, lambda row: (row.accelerator, row.dataflow)
    ):
        group = list(grouped_rows)
        if as_json:
            for row in group:
                print_json(row)
        else:
            print(f"\n{device}, {dataflow_name} dataflow")
            _print_comparison(group)
        if figures:
            _draw_figures(group, figures, re.sub(r"[^\w.-]+", "_", f"{device}-{dataflow_name}"))


def _save_csv(rows: list[ComparisonRow], path: Path) -> None:
    """Write `rows` to `path`: atomically to a regular file, directly to a pipe or a device."""
    from rangeline.costmodel.comparison import write_csv

    is_special_file = path.exists() and not path.is_file()
    with (
        translate_write_errors(path),
        nullcontext(path) if is_special_file else replace_atomically(path.resolve()) as target,
        target.open("w", newline="", encoding="utf-8") as file,
    ):
        write_csv(rows, file)


def _print_comparison(rows: list[ComparisonRow]) -> None:
    """Print `rows` as one table, or as one table per accuracy source if there are several."""
    from rangeline.costmodel.comparison import group_by_accuracy_source

    groups = group_by_accuracy_source(rows)
    if len(groups.keys() - {""}) <= 1:
        _print_rows(rows)
        return
    for group in groups.values():
        _print_rows(group)
        print()
    print("Accuracies from different data are not ranked against each other. To rank all")
    print("models, evaluate them on one test set and pass --accuracy for each.")


def _print_rows(rows: list[ComparisonRow]) -> None:
    print_table(
        ["network", ">MMACs", ">ms", ">mJ", ">util", "limit", ">accuracy", "Pareto"],
        (
            [
                row.network,
                format_number(row.macs / 1e6),
                format_number(row.latency_ms),
                format_number(row.energy_mj),
                f"{row.utilisation:.0%}",
                row.limit,
                None if row.accuracy is None else f"{row.accuracy:.2%}",
                "yes" if row.pareto else "",
            ]
            for row in rows
        ),
    )
    if sources := dict.fromkeys(row.accuracy_source for row in rows if row.accuracy_source):
        print(f"Accuracy: {'; '.join(sources)}.")


def _draw_figures(rows: list[ComparisonRow], directory: Path, stem: str) -> None:
    """Save the relative costs, and a tradespace per ranked accuracy source, in `directory`."""
    from rangeline.costmodel.comparison import group_by_accuracy_source
    from rangeline.costmodel.figures import draw_relative_costs, draw_tradespace

    draw_relative_costs(rows, path := directory / f"relative-{stem}.png")
    print_notice(f"Wrote {path}.")
    groups = group_by_accuracy_source(row for row in rows if row.accuracy is not None)
    ranked_groups = [group for group in groups.values() if any(row.pareto for row in group)]
    for number, group in enumerate(ranked_groups, 1):
        suffix = f"-{number}" if len(ranked_groups) > 1 else ""
        draw_tradespace(group, path := directory / f"tradespace-{stem}{suffix}.png")
        print_notice(f"Wrote {path}.")
    if not ranked_groups:
        print_notice(
            "No tradespace: no two models have accuracies on the same data. Pass --accuracy."
        )


def _parse_accuracy(text: str) -> tuple[str, float]:
    """Parse `MODEL=FRACTION` into the model name and its accuracy."""
    model, _, fraction = text.rpartition("=")
    try:
        return model, float(fraction)
    except ValueError:
        raise InvalidInputError(
            f"--accuracy {text}: expected MODEL=FRACTION, such as resnet18=0.98."
        ) from None
