"""`rangeline models import` and `rangeline models ensemble`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rangeline.services.cli.options import (
    JsonOption,
    NameOption,
    add_reading_options,
    add_selection_options,
)
from rangeline.services.cli.output.summaries import print_stored_model
from rangeline.services.cli.request_files import open_local_store, read_optional_toml
from rangeline.shared.read_options import Reading
from rangeline.training.selection import Selection


@add_selection_options
@add_reading_options
def import_model(
    file: Annotated[
        Path, Argument(help="An ONNX graph with one input, whose output is class scores.")
    ],
    name: NameOption,
    data: Annotated[
        Path, Option(metavar="DIRECTORY", help="Labelled chips for validation and calibration.")
    ],
    reading: Reading,
    selection: Selection,
    class_order: Annotated[
        str,
        Option(
            "--classes",
            metavar="A,B,...",
            help="The class order of the scores, if it is not alphabetical.",
        ),
    ] = "",
    preprocessor: Annotated[
        Path | None,
        Option(
            "--front-end",
            metavar="FILE",
            help="TOML settings of the preprocessing that it was trained with.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Import an externally trained ONNX network into the store."""
    from rangeline.training.data import load_dataset
    from rangeline.training.export.onnx_import import import_network

    overrides = read_optional_toml(preprocessor)
    store = open_local_store()
    model = import_network(
        file,
        name,
        store,
        load_dataset(data, reading, selection=selection),
        classes=[label.strip() for label in class_order.split(",") if label.strip()],
        preprocessor_overrides=overrides,
    )
    print_stored_model(model, store, as_json)


def create_ensemble(
    models: Annotated[
        list[str], Argument(metavar="MODEL", help="Two or more models, as NAME or NAME@VERSION.")
    ],
    name: NameOption,
    as_json: JsonOption = False,
) -> None:
    """Combine models with the same classes into an ensemble.

    The ensemble averages the scores of its members.
    """
    from rangeline.training.export.ensembles import build_ensemble

    store = open_local_store()
    print_stored_model(build_ensemble(models, name, store), store, as_json)
