"""`rangeline jobs`."""

from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

import rangeline
from rangeline.services.cli.job_submission import follow_job
from rangeline.services.cli.options import FollowOption, JsonOption
from rangeline.services.cli.output.console import print_json, print_table
from rangeline.services.cli.output.jobs import (
    format_local_time,
    format_progress,
    get_job_model,
    print_job,
)
from rangeline.services.cli.request_files import validate_report_path, write_report

if TYPE_CHECKING:
    from rangeline.services.api.job_records import Job


_JobArgument = Annotated[str, Argument(metavar="JOB", help="A job ID from `rangeline jobs list`.")]


def list_jobs(
    state: Annotated[
        Literal["queued", "running", "succeeded", "failed", "cancelled"] | None,
        Option(help="List only jobs in this state."),
    ] = None,
    limit: Annotated[int, Option(min=1, metavar="N", help="Maximum number of jobs to list.")] = 50,
    as_json: JsonOption = False,
) -> None:
    """List jobs, newest first."""
    with rangeline.Client() as client:
        jobs = client.jobs.list(state, limit=limit)
    if as_json:
        for job in jobs:
            print_job(job, as_json)
    elif jobs:
        print_table(
            ["job", "kind", "state", ">age", "model", "progress"],
            map(_format_job_row, jobs),
        )
        if failed_job := next((job for job in jobs if job.state == "failed"), None):
            print(f"For the cause of the failure, run `rangeline jobs show {failed_job.id}`.")
    else:
        print(
            f"No {state} jobs."
            if state
            else "No jobs. `train`, `evaluate` and `search` submit one with --queue."
        )


def show_job(job: _JobArgument, follow: FollowOption = False, as_json: JsonOption = False) -> None:
    """Show a job's state, provenance and result."""
    with rangeline.Client() as client:
        print_job(follow_job(client, job) if follow else client.jobs.show(job), as_json)
        if follow:
            client.jobs.wait(job)  # raises unless it succeeded


def print_job_log(
    job: _JobArgument,
    follow: Annotated[
        bool, Option("--follow", "-f", help="Print new lines until the job ends.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Print a job's log."""
    with rangeline.Client() as client:
        for line in client.jobs.logs(job, follow=follow):
            if as_json:
                print_json({"job": job, "time": line.time, "text": line.text})
            else:
                print(format_local_time(line.time), line.text, flush=True)


def download_report(
    job: _JobArgument,
    file: Annotated[Path, Argument(help="The file to write.")],
    as_csv: Annotated[
        bool, Option("--csv", help="Download the CSV file of an evaluation instead.")
    ] = False,
) -> None:
    """Download the HTML report of a search or an evaluation."""
    validate_report_path(file)
    with rangeline.Client() as client:
        write_report(client.jobs.csv(job) if as_csv else client.jobs.report(job), file)


def cancel_job(job: _JobArgument, as_json: JsonOption = False) -> None:
    """Cancel a queued or running job."""
    with rangeline.Client() as client:
        record = client.jobs.cancel(job)
    if as_json:
        print_job(record, as_json)
    else:
        print(f"Cancelled job {record.id}.")


def _format_job_row(job: Job) -> list[str]:
    return [job.id, job.kind, job.state, _format_age(job), get_job_model(job), format_progress(job)]


def _format_age(job: Job) -> str:
    """Return the time since `job` was submitted in its largest unit, such as `3h`."""
    seconds = max((datetime.now(UTC) - job.submit_time).total_seconds(), 0)
    units = ((86400, "d"), (3600, "h"), (60, "m"))
    unit_s, symbol = next((unit for unit in units if seconds >= unit[0]), (1, "s"))
    return f"{seconds // unit_s:.0f}{symbol}"
