"""Readiness of this replica, derived from its execution provider and the model store."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from typing import Final

from rangeline.shared.errors import NotFoundError, RangelineError, UnavailableError
from rangeline.shared.models import ModelAccessError, ModelStore, StoredModel
from rangeline.shared.models.recognizer import probe_provider

_PROBE_TIMEOUT_S: Final = 0.5
"""A slower probe continues in the background, and its previous result applies meanwhile."""
_PROVIDER_RETRY_DELAY_S: Final = 30.0

_log = logging.getLogger(__name__)


class ModelHealth:
    """The replica is ready if its provider starts and a live version loads, or none is stored."""

    def __init__(
        self,
        store: ModelStore,
        provider: str,
        load_model: Callable[[StoredModel], Awaitable[object]],
    ) -> None:
        self._store = store
        self._provider = provider
        self._load_model = load_model
        self._verified_models: dict[str, StoredModel] = {}
        """The versions whose latest load succeeded, by ref. They may have been evicted since."""
        self._logged_errors: dict[str, str] = {}
        self._healthy_name: str | None = None
        self._provider_error: str | None = None
        self._next_provider_probe_s = 0.0
        self._not_ready_reason: str | None = "the first model is still loading."
        self._probe_task: asyncio.Task[None] | None = None

    async def check_readiness(self) -> None:
        """Raise `UnavailableError` with the reason if this replica cannot process any frame."""
        if self._probe_task is None:
            self._probe_task = asyncio.create_task(self._probe_readiness())
        await asyncio.wait([self._probe_task], timeout=_PROBE_TIMEOUT_S)
        if self._not_ready_reason is not None:
            raise UnavailableError(self._not_ready_reason)

    async def require_can_consume(self, ref: str) -> None:
        """Raise `UnavailableError` if the queued frames of version `ref` must stay in the queue.

        They stay if the cause may be local to this replica, or if the replica is not ready. A
        ready replica consumes the frames of a damaged version, which become dead letters.
        """
        try:
            await self._verify_model(ref)
        except RangelineError as error:
            if isinstance(error, UnavailableError | ModelAccessError):
                raise UnavailableError(str(error)) from None
            await self.check_readiness()
            # Ingest opened this version, so an empty store here suggests a missing mount.
            if isinstance(error, NotFoundError) and self._healthy_name is None:
                raise UnavailableError(str(error)) from None

    async def log_damaged_models(self) -> None:
        """Verify the checksums of every live graph, so that damage is logged before first use."""
        try:
            names = await asyncio.to_thread(self._store.list_names)
        except ModelAccessError:
            return  # `check_readiness` reports it
        for name in names:
            ref = name
            try:
                ref = (model := self._store.open_model(name)).ref
                for path in model.graph_paths:
                    await asyncio.to_thread(model.read_file, path.name)
            except RangelineError as error:
                self._log_once(ref, error)

    def record_load(self, model: StoredModel, error: RangelineError | None) -> None:
        """Record the result of an attempt to load `model`."""
        if error is None:
            self._verified_models[model.ref] = model
            self._logged_errors.pop(model.ref, None)
        else:
            self._verified_models.pop(model.ref, None)
            self._log_once(model.ref, error)
            if isinstance(error, UnavailableError) and self._provider_error is None:
                self._next_provider_probe_s = 0.0  # the device may have been lost for all models

    async def _probe_readiness(self) -> None:
        """Check the provider and the store, and record the reason if the replica is not ready."""
        try:
            await self._require_provider()
            self._healthy_name = await self._find_healthy_name()
            self._not_ready_reason = None
        except RangelineError as error:
            self._healthy_name, self._not_ready_reason = None, str(error)
        finally:
            self._probe_task = None

    async def _require_provider(self) -> None:
        """Raise `UnavailableError` if the provider does not start. The result is cached."""
        if time.monotonic() >= self._next_provider_probe_s:
            try:
                await asyncio.to_thread(probe_provider, self._provider)
                self._provider_error, self._next_provider_probe_s = None, math.inf
            except UnavailableError as error:
                self._provider_error = str(error)
                self._next_provider_probe_s = time.monotonic() + _PROVIDER_RETRY_DELAY_S
        if self._provider_error is not None:
            raise UnavailableError(self._provider_error)

    async def _find_healthy_name(self) -> str | None:
        """Return a name whose live version loads, or None for an empty store."""
        if (name := self._healthy_name) and await self._get_load_error(name) is None:
            return name
        messages = []
        for name in await asyncio.to_thread(self._store.list_names):
            if (message := await self._get_load_error(name)) is None:
                return name
            messages.append(message)
        if messages:
            raise UnavailableError(f"no live model loads ({len(messages)} stored): {messages[0]}")
        return None

    async def _get_load_error(self, name: str) -> str | None:
        """Return why the live version of `name` does not load, or None if it does."""
        try:
            await self._verify_model(name)
        except RangelineError as error:
            return str(error)
        return None

    async def _verify_model(self, ref: str) -> None:
        """Open `ref`, and load it unless its latest load succeeded. Raise if either fails."""
        try:
            model = self._store.open_model(ref, in_use=True)
        except RangelineError as error:
            is_removed_name = isinstance(error, NotFoundError) and ref == self._healthy_name
            if not is_removed_name:
                self._log_once(ref, error)
            raise
        if self._verified_models.get(model.ref) is not model:
            await self._load_model(model)
        self._logged_errors.pop(ref, None)

    def _log_once(self, ref: str, error: RangelineError) -> None:
        """Log that `ref` cannot load, unless `error` repeats its previous error."""
        if self._logged_errors.get(ref) != str(error):
            self._logged_errors[ref] = str(error)
            _log.error("model cannot load", extra={"model": ref, "reason": str(error)})
