"""A private store, and a function that runs a derivation request in it."""

import shutil

import pytest

from rangeline.shared.models import ModelStore
from rangeline.training.run.validation import validate_request
from rangeline.training.transfer.derivation import derive_model
from rangeline.training.transfer.summary import read_derivation_summary


@pytest.fixture
def store(sim_store, tmp_path):
    for name in "rlat", "sarnet":
        shutil.copytree(sim_store.root / name / "1", tmp_path / "models" / name / "1")
    return ModelStore(tmp_path / "models")


@pytest.fixture
def notes():
    return []


@pytest.fixture
def derive(store, notes):
    def derive_with_summary(request_type, model, data, run="", **fields):
        request = request_type(model=model, data=str(data), **fields)
        validate_request(request)
        child = derive_model(
            request, store, run=run, on_progress=lambda progress: notes.append(progress.note)
        )
        return child, read_derivation_summary(child)

    return derive_with_summary
