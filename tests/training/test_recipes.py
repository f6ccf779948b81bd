"""Recipe overrides and their validation."""

import math
import subprocess
import sys

import msgspec
import pytest

from rangeline.shared.errors import InvalidInputError, NotFoundError, RangelineError
from rangeline.training.architectures import ARCHITECTURES
from rangeline.training.requests import TrainingRequest, validate_training_request


def test_overrides_change_only_the_specified_keys():
    architecture = ARCHITECTURES["rlat"]
    changed = architecture.apply_recipe_overrides(
        {"augmentation": {"shift": 1}, "network": {"blocks": 3}, "front_end": {"rows": 48}}
    )
    assert changed.recipe.augmentation == msgspec.structs.replace(
        architecture.recipe.augmentation, shift=1
    )
    assert changed.settings == msgspec.structs.replace(architecture.settings, blocks=3)
    assert changed.preprocessor == msgspec.structs.replace(architecture.preprocessor, rows=48)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architecture": "rlta"}, "Did you mean 'rlat'"),
        ({"name": "../up"}, "cannot be a model's name"),
        ({"data": "no/such/directory"}, "is not a directory"),
        ({"recipe": {"epoch": 3}}, "Did you mean 'epochs'"),
        ({"recipe": {"epochs": 0}}, "epochs"),
        ({"recipe": {"learning_rate": math.nan}}, "learning_rate"),
        ({"recipe": {"optimizer": "adamm"}}, "'adamm'.*`optimizer`"),
        ({"recipe": {"augmentation": {"shifts": 1}}}, "Did you mean 'shift'"),
        ({"recipe": {"network": {"embeding": 32}}}, r"\[network\].*Did you mean 'embedding'"),
        ({"recipe": {"front_end": {"looks": 100}}}, r"\[front_end\].*must not exceed"),
    ],
)
def test_invalid_training_request_is_rejected(change, message, tmp_path):
    (tmp_path / "chip.000").write_bytes(b"not read during validation")
    valid_fields = {"architecture": "rlat", "data": str(tmp_path), "name": "model"}
    validate_training_request(TrainingRequest(**valid_fields))
    with pytest.raises(RangelineError, match=message) as raised:
        validate_training_request(TrainingRequest(**valid_fields | change))
    assert raised.type in (InvalidInputError, NotFoundError)


def test_modules_that_do_not_train_import_no_torch():
    modules = (
        "architectures",
        "requests",
        "evaluation.evaluate",
        "simulator",
        "export.ensembles",
        "export.onnx_import",
    )
    imports = "; ".join(f"import rangeline.training.{module}" for module in modules)
    script = f"import sys; {imports}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
