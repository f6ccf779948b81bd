"""The local files and optional dependencies that the training commands share."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rangeline.services.cli.output.console import print_notice
from rangeline.shared.errors import (
    INSTALL_TRAIN_EXTRA,
    InvalidInputError,
    UnavailableError,
    prefix_errors,
)
from rangeline.shared.files import write_atomically
from rangeline.shared.settings import Settings
from rangeline.shared.toml import read_toml

if TYPE_CHECKING:
    from rangeline.shared.models import ModelStore


def open_local_store() -> ModelStore:
    from rangeline.shared.models import ModelStore

    return ModelStore(Settings.from_environment().models_directory)


def read_optional_toml(path: Path | None) -> dict[str, Any]:
    """Return the table in the TOML file `path`, or an empty one if `path` is None."""
    with prefix_errors(path):
        return read_toml(path) if path else {}


def read_recipe_overrides(
    architecture: str, recipe: Path | None, epochs: int | None, seed: int | None
) -> dict[str, Any]:
    """Return the validated overrides in the `recipe` file, updated with `epochs` and `seed`."""
    from rangeline.training.architectures import find_architecture

    overrides = {}
    if recipe:
        base_architecture = find_architecture(architecture)
        with prefix_errors(recipe):
            base_architecture.apply_recipe_overrides(overrides := read_toml(recipe))
    options = {"epochs": epochs, "seed": seed}
    return overrides | {key: value for key, value in options.items() if value is not None}


def validate_report_path(path: Path, example: str = "report.html") -> None:
    if path.is_dir():
        raise InvalidInputError(f"{path} is a directory. Specify a file, such as {example}.")


def write_report(text: str, path: Path) -> None:
    write_atomically(path, text.encode(errors="replace"))
    print_notice(f"Wrote {path}.")


def require_train_extra(task: str, module: str = "torch") -> None:
    """Raise `UnavailableError`, naming `task`, if `module` is not installed."""
    if find_spec(module) is None:
        raise UnavailableError(
            f"{task} needs {module}, which is not installed. {INSTALL_TRAIN_EXTRA}"
        )
