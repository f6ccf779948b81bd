"""Options that are common to several commands."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from rangeline.shared.read_options import Radar, Reading, Scaling
from rangeline.training.selection import Origin, Selection

JsonOption = Annotated[bool, Option("--json", help="Print only JSON, one object per line.")]
ModelOption = Annotated[
    str, Option(metavar="NAME", help="The model: NAME for its live version, or NAME@VERSION.")
]
ThresholdOption = Annotated[
    float | None,
    Option(
        metavar="SCORE",
        help="The lowest in-distribution score that gets a label (0 by default). "
        "A typical known target scores about 1.",
    ),
]
ClassesOption = Annotated[
    list[str] | None, Option("--class", metavar="NAME", help="Select this class. Repeatable.")
]
ArchitectureArgument = Annotated[str, Argument(help="A name that `rangeline architectures` lists.")]
DataOption = Annotated[
    Path, Option(metavar="DIRECTORY", help="Labelled chips, with one subdirectory per class.")
]
NameOption = Annotated[str, Option("--name", metavar="NAME", help="The model's name in the store.")]
RecipeOption = Annotated[
    Path | None, Option(metavar="FILE", help="TOML overrides of the architecture's default recipe.")
]
EpochsOption = Annotated[
    int | None, Option(metavar="N", help="Number of training epochs. Overrides the recipe.")
]
SeedOption = Annotated[
    int | None, Option(metavar="N", help="Random seed. The same seed gives the same model.")
]
ReportOption = Annotated[
    Path | None,
    Option(metavar="FILE", help="Also write an HTML report. With --queue, wait for the job."),
]
QueueOption = Annotated[bool, Option("--queue", help="Submit a job to the workers, and return.")]
FollowOption = Annotated[
    bool,
    Option("--follow", "-f", help="Wait for the job to end. Exit with 1 unless it succeeds."),
]

_CommandFunction = Callable[..., None]


def _create_option_group(
    parameter_name: str, build_value: Callable[..., object]
) -> Callable[[_CommandFunction], _CommandFunction]:
    """Return a decorator that adds the parameters of `build_value` to a command as options.

    The command receives the result of `build_value` as its argument `parameter_name`.
    """
    options = inspect.signature(build_value).parameters

    def add_options(command: _CommandFunction) -> _CommandFunction:
        @functools.wraps(command)
        def run_command(**arguments: Any) -> None:
            value = build_value(**{name: arguments.pop(name) for name in options})
            command(**arguments, **{parameter_name: value})

        parameters = [
            parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
            for parameter in (*inspect.signature(command).parameters.values(), *options.values())
            if parameter.name != parameter_name
        ]
        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {
            parameter.name: parameter.annotation for parameter in parameters
        }
        return run_command

    return add_options


def _build_reading(
    scaling: Annotated[
        Scaling | None, Option(help="The scale of real-valued pixels, if the file omits it.")
    ] = None,
    radar: Annotated[
        Radar | None, Option(help="The image edge nearest the radar, if the file omits it.")
    ] = None,
    profiles: Annotated[
        bool,
        Option("--profiles", help="Read arrays as precomputed HRRPs of shape (profile, range)."),
    ] = False,
    spacing: Annotated[
        tuple[float, float] | None,
        Option(
            metavar="RANGE CROSS",
            help="Pixel spacing in range and cross-range, in metres, if the file omits it.",
        ),
    ] = None,
    window: Annotated[
        tuple[int, int, int, int] | None,
        Option(
            metavar="ROW COLUMN ROWS COLUMNS",
            help="Read only this region: its zero-based first row and column, and its size.",
        ),
    ] = None,
) -> Reading:
    return Reading(
        scaling=scaling,
        radar=radar,
        content="profiles" if profiles else None,
        spacing_m=spacing,
        window=window,
    )


def _build_selection(
    classes: ClassesOption = None,
    depression: Annotated[
        list[int] | None,
        Option(metavar="DEGREES", help="Select this depression angle. Repeatable."),
    ] = None,
    serial: Annotated[
        list[str] | None,
        Option(metavar="NUMBER", help="Select the vehicle with this serial number. Repeatable."),
    ] = None,
    origin: Annotated[Origin | None, Option(help="Select measured or synthetic chips.")] = None,
) -> Selection:
    return Selection(
        classes=tuple(classes or ()),
        depressions_deg=tuple(depression or ()),
        serials=tuple(serial or ()),
        origin=origin,
    )


add_reading_options = _create_option_group("reading", _build_reading)
add_selection_options = _create_option_group("selection", _build_selection)
