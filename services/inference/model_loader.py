"""Lazy loading of one model version, with caching of load failures."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Final

from rangeline.services.runtime.handlers import to_public_error
from rangeline.shared.errors import RangelineError, UnavailableError
from rangeline.shared.models import ModelAccessError, StoredModel
from rangeline.shared.models.recognizer import Recognizer, load_recognizer, validate_outputs
from rangeline.shared.settings import Settings

_LOAD_RETRY_DELAY_S: Final = 10.0
"""A failed load is retried after this delay, or as soon as a graph file changes."""


@dataclass(frozen=True, slots=True)
class _LoadFailure:
    """A cached load error. An exception instance would retain its callers' stack frames."""

    error_type: type[RangelineError]
    message: str
    file_stamps: list[tuple[int, int]]
    retry_time_s: float


class ModelLoader:
    """Owns a model version's recognizer and a dedicated thread, so that it blocks no other."""

    def __init__(
        self,
        model: StoredModel,
        settings: Settings,
        on_load: Callable[[StoredModel, RangelineError | None], None],
    ) -> None:
        """`on_load` is called on the event loop after each load, with its error if it failed."""
        self.model = model
        self._settings = settings
        self._on_load = on_load
        self._recognizer: Recognizer | None = None
        self._failure: _LoadFailure | None = None
        self._load_task: asyncio.Task[None] | None = None
        self._executor = ThreadPoolExecutor(1, thread_name_prefix=model.ref)

    @property
    def is_loaded(self) -> bool:
        return self._recognizer is not None

    async def load_recognizer(self) -> Recognizer:
        """Return the recognizer, loading it on first use.

        An `UnavailableError` is local to this replica, so another replica may succeed.
        """
        if self._recognizer is None and self._should_attempt_load():
            self._load_task = self._load_task or asyncio.create_task(self._run_load())
            await asyncio.shield(self._load_task)  # concurrent callers share one load
        if self._recognizer is not None:
            return self._recognizer
        if failure := self._failure:
            raise failure.error_type(failure.message)
        raise UnavailableError(f"{self.model.ref} is being reloaded. Retry shortly.")

    def run_in_thread[T](self, function: Callable[[], T]) -> asyncio.Future[T]:
        """Run `function` on this model's thread."""
        return asyncio.get_running_loop().run_in_executor(self._executor, function)

    async def unload_if_broken(self, recognizer: Recognizer) -> str | None:
        """Repeat the load-time validation. If it fails, unload and return an error message."""
        try:
            await self.run_in_thread(partial(validate_outputs, recognizer))
        except Exception:
            message = f"{self.model.ref} stopped running on {self._settings.provider}."
            self._recognizer = None
            self._on_load(self.model, UnavailableError(message))
            return message
        return None

    def _should_attempt_load(self) -> bool:
        return (
            (failure := self._failure) is None
            or time.monotonic() >= failure.retry_time_s
            or failure.file_stamps != _get_file_stamps(self.model)
        )

    async def _run_load(self) -> None:
        """Load the recognizer on the model's thread, cache it or the failure, and notify."""
        file_stamps, settings = _get_file_stamps(self.model), self._settings
        load = partial(
            load_recognizer, self.model, threads=settings.threads, provider=settings.provider
        )
        error = None
        try:
            self._recognizer = await self.run_in_thread(load)
            self._failure = None
        except Exception as cause:
            error = to_public_error(cause)
            error_type = UnavailableError if isinstance(error, ModelAccessError) else type(error)
            retry_time_s = time.monotonic() + _LOAD_RETRY_DELAY_S
            self._failure = _LoadFailure(error_type, str(error), file_stamps, retry_time_s)
        self._load_task = None
        self._on_load(self.model, error)


def _get_file_stamps(model: StoredModel) -> list[tuple[int, int]]:
    """Return the size and change time of each graph file that exists."""
    stamps = []
    for path in model.graph_paths:
        with suppress(OSError):
            status = path.stat()
            stamps.append((status.st_size, status.st_ctime_ns))
    return stamps
