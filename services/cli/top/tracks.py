"""The latest result of each recently active track."""

import itertools
import threading
import time
from typing import Final

from cachetools import TTLCache

from rangeline.services.client import Client
from rangeline.shared.errors import RangelineError
from rangeline.shared.results import Result

_MAX_RESULTS_PER_S: Final = 500
"""Above this rate results are sampled, to limit the load on an overloaded service."""
_MAX_TRACKS: Final = 1000


class RecentTracks:
    """Watches results on a daemon thread, and retains each track's latest one for `ttl_s`."""

    def __init__(self, client: Client, ttl_s: float) -> None:
        self.watch_error: str | None = None
        """The error of the latest attempt to watch results, if it failed."""
        self._client = client
        self._latest_results: TTLCache[str, Result] = TTLCache(_MAX_TRACKS, ttl_s)
        self._lock = threading.Lock()
        threading.Thread(target=self._watch_results, daemon=True).start()

    def list_latest_results(self) -> list[Result]:
        """Return one result per track, newest first."""
        with self._lock:
            results = list(self._latest_results.values())
        return sorted(results, key=lambda result: -(result.answer_time_ns or 0))

    def _watch_results(self) -> None:
        while True:
            next_watch_s = time.monotonic() + 1
            try:
                with self._client.watch() as watch:
                    self.watch_error = None
                    for result in itertools.islice(watch, _MAX_RESULTS_PER_S):
                        with self._lock:
                            self._latest_results[result.track] = result
            except RangelineError as error:
                self.watch_error = str(error)
            except ValueError:  # the client was closed
                return
            time.sleep(max(next_watch_s - time.monotonic(), 0))
