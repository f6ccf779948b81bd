"""Errors that a user can act on. Each message names the subject, the cause and the fix."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Final

INSTALL_TRAIN_EXTRA: Final = (
    "Install Rangeline again with its `train` extra: in its checkout, run `pip install '.[train]'`."
)


class RangelineError(Exception):
    """An expected failure, whose message is safe to show to the caller."""


class InvalidInputError(RangelineError):
    """A file, array, name or setting is invalid. Retrying the same request cannot succeed."""


class NotFoundError(RangelineError):
    """A file, model, track, frame or job does not exist."""


class ConflictError(RangelineError):
    """The request is valid, but conflicts with the current state."""


class ExpiredError(RangelineError):
    """The requested results are past their retention limit."""


class OverloadedError(RangelineError):
    """A capacity limit is reached. The same request may succeed later."""


class UnavailableError(RangelineError):
    """A service or Redis is unreachable, or a disk is full. A retry may succeed."""


class AccessError(RangelineError):
    """Authentication failed: the token is missing or invalid."""


class ForbiddenError(RangelineError):
    """The caller is authenticated, but not authorised for this operation."""


@contextmanager
def prefix_errors(subject: object) -> Iterator[None]:
    """Prefix the message of a `RangelineError` from the block with `subject`, such as a path."""
    try:
        yield
    except RangelineError as error:
        raise type(error)(f"{subject}: {error}") from None


def suggest_choice(value: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the choice closest to `value`, or lists the first 12."""
    names = list(choices)
    if close_matches := difflib.get_close_matches(value.lower(), names, n=1):
        return f"Did you mean {close_matches[0]!r}?"
    ending = ", ..." if len(names) > 12 else "."
    return f"Choose from {', '.join(names[:12])}{ending}"
