"""Runs the examples of a manual page on simulated chips, with training cut to one epoch.

Any directory, chip, model or job that an example names is created on demand, so pages can be
reworded and reordered freely. The first line of a TOML block is a comment with its file name or
with the command that reads it; any other TOML block is validated as a recipe.
"""

import dataclasses
import os
import re
import shlex
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import numpy as np
import typer

from rangeline import Answer
from rangeline.services.cli.launcher.programs import find_program
from rangeline.services.cli.main import app
from rangeline.shared.errors import InvalidInputError
from rangeline.shared.models import ModelRef, ModelStore
from rangeline.shared.readers import encode_phoenix, read_chip
from rangeline.shared.toml import read_toml
from rangeline.training.architectures import ARCHITECTURES
from rangeline.training.simulator import write_simulated_set
from support.harness import run_cli_in_process

_CLASSES = "BMP2", "BTR70", "T72", "2S1"
_SKIPPED_COMMANDS = {"demo", "reproduce", "serve", "up", "watch", "worker"}
"""These never exit, or take hours, and are tested elsewhere."""
_EXTRA_ARGUMENTS = {
    "train": ["--epochs", "1"],
    "search": ["--epochs", "1", "--trials", "1"],
    "finetune": ["--steps", "1"],
    "adapt": ["--steps", "1"],
}
_DATA_DIRECTORY_NAME = "example-data"
_TEMPLATE_MODEL_NAME = "template"


def extract_code_blocks(page, language_pattern):
    return [
        code for language, code in _parse_fences(page) if re.fullmatch(language_pattern, language)
    ]


