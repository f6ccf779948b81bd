"""Filters that select chips from a dataset directory."""

from typing import Literal

from rangeline.shared.schema import Record

Origin = Literal["real", "synthetic"]  # not a `type` alias, which Typer cannot resolve


class Selection(Record, frozen=True, kw_only=True, omit_defaults=True):
    """A chip filter. A chip must match every field that is set."""

    classes: tuple[str, ...] = ()
    """Class names in any spelling. They also identify class directories in an ambiguous tree."""
    depressions_deg: tuple[int, ...] = ()
    """Matched to the nearest degree."""
    serials: tuple[str, ...] = ()
    origin: Origin | None = None


SELECT_ALL = Selection()
