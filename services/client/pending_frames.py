"""Orders `end_track` after the same client's frames that have no receipt yet."""

import threading
from concurrent.futures import Future
from dataclasses import dataclass, field

from rangeline.services.client.frames import Frame, require_frame
from rangeline.shared.errors import UnavailableError
from rangeline.shared.results import Result


@dataclass(slots=True, eq=False)
class PendingFrame:
    """A frame's state on the client, without its chip."""

    track: str
    id: str
    future: Future[Result] = field(default_factory=Future)
    is_accepted: bool = False
    early_result: Result | None = None
    """The result, if it arrived before the receipt."""


class PendingFrames:
    """The frames of one client that have no receipt yet. Thread-safe."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = min(timeout_s, threading.TIMEOUT_MAX)
        self._frames: set[PendingFrame] = set()
        self._removed = threading.Condition()

    def add_frame(self, frame: Frame) -> PendingFrame:
        require_frame(frame)
        pending = PendingFrame(frame.track, frame.id)
        with self._removed:
            self._frames.add(pending)
        return pending

    def remove_frames(self, *frames: PendingFrame) -> None:
        with self._removed:
            self._frames.difference_update(frames)
            self._removed.notify_all()

    def wait_for_track(self, track: str) -> None:
        """Block until the frames of `track` that are pending at this call have been removed.

        Each removal restarts the timeout, since they may be queued behind other tracks' frames.
        """
        with self._removed:
            remaining = {frame for frame in self._frames if frame.track == track}
            while remaining := remaining & self._frames:
                if not self._removed.wait(self._timeout_s):
                    raise UnavailableError(
                        f"track {track!r} was not ended: {len(remaining)} of its frames got no "
                        f"receipt within timeout_s={self._timeout_s:g}. Call `end_track` again."
                    )
