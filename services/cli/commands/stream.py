"""`rangeline send`, `watch` and `end-track`."""

import itertools
import sys
import time
from collections.abc import Iterator
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from typing import Annotated, Final

from typer import Argument, Exit, Option

from rangeline.services.cli.options import (
    JsonOption,
    ModelOption,
    ThresholdOption,
    add_reading_options,
)
from rangeline.services.cli.output.console import format_number, print_json, print_notice
from rangeline.services.cli.output.predictions import print_prediction
from rangeline.shared.errors import InvalidInputError, NotFoundError
from rangeline.shared.read_options import Reading

_DEFAULT_TRACK_COUNT: Final = 8
_DEFAULT_TRACK_LENGTH: Final = 32
_MAX_INITIAL_FAILURES: Final = 20
"""`--loop` stops if this many frames fail before the first success."""


@add_reading_options
def send_frames(
    paths: Annotated[
        list[Path],
        Argument(metavar="PATH", help="The files of one target in frame order, or one directory."),
    ],
    model: ModelOption,
    reading: Reading,
    track: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="The track name. An open track of that name is continued. "
            "For a directory, the prefix of the track names.",
        ),
    ] = None,
    threshold: ThresholdOption = None,
    end: Annotated[bool, Option("--end", help="End the track after the last file.")] = False,
    rate: Annotated[
        float | None,
        Option(
            metavar="FPS",
            help="Frames per second over all tracks. By default, as fast as results return.",
        ),
    ] = None,
    tracks: Annotated[
        int | None,
        Option(
            min=1,
            metavar="N",
            help=f"For a directory, the number of concurrent tracks "
            f"({_DEFAULT_TRACK_COUNT} by default).",
        ),
    ] = None,
    length: Annotated[
        int | None,
        Option(
            min=1,
            metavar="N",
            help=f"For a directory, the number of chips per track "
            f"({_DEFAULT_TRACK_LENGTH} by default).",
        ),
    ] = None,
    loop: Annotated[bool, Option("--loop", help="Repeat the input until Ctrl-C.")] = False,
    quiet: Annotated[bool, Option("--quiet", help="Print only errors and the totals.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Stream files as one track, or a directory as many.

    Print the track's prediction after each frame.
    """
    from rangeline import Client
    from rangeline.services.cli.replay import (
        ReplayFrame,
        build_sequences,
        interleave_sequences,
        replay_frames,
    )
    from rangeline.shared.models import validate_threshold

    validate_threshold(threshold)
    if rate is not None and not rate >= 0.001:
        raise InvalidInputError(f"--rate must be at least 0.001 frames per second, got {rate:g}.")
    frames: Iterator[ReplayFrame]
    if is_directory := len(paths) == 1 and paths[0].is_dir():
        sequences = build_sequences(paths[0], reading, length or _DEFAULT_TRACK_LENGTH)
        frames = interleave_sequences(
            itertools.cycle(sequences) if loop else sequences, tracks or _DEFAULT_TRACK_COUNT, track
        )
    elif track is None and not paths[0].exists():
        raise NotFoundError(f"{paths[0]}: no such file or directory. Check the path.")
    elif track is None:
        raise InvalidInputError("files need a track name. Pass --track, or a single directory.")
    elif tracks or length:
        raise InvalidInputError(
            "--tracks and --length apply only to a directory; files form one track. Omit them."
        )
    else:
        frames = (ReplayFrame(file, track) for file in (itertools.cycle(paths) if loop else paths))

    success_count = failure_count = 0
    start_time_s = time.monotonic()
    with Client() as client:
        results = replay_frames(
            client,
            frames,
            model,
            reading,
            rate,
            threshold=threshold,
            end_open_tracks=end or is_directory,
        )
        with closing(results), suppress(KeyboardInterrupt) if loop else nullcontext():
            for file, result in results:
                if result.error and not success_count + failure_count:
                    client.models.show(model)  # raises once for an unknown model, not per frame
                success_count += result.error is None
                failure_count += result.error is not None
                subject = f"{result.track}  " * is_directory + f"{result.chips:>3}  {file.name}"
                if result.error or not quiet:
                    print_prediction(
                        str(file) if result.error else subject, result, as_json, file=file
                    )
                if loop and not success_count and failure_count == _MAX_INITIAL_FAILURES:
                    break
    if is_directory or quiet:
        throughput = format_number(success_count / (time.monotonic() - start_time_s))
        print_notice(
            f"{success_count:,} frames completed, {throughput} per second; "
            f"{failure_count:,} failed."
        )
    if failure_count:
        raise Exit(1)


def watch_results(
    track: Annotated[
        str, Option(metavar="NAME", help="Print only this track, from its first result.")
    ] = "",
    after: Annotated[
        str | None, Option(metavar="CURSOR", help="Resume after the result with this cursor.")
    ] = None,
    from_start: Annotated[
        bool, Option("--from-start", help="Start at the oldest retained result.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Print results as they are published, until Ctrl-C."""
    from rangeline import Client

    if after and from_start:
        raise InvalidInputError("--after and --from-start conflict. Pass only one.")
    from_start = from_start or (bool(track) and not after)
    with Client(timeout_s=float("inf")) as client, suppress(KeyboardInterrupt):
        results = client.watch(track, after=after, from_start=from_start)
        if sys.stderr.isatty():
            print_notice(
                f"Watching {f'track {track!r}' if track else 'for new results'}, until Ctrl-C."
            )
        for result in results:
            subject = f"{result.track}  {result.frame if result.error else result.chips:>3}"
            print_prediction(subject, result, as_json, file=None)


def end_tracks(
    tracks: Annotated[list[str], Argument(metavar="TRACK", help="The name of an open track.")],
    as_json: JsonOption = False,
) -> None:
    """End tracks, releasing their memory and names. Accepted frames still get results."""
    from rangeline import Client

    with Client() as client:
        for track in tracks:
            frame_count = client.end_track(track)
            if as_json:
                print_json({"track": track, "frames": frame_count})
            else:
                print(f"Ended {track}, after {frame_count:,} frame{'s' * (frame_count != 1)}.")
