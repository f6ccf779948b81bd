"""`rangeline demo`."""

import math
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Final

from typer import Option

from rangeline.services.cli.job_submission import follow_job
from rangeline.services.cli.options import EpochsOption
from rangeline.services.cli.output.console import format_sparkline, get_console, print_table
from rangeline.services.cli.request_files import require_train_extra
from rangeline.shared.errors import InvalidInputError, RangelineError
from rangeline.shared.results import Result
from rangeline.shared.settings import Settings

if TYPE_CHECKING:
    from rangeline import Client
    from rangeline.training.data import Dataset

_REPORTED_CHIP_COUNTS: Final = (1, 2, 4, 8, 16)
_MAX_TRACK_COUNT: Final = 12
_SIMULATED_EPOCHS: Final = 30


def run_demo(
    data: Annotated[
        Path | None,
        Option(metavar="DIRECTORY", help="Training chips. By default, chips are simulated."),
    ] = None,
    test: Annotated[
        Path | None,
        Option(metavar="DIRECTORY", help="Test chips to stream as tracks. Requires --data."),
    ] = None,
    epochs: EpochsOption = None,
) -> None:
    """Start the stack, train a model, stream tracks and stop."""
    if (data is None) != (test is None):
        raise InvalidInputError("specify both --data and --test, or neither for simulated chips.")
    require_train_extra("the demo")
    from rangeline import Client
    from rangeline.services.cli.launcher.stack import run_stack
    from rangeline.services.cli.launcher.status import check_processes
    from rangeline.training.data import load_dataset

    settings = Settings.from_environment()
    if data is None or test is None:
        data, test = _simulate_datasets(settings.home_directory / "demo")
        epochs = epochs or _SIMULATED_EPOCHS
    test_set = load_dataset(test, purpose="test")
    with ExitStack() as cleanup:
        if not all(status.running for status in check_processes(settings)):
            _print_step("Starting Redis, the four services and a worker")
            cleanup.enter_context(run_stack(settings))
        client = cleanup.enter_context(Client())
        _print_step(f"Training rlat as a queued job on {data}")
        model = _train_model(client, data, epochs)
        _print_step(f"Streaming {'SIMULATED' if test_set.synthetic else 'real'} test chips")
        _stream_tracks(client, model, test_set)
    print(f"\nThe model is stored as {model}. With `rangeline up` running, try:")
    print(f"  rangeline send {test_set.examples[0].path.parent}/* --track mine --model {model}")


def _print_step(description: str) -> None:
    get_console().print(description, style="bold", soft_wrap=True)


def _simulate_datasets(directory: Path) -> tuple[Path, Path]:
    """Write a simulated training set and test set in `directory`, and return their paths."""
    from rangeline.training.simulator import write_simulated_set

    _print_step("Simulating chips of fictitious vehicles (for real chips: --data and --test)")
    write_simulated_set(directory / "train", chips_per_vehicle=180, depression_deg=17, seed=1)
    write_simulated_set(directory / "test", chips_per_vehicle=120, depression_deg=15, seed=2)
    return directory / "train", directory / "test"


def _train_model(client: Client, data: Path, epochs: int | None) -> str:
    """Train the model `demo` as a queued job, and return its `NAME@VERSION`."""
    job = client.jobs.train("rlat", data=data, name="demo", epochs=epochs)
    follow_job(client, job.id)
    return client.jobs.wait(job.id).model or ""


def _stream_tracks(client: Client, model: str, test_set: Dataset) -> None:
    """Stream interleaved tracks, and tabulate the true-class probability against chip count.

    The tracks start at evenly spaced aspects of each vehicle in `test_set`.
    """
    import secrets

    from rangeline import Frame
    from rangeline.training.data.track_protocols import build_stream_tracks

    track_length, run_id = _REPORTED_CHIP_COUNTS[-1], secrets.token_hex(3)
    candidates = build_stream_tracks(test_set.group_by_vehicle(), track_length)
    selected = candidates[:: math.ceil(len(candidates) / _MAX_TRACK_COUNT)]
    tracks = {f"demo-{run_id}-{number}": indices for number, indices in enumerate(selected, 1)}
    frames = (
        Frame(test_set.examples[indices[position]].path, track, model)
        for position in range(track_length)
        for track, indices in tracks.items()
    )
    results: dict[str, list[Result]] = {track: [] for track in tracks}
    for result in client.stream(frames):
        if result.error is not None:
            raise RangelineError(result.error)
        results[result.track].append(result)

    classes = client.models.show(model)["classes"]
    class_indices, rows = test_set.get_class_indices(classes), []
    for track, indices in tracks.items():
        client.end_track(track)
        true_class = classes[class_indices[indices[0]]]
        probabilities = [result.probabilities[true_class] for result in results[track]]
        percentages = (f"{probabilities[count - 1]:.0%}" for count in _REPORTED_CHIP_COUNTS)
        label = results[track][-1].label or "unknown"
        rows.append([true_class, *percentages, format_sparkline(probabilities), label])
    print("\nEach track's true-class probability, by the number of chips fused:\n")
    count_headers = (f">{count}" for count in _REPORTED_CHIP_COUNTS)
    print_table(["true class", *count_headers, "per chip", "prediction"], rows)
