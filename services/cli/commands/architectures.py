"""`rangeline architectures`."""

from rangeline.services.cli.options import JsonOption
from rangeline.services.cli.output.console import print_json, print_table


def list_architectures(as_json: JsonOption = False) -> None:
    """List the network architectures that can be trained."""
    from rangeline.training.architectures import ARCHITECTURES

    records = [
        {
            "name": architecture.name,
            "input": architecture.input_kind,
            "family": architecture.family,
            "input_shape": architecture.preprocessor.input_shape,
        }
        for architecture in ARCHITECTURES.values()
    ]
    if as_json:
        for record in records:
            print_json(record)
    else:
        columns = "name", "input", "family"
        print_table(columns, ([record[column] for column in columns] for record in records))
