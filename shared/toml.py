"""Reads user-written TOML files, with a size limit and errors that quote the invalid line."""

import re
from pathlib import Path
from typing import Any, Final

from rangeline.shared.errors import InvalidInputError, NotFoundError

MAX_TOML_BYTES: Final = 1 << 20


def read_toml(path: Path) -> dict[str, Any]:
    """Parse the TOML file at `path`. Errors omit the path: call this within `prefix_errors`."""
    import json
    import tomllib

    try:
        with path.open("rb") as file:
            data = file.read(MAX_TOML_BYTES + 1)
    except OSError as error:
        raise NotFoundError(f"cannot be read ({error.strerror}). Check the path.") from None
    if len(data) > MAX_TOML_BYTES:
        raise InvalidInputError(f"a TOML file may hold at most {MAX_TOML_BYTES:,} bytes.")
    # Windows editors save UTF-8 or UTF-16. Bytes in other encodings are accepted in comments.
    text = data.decode(json.detect_encoding(data), errors="replace")
    try:
        values = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InvalidInputError(
            f"is not valid TOML: {error}{_describe_error_line(error, text)}"
        ) from None
    if "\N{REPLACEMENT CHARACTER}" in str(values):
        raise InvalidInputError("is not UTF-8 text. Save it again as UTF-8.")
    return values


def _describe_error_line(error: Exception, text: str) -> str:
    """Return the end of an error message, quoting the line of `text` that `error` refers to."""
    if not (match := re.search(r"at line (\d+)", str(error))):
        return "."
    line = text.split("\n")[int(match[1]) - 1].strip()
    return f', in {line[:80]!r}. Values look like "text", 1500, 0.5 or true.'
