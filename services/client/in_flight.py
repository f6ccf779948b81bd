"""Limits the number of items in flight, and yields their responses in order."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import suppress
from typing import Any

from rangeline.services.client.connection import LOGGER, LONG_WAIT_S
from rangeline.services.client.pipeline import Pipeline
from rangeline.shared.errors import InvalidInputError, UnavailableError


class InFlightLimiter[Response]:
    """Reads items on a separate thread, since a live source may block while responses arrive."""

    def __init__(self, in_flight: int, timeout_s: float, pipeline: Pipeline[Any, Any]) -> None:
        if in_flight < 1:
            raise InvalidInputError(f"in_flight must be at least 1, not {in_flight}.")
        self._in_flight = in_flight
        # Not a semaphore: Ctrl-C can leave one locked, and then the sender could not be stopped.
        self._free_slots = queue.SimpleQueue[None]()
        self._has_warned = False
        self._timeout_s, self._pipeline = timeout_s, pipeline
        self._pending: queue.SimpleQueue[Future[Response] | None] = queue.SimpleQueue()
        self._failure: Future[Response] = Future()
        self._is_closed = False

    def start_thread(self, target: Callable[[], object]) -> None:
        """Run `target` on a daemon thread. `stream_responses` re-raises its exception."""

        def run_target() -> None:
            try:
                target()
            except BaseException as error:
                with suppress(InvalidStateError):
                    self._failure.set_exception(error)
                self._pending.put(self._failure)

        threading.Thread(target=run_target, daemon=True).start()

    def stream_responses[Item](
        self,
        items: Iterable[Item],
        send_item: Callable[[Item], Future[Response]],
        finish_sending: Callable[[], None],
    ) -> Iterator[Response]:
        """Pass each item to `send_item`, and yield the results of the returned futures in order.

        At most `in_flight` items are pending. `finish_sending` is called after the last item.
        """

        def send_items() -> None:
            source_error: Future[Response] | None = None
            try:
                for sent_count, item in enumerate(items, 1):
                    if not self._is_closed:
                        self._pending.put(send_item(item))
                    if not self._is_closed and sent_count >= self._in_flight:
                        self._free_slots.get()
                    if self._is_closed:
                        break
            except BaseException as error:  # raised after the responses to the sent items
                source_error = Future()
                source_error.set_exception(error)
            finish_sending()
            self._pending.put(source_error)

        self.start_thread(send_items)
        try:
            while (pending := self._pending.get()) is not None:
                completed = pending if pending.done() else self._wait_for_response(pending)
                response = completed.result()
                self._free_slots.put(None)
                yield response
        finally:
            self._is_closed = True
            self._free_slots.put(None)

    def _wait_for_response(self, pending: Future[Response]) -> Future[Response]:
        """Return `pending` once it is done, or the future of a thread that fails first.

        Raises if neither completes within the timeout.
        """
        futures = [pending, self._failure]
        timeout_s = self._timeout_s + self._pipeline.max_transfer_s
        warning_delay_s = min(LONG_WAIT_S, timeout_s)
        is_done = wait(futures, warning_delay_s, FIRST_COMPLETED).done
        if not is_done and timeout_s > warning_delay_s:
            if not self._has_warned:
                self._has_warned = True
                LOGGER.warning(
                    "No response for %g s. Run `rangeline top` for a diagnosis.", warning_delay_s
                )
            remaining_s = min(timeout_s - warning_delay_s, threading.TIMEOUT_MAX)
            is_done = wait(futures, remaining_s, FIRST_COMPLETED).done
        if not is_done:
            raise self._pipeline.last_error or UnavailableError(
                f"no response within timeout_s={self._timeout_s:g}. Run `rangeline top` for a "
                "diagnosis. Accepted frames will still be processed."
            )
        return pending if pending.done() else self._failure
