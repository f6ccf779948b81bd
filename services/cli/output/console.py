"""Text, table and JSON output. User-supplied text is never interpreted as markup."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import msgspec

from rangeline.services.cli.output.flag_names import translate_parameter_names

if TYPE_CHECKING:
    from rich.console import Console


def print_json(value: object) -> None:
    print(msgspec.json.encode(value, enc_hook=_encode_path).decode(), flush=True)


def _encode_path(path: object) -> str:
    """Return `path` as a string, replacing any bytes that are not valid UTF-8."""
    return str(path).encode(errors="replace").decode()


def print_error(error: object) -> None:
    """Print `error` to stderr, with flags in place of qualified parameter names."""
    print_notice(f"error: {translate_parameter_names(str(error))}")


def print_notice(text: str) -> None:
    """Print `text` to stderr, so that stdout contains only results."""
    print(text, file=sys.stderr, flush=True)


def get_console(*, stderr: bool = False) -> Console:
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print `rows`, with `-` for None. A header that starts with `>` right-aligns its column."""
    from rich import box
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        is_right_aligned = header.startswith(">")
        table.add_column(
            header.removeprefix(">"),
            justify="right" if is_right_aligned else "left",
            overflow="fold",
        )
    for row in rows:
        table.add_row(*("-" if cell is None else str(cell) for cell in row))
    get_console().print(table)


def print_fields(fields: Mapping[str, object]) -> None:
    """Print the names and values of `fields` in two columns, omitting falsy values."""
    from rich.table import Column, Table

    grid = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for name, value in fields.items():
        if value:
            grid.add_row(name, str(value))
    get_console().print(grid)


def format_sparkline(fractions: Iterable[float]) -> str:
    """Return one block character per value, with a height proportional to it (0 to 1)."""
    return "".join("▁▂▃▄▅▆▇█"[min(int(8 * fraction), 7)] for fraction in fractions)


def format_number(value: float) -> str:
    """Format `value` to three significant figures, or as an integer if it is 100 or more."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
