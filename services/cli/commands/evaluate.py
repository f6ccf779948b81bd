"""The `rangeline evaluate` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rangeline.services.cli.job_submission import queue_job
from rangeline.services.cli.options import (
    DataOption,
    FollowOption,
    JsonOption,
    QueueOption,
    ReportOption,
    ThresholdOption,
    add_reading_options,
    add_selection_options,
)
from rangeline.services.cli.output.console import print_json, print_notice
from rangeline.services.cli.output.evaluations import print_evaluation_metrics
from rangeline.services.cli.request_files import (
    open_local_store,
    require_train_extra,
    validate_report_path,
    write_report,
)
from rangeline.shared.errors import InvalidInputError
from rangeline.shared.read_options import Reading
from rangeline.shared.settings import Settings
from rangeline.training.requests import EvaluationRequest, Progress, TrackProtocol
from rangeline.training.selection import Selection


@add_selection_options
@add_reading_options
def evaluate_model(
    models: Annotated[
        list[str],
        Argument(metavar="MODEL", help="NAME, or NAME@VERSION. Several are compared side by side."),
    ],
    data: DataOption,
    reading: Reading,
    selection: Selection,
    protocol: Annotated[
        TrackProtocol,
        Option(help="Form tracks from adjacent aspects, the RLAT paper's blocks, or random sets."),
    ] = "stream",
    threshold: ThresholdOption = None,
    report: ReportOption = None,
    csv: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="Also write each chip's result. With --queue, wait for the job."
        ),
    ] = None,
    queue: QueueOption = False,
    follow: FollowOption = False,
    as_json: JsonOption = False,
) -> None:
    """Evaluate models on labelled chips.

    Tracks have 1 to 32 chips. A class that a model lacks is an unknown vehicle, which should get
    no label.
    """
    if report:
        validate_report_path(report)
    if csv:
        validate_report_path(csv, "chips.csv")
    if report and csv and report.resolve() == csv.resolve():
        raise InvalidInputError(f"--report and --csv are both {csv}. Specify different files.")
    request = EvaluationRequest(
        model=models[0],
        other_models=tuple(models[1:]),
        data=str(data.absolute()),
        protocol=protocol,
        threshold=threshold,
        report=report is not None,
        csv=csv is not None,
        reading=reading,
        selection=selection,
    )
    if queue:
        queue_job(request, follow=follow, as_json=as_json, report_path=report, csv_path=csv)
        return

    from rangeline.training.evaluation.metrics import parse_job_result
    from rangeline.training.run.execution import run_request
    from rangeline.training.run.validation import validate_request
    from rangeline.training.search.records import SearchCallback

    validate_request(request)
    for module in ("jinja2", "matplotlib", "sklearn") if report else ():
        require_train_extra("a report", module)
    result = run_request(
        request, Settings.from_environment(), open_local_store(), SearchCallback(_print_note)
    )
    model_metrics = parse_job_result(result.summary)
    if as_json:
        for metrics in model_metrics:
            print_json(metrics)
    else:
        print_evaluation_metrics(model_metrics)
    if csv and result.render_csv:
        write_report(result.render_csv(), csv)
    if report and result.render_report:
        write_report(result.render_report(), report)


def _print_note(progress: Progress) -> None:
    if progress.note:
        print_notice(progress.note)
