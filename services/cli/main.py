"""The entry point of `rangeline`, and the names of its commands.

A command parses its arguments, calls the library and prints the result. It imports its
dependencies lazily, so that `--help` loads none of NumPy, gRPC, Redis and PyTorch.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Annotated, Final

import typer

from rangeline.services.cli.command import Command
from rangeline.services.cli.commands import (
    architectures,
    compare,
    cost,
    dead_letters,
    demo,
    derivation,
    evaluate,
    inspect,
    jobs,
    model_creation,
    models,
    plan,
    recognize,
    reproduce,
    search,
    serve,
    stream,
    top,
    train,
)
from rangeline.shared.errors import RangelineError

type _Commands = Mapping[str, Callable[..., None]]

_COMMANDS: Final[_Commands] = {
    "demo": demo.run_demo,
    "up": serve.run_local_stack,
    "serve": serve.run_service,
    "worker": serve.run_job_worker,
    "status": serve.show_status,
    "top": top.show_overview,
    "inspect": inspect.inspect_paths,
    "train": train.train_model,
    "calibrate": derivation.calibrate_model,
    "finetune": derivation.finetune_model,
    "adapt": derivation.adapt_model,
    "search": search.search_hyperparameters,
    "evaluate": evaluate.evaluate_model,
    "recognize": recognize.recognize_files,
    "send": stream.send_frames,
    "watch": stream.watch_results,
    "end-track": stream.end_tracks,
    "architectures": architectures.list_architectures,
    "reproduce": reproduce.reproduce_experiment,
    "cost": cost.estimate_cost,
    "compare": compare.compare_models,
    "plan": plan.plan_workload,
    "measure-cpu": cost.measure_cpu,
}
_JOB_COMMANDS: Final[_Commands] = {
    "list": jobs.list_jobs,
    "show": jobs.show_job,
    "logs": jobs.print_job_log,
    "report": jobs.download_report,
    "cancel": jobs.cancel_job,
}
_DEAD_LETTER_COMMANDS: Final[_Commands] = {
    "list": dead_letters.list_dead_letters,
    "resubmit": dead_letters.resubmit_dead_letters,
}
_MODEL_COMMANDS: Final[_Commands] = {
    "list": models.list_models,
    "show": models.show_model,
    "promote": models.promote_model,
    "remove": models.remove_model,
    "import": model_creation.import_model,
    "ensemble": model_creation.create_ensemble,
}


def _build_group(description: str, commands: _Commands) -> typer.Typer:
    group = typer.Typer(
        help=description,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name, function in commands.items():
        group.command(name, cls=Command)(function)
    return group


app = _build_group(
    "Recognise vehicles in streams of synthetic-aperture radar (SAR) chips.", _COMMANDS
)
app.add_typer(_build_group("List, follow and cancel queued jobs.", _JOB_COMMANDS), name="jobs")
app.add_typer(
    _build_group("List and resubmit accepted frames that failed.", _DEAD_LETTER_COMMANDS),
    name="dead-letters",
)
app.add_typer(
    _build_group("List, promote and manage stored models.", _MODEL_COMMANDS), name="models"
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"rangeline {version('rangeline')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None: ...


def main() -> None:
    """Run the command in `sys.argv`. Report an expected error in one line, with exit status 1."""
    # JSON is UTF-8 in any locale, and a file name may contain undecodable bytes.
    sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # type: ignore[union-attr]
    try:
        app(prog_name="rangeline")
    except RangelineError as error:
        sys.exit(f"error: {error}")
    except OSError as error:  # such as a full disk or a read-only directory
        sys.exit(f"error: {error.filename or 'the system'}: {error.strerror or error}.")
