"""Names that look internal but are documented, printed or stored, and so must not change.

`pinned_names.json` lists them as of the last release. At a release, rewrite it:

    python tests/released/test_pinned_names.py
"""

import hashlib
import json
import pkgutil
from pathlib import Path

import msgspec
import pytest
import torch
import typer

from rangeline import Answer, Reading, Result, Selection
from rangeline.costmodel import Accelerator, Cost
from rangeline.costmodel.comparison import ComparisonRow
from rangeline.costmodel.placement import Plan, Workload
from rangeline.services.api.job_records import Job, LogLine
from rangeline.services.cli.launcher.status import ProcessStatus
from rangeline.services.cli.main import app
from rangeline.services.cli.top.overview import Overview
from rangeline.shared.chips import GroundTruth
from rangeline.shared.models import Manifest
from rangeline.shared.results import ModelSummary
from rangeline.shared.settings import Settings
from rangeline.training.architectures import ARCHITECTURES
from rangeline.training.evaluation.metrics import EvaluationMetrics
from rangeline.training.experiments import RunResult
from rangeline.training.recipes import Recipe
from rangeline.training.requests import SearchRequest
from rangeline.training.search.config import build_search_config
from rangeline.training.search.records import SearchSummary

PINNED_PATH = Path(__file__).with_name("pinned_names.json")
DOCUMENTED_IMPORTS = {
    "rangeline": "Answer AsyncClient Client Frame RangelineError Reading Result Selection",
    "rangeline.costmodel": "estimate model_layers onnx_layers preset",
    "rangeline.shared.errors": "AccessError ConflictError ExpiredError ForbiddenError "
    "InvalidInputError NotFoundError OverloadedError RangelineError UnavailableError",
    "rangeline.shared.readers": "read_chip",
    "rangeline.training.simulator": "write_simulated_set",
    "rangeline.training.tracing": "trace_module",
}
SERIALIZED_RECORDS = {
    "accelerator": Accelerator,
    "answer": Answer,
    "comparison": ComparisonRow,
    "cost": Cost,
    "evaluation": EvaluationMetrics,
    "experiment": RunResult,
    "ground truth": GroundTruth,
    "job": Job,
    "log line": LogLine,
    "manifest": Manifest,
    "model": ModelSummary,
    "plan": Plan,
    "reading": Reading,
    "recipe": Recipe,
    "result": Result,
    "search": SearchSummary,
    "selection": Selection,
    "settings": Settings,
    "status": ProcessStatus,
    "top": Overview,
    "workload": Workload,
}
FIRST_OF_FAMILY = {row.family: row for row in reversed(ARCHITECTURES.values())}.values()


def hash_json(value):
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:12]


def iterate_keys(type_info, prefix=""):
    """Yield the dotted path of every serialized key in the msgspec type `type_info`."""
    for field in getattr(type_info, "fields", ()):
        yield prefix + field.encode_name
        yield from iterate_keys(field.type, f"{prefix}{field.encode_name}.")
    nested = [getattr(type_info, name, None) for name in ("item_type", "value_type")]
    for nested_type in filter(None, [*nested, *getattr(type_info, "types", ())]):
        yield from iterate_keys(nested_type, prefix)


def collect_record_keys():
    return {
        name: set(iterate_keys(msgspec.inspect.type_info(record)))
        for name, record in SERIALIZED_RECORDS.items()
    }


def collect_flags(command=None, name="rangeline"):
    command = command or typer.main.get_command(app)
    options = [option for option in command.params if option.param_type_name == "option"]
    flags = {name: {flag for option in options for flag in option.opts + option.secondary_opts}}
    for subcommand_name, subcommand in getattr(command, "commands", {}).items():
        flags |= collect_flags(subcommand, f"{name} {subcommand_name}")
    return flags


def collect_study_names():
    def get_study_name(architecture, **options):
        data = str(Path(__file__).parent)
        request = SearchRequest(architecture=architecture, data=data, name="study", **options)
        return build_search_config(request).get_study_name("fingerprint")

    return {row.name: {get_study_name(row.name)} for row in FIRST_OF_FAMILY} | {
        f"{name} sizes": {get_study_name(name, search_architecture=True)}
        for name in ("rlat", "vgg11", "resnet18", "efficientnet-b0")
    }


def collect_checkpoint_identities():
    return {row.name: {hash_json(row.to_identity())} for row in FIRST_OF_FAMILY}


def collect_weight_names():
    """Hash each network's parameter names, which are the keys of its safetensors files."""
    rows = [*FIRST_OF_FAMILY, *(row for row in ARCHITECTURES.values() if row.family == "rlat")]
    with torch.device("meta"):
        return {row.name: {hash_json(list(row.build_network(3).state_dict()))} for row in rows}


COLLECTORS = {
    "record keys": collect_record_keys,
    "flags": collect_flags,
    "study names": collect_study_names,
    "checkpoint identities": collect_checkpoint_identities,
    "weight names": collect_weight_names,
}


@pytest.mark.parametrize("module", DOCUMENTED_IMPORTS)
def test_documented_imports_resolve(module):
    for name in DOCUMENTED_IMPORTS[module].split():
        assert callable(pkgutil.resolve_name(f"{module}:{name}"))


@pytest.mark.parametrize("category", COLLECTORS)
def test_released_names_still_exist(category):
    pinned, current = json.loads(PINNED_PATH.read_text())[category], COLLECTORS[category]()
    missing = {key: set(names.split()) - current.get(key, set()) for key, names in pinned.items()}
    assert {key: names for key, names in missing.items() if names} == {}


if __name__ == "__main__":
    names_by_category = {
        category: {key: " ".join(sorted(names)) for key, names in sorted(collect().items())}
        for category, collect in COLLECTORS.items()
    }
    PINNED_PATH.write_text(json.dumps(names_by_category, indent=1) + "\n")
