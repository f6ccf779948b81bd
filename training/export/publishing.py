"""Idempotent publication of a model, with retries on a full disk. Imports no torch."""

import time
from contextlib import suppress
from typing import Final

from rangeline.shared.errors import ConflictError, UnavailableError
from rangeline.shared.models import ModelRef, ModelStore, StoredModel
from rangeline.training.export.model_builder import UnpublishedModel
from rangeline.training.requests import Progress, ProgressCallback

_PUBLISH_RETRY_INTERVAL_S: Final = 5.0


def find_published_model(store: ModelStore, name: str, run: str) -> StoredModel | None:
    """Return the latest version of model `name` whose provenance has the run id `run`, if any."""
    for version in reversed(store.list_versions(name)):
        with suppress(ConflictError):  # A corrupt version must not prevent retraining.
            model = store.open_model(str(ModelRef(name, version)))
            if model.manifest.provenance.run == run:
                return model
    return None


def publish_with_retries(
    model: UnpublishedModel, store: ModelStore, name: str, on_progress: ProgressCallback
) -> StoredModel:
    """Retry while the disk is full, for as long as training again would take.

    The checkpoints are usually on the same disk, so `model` may be the only copy of the weights.
    """
    timeout_s = model.manifest.provenance.cpu_seconds
    deadline, is_first_attempt = time.monotonic() + timeout_s, True
    while True:
        try:
            return model.publish_model(store, name)
        except UnavailableError as error:
            if time.monotonic() >= deadline:
                raise
            warning = f"warning: {error} Retrying for up to {timeout_s:,.0f} s."
        on_progress(Progress(stage="exporting", note=warning if is_first_attempt else ""))
        is_first_attempt = False
        time.sleep(min(_PUBLISH_RETRY_INTERVAL_S, timeout_s))
