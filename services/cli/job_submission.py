"""The implementation of `--queue` and `--follow`."""

from pathlib import Path
from typing import TYPE_CHECKING

import rangeline
from rangeline.services.cli.output.jobs import print_job
from rangeline.services.cli.output.progress import open_progress_bar
from rangeline.services.cli.request_files import write_report

if TYPE_CHECKING:
    from rangeline.services.api.job_records import Job
    from rangeline.training.requests import Request


def queue_job(
    request: Request,
    *,
    follow: bool,
    as_json: bool,
    report_path: Path | None = None,
    csv_path: Path | None = None,
) -> None:
    """Submit `request`. With `follow` or an output path, also wait for the job to succeed."""
    with rangeline.Client() as client:
        job = client.jobs.submit(request)
        if as_json:
            print_job(job, as_json)
        else:
            print(f"Queued job {job.id}. To follow it: rangeline jobs show {job.id} -f", flush=True)
        if follow or report_path or csv_path:
            final_record = follow_job(client, job.id)
            if follow:
                print_job(final_record, as_json)
            client.jobs.wait(job.id)  # raises unless it succeeded
        if report_path:
            write_report(client.jobs.report(job.id), report_path)
        if csv_path:
            write_report(client.jobs.csv(job.id), csv_path)


def follow_job(client: rangeline.Client, job_id: str) -> Job:
    """Display the job's progress until it ends, and return its final record."""
    with open_progress_bar() as on_progress:
        for record in client.jobs.follow(job_id):
            if record.progress and not record.has_ended:
                on_progress(record.progress)
    return record
