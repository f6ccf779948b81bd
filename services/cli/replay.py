"""Replay of chip files as live tracks, for `rangeline send`."""

import itertools
import secrets
import time
from collections import defaultdict, deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Final, NamedTuple

from rangeline.services.client import Client, Frame
from rangeline.shared.errors import NotFoundError, UnavailableError
from rangeline.shared.read_options import Reading
from rangeline.shared.results import Result

_MAX_IN_FLIGHT: Final = 32
_MAX_IN_FLIGHT_AT_FIXED_RATE: Final = 1024
"""A sensor is an open-loop source, so a slow service must appear as a backlog."""


class ChipSequence(NamedTuple):
    """The files of one track, in frame order, and their class label."""

    label: str
    paths: Sequence[Path]


@dataclass(frozen=True, slots=True)
class ReplayFrame:
    path: Path
    track: str
    is_last: bool = False
    """Whether the track ends after this frame."""


def build_sequences(directory: Path, reading: Reading, max_length: int) -> list[ChipSequence]:
    """Split each vehicle's chips, in azimuth order, into sequences of up to `max_length`.

    The sequences are returned in round-robin order over the vehicles.
    """
    from rangeline.services.cli.chip_files import scan_chip_files

    entries = scan_chip_files(directory, reading)
    paths_by_vehicle = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: (entry.truth.azimuth_deg or 0, entry.path.name)):
        label = entry.label or entry.path.parent.name
        paths_by_vehicle[label, entry.truth.serial or "", entry.path.parent].append(entry.path)
    max_chip_count = max(map(len, paths_by_vehicle.values()))
    return [
        ChipSequence(label, paths[start : start + max_length])
        for start in range(0, max_chip_count, max_length)
        for (label, *_), paths in sorted(paths_by_vehicle.items())
        if start < len(paths)
    ]


def interleave_sequences(
    sequences: Iterable[ChipSequence], track_count: int, prefix: str | None
) -> Iterator[ReplayFrame]:
    """Yield frames round-robin from `track_count` tracks, replacing each one when it ends.

    Tracks are named `PREFIX-NUMBER-LABEL`. The default `prefix` is random, so that the tracks of
    another replay are not continued.
    """
    prefix = prefix or secrets.token_hex(2)

    def iterate_frames(number: int, label: str, paths: Sequence[Path]) -> Iterator[ReplayFrame]:
        track = f"{prefix}-{number:03}-{label}"
        for position, path in enumerate(paths, 1):
            yield ReplayFrame(path, track, is_last=position == len(paths))

    pending = (iterate_frames(number, *sequence) for number, sequence in enumerate(sequences, 1))
    active = deque(itertools.islice(pending, track_count))
    while active:
        yield (frame := next(track_frames := active.popleft()))
        active.extend(itertools.islice(pending, 1) if frame.is_last else [track_frames])


def replay_frames(
    client: Client,
    frames: Iterable[ReplayFrame],
    model: str,
    reading: Reading,
    frames_per_s: float | None,
    *,
    threshold: float | None,
    end_open_tracks: bool,
) -> Generator[tuple[Path, Result]]:
    """Stream `frames`, paced at `frames_per_s` if it is set, and yield each path and result.

    A track is ended after its last frame. `end_open_tracks` ends the remaining tracks on exit.
    """
    in_flight, open_tracks = deque[ReplayFrame](), set[str]()

    def iterate_paced_frames() -> Iterator[Frame]:
        start_time_s = time.monotonic()
        for index, frame in enumerate(frames):
            if frames_per_s:  # after a stall this catches up, as a buffered sensor would
                time.sleep(max(start_time_s + index / frames_per_s - time.monotonic(), 0))
            in_flight.append(frame)
            yield Frame(frame.path, frame.track, model, reading=reading, threshold=threshold)

    def end_track(track: str) -> None:
        open_tracks.remove(track)
        with suppress(NotFoundError):  # another client has ended it
            client.end_track(track)

    max_in_flight = _MAX_IN_FLIGHT_AT_FIXED_RATE if frames_per_s else _MAX_IN_FLIGHT
    results = client.stream(iterate_paced_frames(), in_flight=max_in_flight)
    try:
        with closing(results):
            for result in results:
                frame = in_flight.popleft()
                if result.error is None:
                    open_tracks.add(frame.track)
                yield frame.path, result
                if frame.is_last and frame.track in open_tracks:
                    end_track(frame.track)
    except UnavailableError:
        end_open_tracks = False  # the service is unreachable, and the tracks expire
        raise
    finally:
        if end_open_tracks and open_tracks:
            # In-flight frames may have been accepted, although they have no result.
            open_tracks.update(frame.track for frame in list(in_flight))
            for track in list(open_tracks):
                end_track(track)
