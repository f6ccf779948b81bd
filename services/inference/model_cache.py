"""The LRU cache of loaded model versions."""

from collections import OrderedDict
from typing import Final

from rangeline.services.inference import metrics
from rangeline.services.inference.batcher import DynamicBatcher
from rangeline.services.inference.model_health import ModelHealth
from rangeline.services.inference.model_loader import ModelLoader
from rangeline.shared.errors import RangelineError
from rangeline.shared.models import ModelStore, StoredModel
from rangeline.shared.settings import Settings

_MAX_LOADED_MODELS: Final = 32


class ModelCache:
    """One batcher per recently used version. Their graphs total at most `max_loaded_mib`."""

    def __init__(self, settings: Settings) -> None:
        self.store = ModelStore(settings.models_directory)
        self.health = ModelHealth(
            self.store,
            settings.provider,
            lambda model: self.get_model_batcher(model).loader.load_recognizer(),
        )
        self._settings = settings
        self._batchers: OrderedDict[StoredModel, DynamicBatcher] = OrderedDict()

    def get_batcher(self, ref: str) -> DynamicBatcher:
        """Return the batcher of `NAME@VERSION`, or of the live version of `NAME`."""
        return self.get_model_batcher(self.store.open_model(ref))

    def get_model_batcher(self, model: StoredModel) -> DynamicBatcher:
        """Return the batcher of `model`, creating it if necessary, and mark it as recently used."""
        if model not in self._batchers:
            loader = ModelLoader(model, self._settings, self._record_load)
            self._batchers[model] = DynamicBatcher(loader)
        self._batchers.move_to_end(model)
        return self._batchers[model]

    def _record_load(self, model: StoredModel, error: RangelineError | None) -> None:
        """Report a load attempt to `health`, and evict the least recently used excess versions.

        Eviction follows the load, so that a failed load evicts nothing.
        """
        self.health.record_load(model, error)
        loaded_models = [
            batcher.model for batcher in self._batchers.values() if batcher.loader.is_loaded
        ]
        limit_bytes = self._settings.max_loaded_mib << 20
        while len(loaded_models) > _MAX_LOADED_MODELS or (
            len(loaded_models) > 1
            and sum(loaded_model.graph_bytes for loaded_model in loaded_models) > limit_bytes
        ):
            del self._batchers[loaded_models.pop(0)]  # it completes its queued requests
        metrics.MODEL_LOADED.clear()
        for loaded_model in loaded_models:
            metrics.MODEL_LOADED.labels(loaded_model.name, loaded_model.version).set(1)
