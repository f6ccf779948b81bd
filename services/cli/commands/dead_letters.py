"""`rangeline dead-letters`."""

from datetime import datetime
from typing import Annotated

from typer import Argument, Exit, Option

from rangeline.services.cli.options import JsonOption
from rangeline.services.cli.output.console import print_error, print_json, print_table
from rangeline.shared.errors import InvalidInputError, RangelineError


def list_dead_letters(as_json: JsonOption = False) -> None:
    """List the dead letters, oldest first."""
    from rangeline.services.client import Client

    with Client() as client:
        letters = list(client.dead_letters())
    if as_json:
        for letter in letters:
            print_json(letter)
    elif not letters:
        print("There are no dead letters.")
    else:
        print_table(
            ["cursor", "time", "track", "frame", "error"],
            (
                [
                    letter.cursor,
                    _format_timestamp(letter.answer_time_ns),
                    letter.track,
                    letter.frame,
                    letter.error,
                ]
                for letter in letters
            ),
        )


def resubmit_dead_letters(
    cursors: Annotated[
        list[str] | None,
        Argument(metavar="CURSOR", help="A cursor from `rangeline dead-letters list`."),
    ] = None,
    resubmit_all: Annotated[bool, Option("--all", help="Resubmit every dead letter.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Resubmit dead letters as new frames. Fix the cause of the failure first."""
    from rangeline.services.client import Client

    if bool(cursors) == resubmit_all:
        raise InvalidInputError("specify either the cursors of the dead letters or --all.")
    has_failure = False
    with Client() as client:
        for cursor in cursors or [letter.cursor for letter in client.dead_letters()]:
            try:
                track, frame = client.resubmit(cursor)
            except RangelineError as error:
                has_failure = True
                print_error(error)
            else:
                if as_json:
                    print_json({"cursor": cursor, "track": track, "frame": frame})
                else:
                    print(f"{cursor} is now frame {frame} of track {track}.")
    raise Exit(has_failure)


def _format_timestamp(time_ns: int | None) -> str:
    return f"{datetime.fromtimestamp((time_ns or 0) / 1e9):%m-%d %H:%M:%S}"
