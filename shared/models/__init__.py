"""Trained models: their manifest, their store, and the postprocessing of their scores.

`rangeline.shared.models.recognizer` is not imported here, so that only the processes that run a
graph load ONNX Runtime.
"""

from rangeline.shared.models.manifest import (
    Calibration,
    Manifest,
    Member,
    PreprocessedChip,
    Provenance,
)
from rangeline.shared.models.postprocessing import (
    DEFAULT_THRESHOLD,
    Recognition,
    compute_recognitions,
    validate_threshold,
)
from rangeline.shared.models.ref import ModelRef, validate_model_name
from rangeline.shared.models.scores import Scores, fuse_scores
from rangeline.shared.models.store import ModelStore, describe_class_loss
from rangeline.shared.models.stored_model import ModelAccessError, StoredModel

__all__ = [
    "DEFAULT_THRESHOLD",
    "Calibration",
    "Manifest",
    "Member",
    "ModelAccessError",
    "ModelRef",
    "ModelStore",
    "PreprocessedChip",
    "Provenance",
    "Recognition",
    "Scores",
    "StoredModel",
    "compute_recognitions",
    "describe_class_loss",
    "fuse_scores",
    "validate_model_name",
    "validate_threshold",
]