def _parse_fences(page):
    """Return (language, code) for each fenced block of the Markdown file `page`."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def extract_commands(script):
    """Return the argument list of each `rangeline` command in the shell `script`."""
    script = script.replace("\\\n", "")
    for name, value in re.findall(r'^(\w+)="(.*)"$', script, re.MULTILINE):
        script = script.replace(f"${name}", value)
    lines = re.findall(r"^(?:rangeline|\./run) (?!test)(.*)", script, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def parse_command(arguments):
    """Return the parsed values by flag (`--data`) or positional name. Raise on a usage error."""
    command, remaining = typer.main.get_command(app), list(arguments)
    while hasattr(command, "commands"):
        command = command.commands[remaining.pop(0)]
    values = command.make_context(shlex.join(arguments), remaining).params
    return {parameter.opts[0]: values.get(parameter.name) for parameter in command.params}


def write_example_data(settings):
    """Write simulated chips labelled as MSTAR vehicles, and range profiles cut from them."""
    root = settings.home_directory / _DATA_DIRECTORY_NAME
    for split, chip_count, depression_deg in ("TRAIN", 12, 17), ("TEST", 8, 15):
        simulated = root / "simulated" / split
        write_simulated_set(
            simulated, chips_per_vehicle=chip_count, depression_deg=depression_deg, seed=chip_count
        )
        for label, directory in zip(_CLASSES, sorted(simulated.iterdir()), strict=True):
            for content in "chips", "profiles":
                (root / content / split / label).mkdir(parents=True)
            for path in directory.iterdir():
                example, relative_path = read_chip(path), Path(split, label, path.name)
                truth = dataclasses.replace(example.truth, label=label)
                (root / "chips" / relative_path).write_bytes(encode_phoenix(example.chip, truth))
                profiles = np.abs(example.chip.pixels[32:96, 56:72].T)
                np.save(root / "profiles" / relative_path, profiles)


class ExampleRunner:
    """Runs examples in the working directory, in this process to avoid repeated imports."""

    def __init__(self, settings, client, *, creates_missing_models):
        self._settings, self._client = settings, client
        self._creates_missing_models = creates_missing_models
        self._store = ModelStore(settings.models_directory)
        self._chip_directory = settings.home_directory / _DATA_DIRECTORY_NAME / "chips"
        self._globals = {"chips": sorted(self._chip_directory.glob("TEST/T72/*"))}

    def run_page(self, page):
        """Run the code blocks of `page`, TOML blocks first, and return their number."""
        blocks = sorted(_parse_fences(page), key=lambda block: block[0] != "toml")
        handlers = {"toml": self._run_toml, "sh": self._run_shell, "python": self._run_python}
        return len([handlers[language](code) for language, code in blocks if language in handlers])

    def _run_toml(self, text):
        comment = text.partition("\n")[0]
        name_match = re.search(r"^#.*?([\w-]+\.toml)", comment)
        (path := Path(name_match[1] if name_match else "recipe.toml")).write_text(text)
        self._run_shell(comment.removeprefix("# "))
        assert name_match or any(
            _is_valid_recipe(architecture, read_toml(path))
            for architecture in ARCHITECTURES.values()
        ), text

    def _run_shell(self, script):
        if "grpcurl" in script:
            self._create_referenced_directories(script)
            search_path = f"{os.environ['PATH']}:{find_program('grpcurl', 'grpcurl').parent}"
            command = ["bash", "-ec", self._replace_default_ports(script)]
            subprocess.run(command, env=os.environ | {"PATH": search_path}, check=True)
        elif "docker" not in script:
            for arguments in extract_commands(script):
                if arguments[0] not in _SKIPPED_COMMANDS:
                    self._run_command(arguments)

    def _run_python(self, code):
        self._create_referenced_directories(code)
        for model_ref in re.findall(r'model="([\w@]+)"', code):
            self._create_model(model_ref)
        code = re.sub(r'(epochs"?(?:=|: ))\d+', r"\g<1>1", self._replace_default_ports(code))
        exec(code, self._globals)
        assert not [
            value for value in self._globals.values() if isinstance(value, Answer) and value.error
        ]

    def _run_command(self, arguments, extra_arguments=_EXTRA_ARGUMENTS):
        values = parse_command(arguments)
        self._create_inputs(arguments[0], values)
        if job_id := values.get("job"):
            arguments[arguments.index(job_id)] = self._client.jobs.list()[0].id
        expanded = [
            str(match)
            for argument in arguments
            if argument != "--loop"
            for match in _expand_glob(argument)
        ]
        result = run_cli_in_process(
            self._settings.home, *expanded, *extra_arguments.get(arguments[0], ())
        )
        assert result.exit_code == 0, f"{shlex.join(arguments)}\n{result.output}"
        for output_path in filter(
            None, map(values.get, ("--report", "--plot", "--explain", "--csv"))
        ):
            assert Path(output_path).stat().st_size

    def _create_inputs(self, command, values):
        """Create the chips, models and ONNX file that the parsed `values` of `command` name."""
        for path in map(Path, filter(None, [values.get("--data"), *values.get("paths", ())])):
            self._create_chips(path, as_profiles=values.get("--profiles"))
        if command not in ("cost", "compare"):  # their examples name architectures
            model_refs = [values.get("--model"), values.get("model"), *values.get("models", ())]
            for model_ref in filter(None, model_refs):
                self._create_model(model_ref)
        if str(path := values.get("file")).endswith(".onnx"):
            template = self._open_template_model()
            Path(path).write_bytes(template.read_file(template.manifest.members[0].graph_file))

    def _create_referenced_directories(self, code):
        for directory in re.findall(r"\bmstar\d*/\w+", code):
            self._create_chips(Path(directory))

    def _create_chips(self, path, as_profiles=False):
        """Copy one chip, or a dataset whose splits and classes match the name, to `path`."""
        if path.exists():
            return
        if len(path.parts) == 1 and path.suffix:
            shutil.copy(self._globals["chips"][0], path)
            return
        directory = Path(*path.parts[:2])
        source = self._chip_directory.with_name("profiles" if as_profiles else "chips")
        if directory.name != "MSTAR":  # a full disc has both splits
            source /= "TRAIN" if directory.name.lower() == "train" or as_profiles else "TEST"
        excluded_classes = () if directory.parts[0] in ("MSTAR", "mstar10") else _CLASSES[3:]
        shutil.copytree(
            source, directory, ignore=shutil.ignore_patterns(*excluded_classes), dirs_exist_ok=True
        )

    def _create_model(self, model_ref):
        """Publish copies of the template model until the version in `model_ref` exists."""
        if not self._creates_missing_models:
            return
        name, version = ModelRef.parse(model_ref)
        while len(self._store.list_versions(name)) < (version or 1):
            template = self._open_template_model()
            files = {file: template.read_file(file) for file in template.manifest.sha256}
            self._store.publish_model(name, template.manifest, files)

    def _open_template_model(self):
        """Return the model that missing models are copied from, training it on first use."""
        if not self._store.list_versions(_TEMPLATE_MODEL_NAME):
            self._run_command(
                ["train", "sarnet", "--data", "template/train", "--name", _TEMPLATE_MODEL_NAME],
                {"train": ["--epochs", "20"]},  # `adapt` needs confident predictions
            )
        return self._store.open_model(_TEMPLATE_MODEL_NAME)

    def _replace_default_ports(self, code):
        first_port = self._settings.port
        return re.sub(r"\b5005(\d)\b", lambda match: str(first_port + int(match[1]) - 1), code)


def _expand_glob(argument):
    return sorted(Path().glob(argument)) if "*" in argument else [argument]


def _is_valid_recipe(architecture, recipe):
    with suppress(InvalidInputError):
        return architecture.apply_recipe_overrides(recipe)
    return False
