"""Runs a calibration, fine-tuning or adaptation request, and publishes the new version.

Torch is imported on use, because a calibration runs without it.
"""

import time

import msgspec

from rangeline.shared.models import ModelStore, StoredModel
from rangeline.training.data import Dataset
from rangeline.training.export.model_builder import UnpublishedModel
from rangeline.training.export.publishing import find_published_model, publish_with_retries
from rangeline.training.requests import CalibrationRequest, DerivationRequest, ProgressCallback
from rangeline.training.transfer.new_chips import load_new_chips
from rangeline.training.transfer.parents import open_parent_members
from rangeline.training.transfer.recalibration import calibrate_model
from rangeline.training.transfer.summary import SUMMARY_FILE


def derive_model(
    request: DerivationRequest,
    store: ModelStore,
    *,
    run: str = "",
    data: Dataset | None = None,
    on_progress: ProgressCallback,
) -> StoredModel:
    """Publish the version that `request` derives. It goes live only if it is its name's first.

    With a `run` id the call is idempotent: it returns the version that this run has published.
    `data`, if set, is used as it is instead of loading `request.data`.
    """
    name = request.get_model_name()
    if run and (published := find_published_model(store, name, run)):
        return published
    start_cpu_seconds = time.process_time()
    parent = store.open_model(request.model)
    if isinstance(request, CalibrationRequest):
        data = data or load_new_chips(request, parent, on_progress)
        model, summary = calibrate_model(request, parent, data, on_progress)
    else:
        from rangeline.training.transfer.retraining import retrain_model

        members = open_parent_members(parent, store)
        data = data or load_new_chips(request, parent, on_progress)
        model, summary = retrain_model(request, parent, members, data, on_progress)

    provenance = msgspec.structs.replace(
        model.manifest.provenance,
        run=run,
        parent=parent.ref,
        cpu_seconds=round(time.process_time() - start_cpu_seconds, 1),
    )
    model = UnpublishedModel(
        manifest=msgspec.structs.replace(model.manifest, provenance=provenance),
        files={**model.files, SUMMARY_FILE: msgspec.json.encode(summary)},
    )
    return publish_with_retries(model, store, name, on_progress)
