"""References to stored models: `NAME` or `NAME@VERSION`."""

import re
from typing import Final, NamedTuple, Self

from rangeline.shared.errors import InvalidInputError

NAME_PATTERN: Final = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
VERSION_PATTERN: Final = re.compile(r"[1-9][0-9]{0,8}")


class ModelRef(NamedTuple):
    name: str
    version: int | None = None
    """None lets the operation select the version, usually the live one."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `NAME` or `NAME@VERSION`, or raise `InvalidInputError`."""
        name, separator, version = text.partition("@")
        validate_model_name(name)
        if not separator:
            return cls(name)
        if not VERSION_PATTERN.fullmatch(version):
            raise InvalidInputError(
                f"{text[:80]!r} is not a model reference. Use NAME or NAME@VERSION."
            )
        return cls(name, int(version))

    def __str__(self) -> str:
        return self.name if self.version is None else f"{self.name}@{self.version}"


def validate_model_name(name: str) -> None:
    if not NAME_PATTERN.fullmatch(name):
        raise InvalidInputError(
            f"{name[:80]!r} cannot be a model's name. Use 1 to 64 letters, digits, dots, hyphens "
            "and underscores, starting with a letter or digit."
        )
