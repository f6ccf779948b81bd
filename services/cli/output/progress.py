"""Progress display for a training run, a search or a job."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rangeline.services.cli.output.console import get_console

if TYPE_CHECKING:
    from rangeline.training.requests import Progress, ProgressCallback


@contextmanager
def open_progress_bar() -> Iterator[ProgressCallback]:
    """Yield a callback that shows progress on stderr.

    On a terminal it updates a bar. Otherwise it prints one line per tenth of each stage.
    """
    from rich import progress as widgets

    console = get_console(stderr=True)
    columns = (
        widgets.TextColumn("{task.description}"),
        widgets.BarColumn(20),
        widgets.TimeElapsedColumn(),
    )
    accuracy_text, printed_decile = "", None

    with widgets.Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("starting", total=None)

        def update_progress(progress: Progress) -> None:
            nonlocal accuracy_text, printed_decile
            if progress.note:
                console.print(progress.note, soft_wrap=True)
            if progress.validation_accuracy is not None:
                accuracy_text = f"  validation {progress.validation_accuracy:.1%}"
            text = progress.stage
            if progress.loss is not None:
                text += f" {progress.step / progress.steps:4.0%}  loss {progress.loss:.3f}"
                text += accuracy_text if progress.stage == "training" else ""
            bar.update(task, description=text, completed=progress.step, total=progress.steps + 1)
            stage_decile = progress.stage, 10 * progress.step // max(progress.steps, 1)
            if not console.is_terminal and stage_decile != printed_decile:
                console.print(text)
            printed_decile = stage_decile

        yield update_progress
