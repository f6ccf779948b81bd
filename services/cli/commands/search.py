"""The `rangeline search` command."""

from pathlib import Path
from typing import Annotated, Any, override

import msgspec
from typer import Option

from rangeline.services.cli.job_submission import queue_job
from rangeline.services.cli.options import (
    ArchitectureArgument,
    DataOption,
    EpochsOption,
    FollowOption,
    JsonOption,
    NameOption,
    QueueOption,
    RecipeOption,
    ReportOption,
    SeedOption,
    add_reading_options,
    add_selection_options,
)
from rangeline.services.cli.output.console import print_notice
from rangeline.services.cli.output.progress import open_progress_bar
from rangeline.services.cli.output.summaries import print_search_summary, print_stored_model
from rangeline.services.cli.request_files import (
    open_local_store,
    read_optional_toml,
    read_recipe_overrides,
    require_train_extra,
    validate_report_path,
    write_report,
)
from rangeline.shared.read_options import Reading
from rangeline.shared.schema import to_record
from rangeline.shared.settings import Settings
from rangeline.training.requests import CostMetric, SearchRequest
from rangeline.training.selection import Selection

_BUDGET_HELP = "Discard networks above this limit without training them."


@add_selection_options
@add_reading_options
def search_hyperparameters(
    architecture: ArchitectureArgument,
    data: DataOption,
    name: NameOption,
    reading: Reading,
    selection: Selection,
    trials: Annotated[
        int, Option(min=1, metavar="N", help="Total number of trials, including earlier runs.")
    ] = 40,
    search_architecture: Annotated[
        bool, Option("--architecture", help="Search the network's sizes as well as its recipe.")
    ] = False,
    space: Annotated[
        Path | None, Option(metavar="FILE", help="TOML overrides of the search space.")
    ] = None,
    recipe: RecipeOption = None,
    epochs: EpochsOption = None,
    seed: SeedOption = None,
    accelerator: Annotated[
        str | None,
        Option(metavar="NAME", help="The accelerator for cost estimates: a preset or a TOML file."),
    ] = None,
    max_latency_ms: Annotated[float | None, Option(metavar="MS", help=_BUDGET_HELP)] = None,
    max_energy_mj: Annotated[float | None, Option(metavar="MJ", help=_BUDGET_HELP)] = None,
    max_size_mb: Annotated[float | None, Option(metavar="MB", help=_BUDGET_HELP)] = None,
    front: Annotated[
        CostMetric | None,
        Option(help="Optimize the Pareto front of accuracy against this metric."),
    ] = None,
    prune: Annotated[bool, Option(help="Stop unpromising trials early.")] = True,
    store_trial: Annotated[
        int | None, Option(metavar="NUMBER", help="Store this trial instead of the best.")
    ] = None,
    report: ReportOption = None,
    queue: QueueOption = False,
    follow: FollowOption = False,
    workers: Annotated[
        int | None,
        Option(
            metavar="N", help="With --queue, the maximum worker count. Default: all idle workers."
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Search for the best recipe or network size. The best model is stored. Rerun to resume."""
    budget = {"latency_ms": max_latency_ms, "energy_mj": max_energy_mj, "size_mb": max_size_mb}
    fields = {
        "architecture": architecture,
        "data": str(data.absolute()),
        "name": name,
        "recipe": read_recipe_overrides(architecture, recipe, epochs, seed),
        "reading": reading,
        "selection": selection,
        "trials": trials,
        "search_architecture": search_architecture,
        "space": read_optional_toml(space),
        "accelerator": _resolve_accelerator(accelerator),
        "budget": budget,
        "front": front,
        "prune": prune,
        "workers": workers,
        "store_trial": store_trial,
    }
    request = to_record(fields, SearchRequest)
    if report:
        validate_report_path(report)
    if queue:
        queue_job(request, follow=follow, as_json=as_json, report_path=report)
    else:
        _run_local_search(request, report, as_json)


def _resolve_accelerator(name: str | None) -> dict[str, Any]:
    """Return the request's `accelerator` field for a preset name or a TOML path.

    A file's values are embedded, because a worker may not have access to the file.
    """
    from rangeline.costmodel import read_accelerator

    if name and name.lower().endswith(".toml"):
        return dict(msgspec.to_builtins(read_accelerator(Path(name))))
    return {"base": name} if name else {}


def _run_local_search(request: SearchRequest, report_path: Path | None, as_json: bool) -> None:
    """Run the search in this process, and print its summary and the stored model."""
    from rangeline.training.run.execution import run_request
    from rangeline.training.run.validation import validate_request
    from rangeline.training.search.records import SearchCallback, TrialRecord

    validate_request(request)
    require_train_extra("a search", "optuna")
    from rangeline.training.search.storage import StudyStorage

    settings = Settings.from_environment()
    store, studies = open_local_store(), StudyStorage(settings)

    class ConsoleCallback(SearchCallback):
        @override
        def on_study_opened(self, study: str) -> None:
            print_notice(f"Study {study} in {studies.address}")

        @override
        def on_trial_ended(self, trial: TrialRecord) -> None:
            if trial.state != "discarded":
                print_notice(trial.format_status())

    with open_progress_bar() as on_progress:
        result = run_request(
            request, settings, store, ConsoleCallback(on_progress), studies=studies
        )
    if not as_json:
        print_search_summary(result.summary)
    print_stored_model(result.model, store, as_json, **msgspec.structs.asdict(result.summary))
    if report_path and result.render_report:
        write_report(result.render_report(), report_path)
