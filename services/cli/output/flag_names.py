"""Translation of parameter names in error messages into command-line flags.

The library and the services name a parameter in backticks, with an optional value, as in
`reading.scaling=decibel`. Only the CLI knows the flag that sets it.
"""

import re
from collections.abc import Container
from typing import Final

_FLAGS: Final = {
    "reading.content=profiles": "--profiles",
    "reading.radar": "--radar",
    "reading.scaling": "--scaling",
    "reading.spacing_m": "--spacing",
    "reading.window": "--window",
    "selection.classes": "--class",
    "selection.depressions_deg": "--depression",
    "selection.origin": "--origin",
    "selection.serials": "--serial",
    "accuracy": "--accuracy",
    "array": "--array",
    "batch": "--batch",
    "dataflow": "--dataflow",
    "false_rejection_rate": "--false-rejection-rate",
    "force": "--force",
    "input_size": "--input-size",
    "only": "--only",
    "original": "--original",
    "search_architecture": "--architecture",
    "sequence_length": "--sequence-length",
    "store_trial": "--store-trial",
    "threshold": "--threshold",
    "unknown": "--unknown",
    "variants": "--variants",
}
# After "field" or ", at", a schema error names a key of a file, which no flag sets.
_PARAMETER: Final = re.compile(r"(?<!field )(?<!, at )`(?P<name>[a-z_.]+)(?:=(?P<value>[^`]+))?`")


def translate_parameter_names(message: str, command_flags: Container[str] = ()) -> str:
    """Replace each parameter that `message` names with its flag.

    A qualified name, such as `reading.window`, is always replaced. An unqualified name, such as
    `batch`, may also be a TOML key, so it is replaced only if its flag is in `command_flags`.
    """

    def replace_parameter(match: re.Match[str]) -> str:
        name, value = match["name"], match["value"]
        if switch := _FLAGS.get(f"{name}={value}"):
            return switch
        flag = _FLAGS.get(name)
        if flag is None or ("." not in name and flag not in command_flags):
            return match[0]
        return f"{flag} {value}" if value else flag

    return _PARAMETER.sub(replace_parameter, message)
