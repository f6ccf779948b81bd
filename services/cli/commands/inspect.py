"""`rangeline inspect`."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Final

from typer import Argument, Exit, Option

from rangeline.services.cli.options import JsonOption, add_reading_options, add_selection_options
from rangeline.services.cli.output.console import print_error, print_json, print_notice, print_table
from rangeline.services.cli.request_files import require_train_extra
from rangeline.shared.errors import InvalidInputError, RangelineError
from rangeline.shared.read_options import Reading
from rangeline.training.selection import Selection

if TYPE_CHECKING:
    from rangeline.shared.chips import ChipFile
    from rangeline.training.data import ScanResult

_MAX_PLOTTED_CHIPS: Final = 12
_GROUP_HEADERS: Final = ("split", "class", "serial", ">depression", "origin", "format")


@add_selection_options
@add_reading_options
def inspect_paths(
    paths: Annotated[
        list[Path], Argument(metavar="PATH", help="Chip files, or directories of them.")
    ],
    reading: Reading,
    selection: Selection,
    plot: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Plot each file, or one chip per class, with its profiles, as a PNG.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Print the metadata of chip files.

    For a directory, count its chips by split, class, serial number and depression angle.
    """
    from rangeline.shared.readers import read_chip

    if plot:
        require_train_extra("--plot", "matplotlib")
    errors: list[RangelineError] = []
    plot_paths = []
    for path in paths:
        try:
            if path.is_dir():
                plot_paths += _inspect_directory(path, reading, selection, as_json, errors)
            else:
                metadata = {"file": path, **_extract_metadata(read_chip(path, reading))}
                (print_json if as_json else _print_chip_metadata)(metadata)
                plot_paths.append(path)
        except RangelineError as error:
            errors.append(error)
    if plot and plot_paths:
        from rangeline.training.data.chip_plot import save_chip_plot

        plotted = plot_paths[:_MAX_PLOTTED_CHIPS]
        chips = [("/".join(path.parts[-3:]), read_chip(path, reading).chip) for path in plotted]
        save_chip_plot(chips, plot)
        print_notice(f"Plotted {len(plotted)} of {len(plot_paths)} chips in {plot}.")
    for failure in errors:
        print_error(failure)
    if errors:
        raise Exit(1)


def _inspect_directory(
    root: Path, reading: Reading, selection: Selection, as_json: bool, errors: list[RangelineError]
) -> list[Path]:
    """Print the contents of the directory `root`, and return the path of one chip per class.

    The errors of unreadable files are appended to `errors`.
    """
    from rangeline.training.data import describe_skipped, scan_directory

    scan = scan_directory(
        root, _extract_metadata, reading, selection=selection, on_error=errors.append
    )
    skipped = describe_skipped(scan.skipped)
    if not scan.entries:
        raise InvalidInputError(f"{root} holds no readable chips. {skipped}")
    if as_json:
        for entry in scan.entries:
            truth = asdict(entry.truth) | {"label": entry.label}
            print_json({"file": entry.path, **entry.payload, **truth})
    else:
        _print_counts(root, scan)
    if skipped:
        (print_notice if as_json else print)(skipped)
    for directory in scan.empty_class_directories:
        print_notice(f"warning: the class directory {directory} holds no chips.")
    return list({entry.label: entry.path for entry in scan.entries}.values())


def _extract_metadata(file: ChipFile) -> dict[str, Any]:
    chip = file.chip
    return {
        "format": file.format,
        "shape": chip.pixels.shape[::-1] if chip.kind == "profiles" else chip.pixels.shape,
        "complex": chip.kind == "complex",
        "kind": chip.kind,
        "spacing_m": chip.spacing_m,
        "scaling": file.reading.scaling,
        "radar": file.reading.radar,
        **asdict(file.truth),
    }


def _print_chip_metadata(metadata: dict[str, Any]) -> None:
    pixel_fields = ["{format}", "{shape[0]}×{shape[1]} {kind}"]
    if metadata["spacing_m"]:
        pixel_fields.append("spacing {spacing_m[0]:.3g} × {spacing_m[1]:.3g} m")
    options = ["read as --scaling {scaling} --radar {radar}"] if metadata["scaling"] else []
    templates = {
        "label": "{label}",
        "serial": "serial {serial}",
        "azimuth_deg": "azimuth {azimuth_deg:.1f}°",
        "depression_deg": "depression {depression_deg:.3g}°",
    }
    target_fields = [template for key, template in templates.items() if metadata[key] is not None]
    print(metadata["file"])
    target_fields += ["synthetic"] * metadata["synthetic"]
    for line in filter(None, [pixel_fields, options, target_fields]):
        print(" ", ", ".join(line).format(**metadata))


def _print_counts(root: Path, scan: ScanResult[dict[str, Any]]) -> None:
    """Print the number of files in each group of `_GROUP_HEADERS`, omitting empty columns."""
    from rangeline.training.data import get_split_name

    counts = Counter(
        (
            get_split_name(root, entry.path.parent),
            entry.label,
            entry.truth.serial,
            None if (degrees := entry.truth.depression_deg) is None else f"{round(degrees)}°",
            "synthetic" if entry.truth.synthetic else "real",
            f"{entry.payload['format']} {entry.payload['kind']}",
        )
        for entry in scan.entries
    )
    columns = [
        index for index in range(len(_GROUP_HEADERS)) if any(group[index] for group in counts)
    ]
    class_count = len({entry.label for entry in scan.entries} - {None})
    print(f"{root}: {counts.total():,} chip files, {class_count} class{'es' * (class_count != 1)}")
    print_table(
        [*(_GROUP_HEADERS[index] for index in columns), ">files"],
        (
            [*(group[index] for index in columns), f"{counts[group]:,}"]
            for group in sorted(counts, key=lambda group: [cell or "" for cell in group])
        ),
    )
