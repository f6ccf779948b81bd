"""`Client.jobs`: the client of the jobs service."""

import itertools
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Final

import msgspec

from rangeline.protos.v1 import jobs_pb2 as pb
from rangeline.protos.v1.jobs_pb2_grpc import JobsStub
from rangeline.services.api.conversions import convert_to_message, convert_to_record
from rangeline.services.api.job_records import Job, JobState, LogLine, to_request_fields
from rangeline.services.api.status_codes import MAX_MESSAGE_BYTES
from rangeline.services.client.connection import LOGGER, LONG_WAIT_S, Connection
from rangeline.shared.errors import ConflictError
from rangeline.shared.schema import to_record
from rangeline.training.requests import (
    AdaptationRequest,
    CalibrationRequest,
    EvaluationRequest,
    FinetuningRequest,
    Request,
    SearchRequest,
    TrainingRequest,
)

_GET_JOB_REPORT: Final = pb.DESCRIPTOR.services_by_name["Jobs"].methods_by_name["GetJobReport"]
_GET_JOB_CSV: Final = pb.DESCRIPTOR.services_by_name["Jobs"].methods_by_name["GetJobCsv"]
_POLL_INTERVAL_S: Final = 0.25
_RECIPE_SHORTCUTS: Final = ("epochs", "seed")

type _PathLike = str | os.PathLike[str]


class JobsClient:
    """The `options` of a job are the fields of its request in `rangeline.training.requests`.

    A training or search also accepts `epochs` and `seed`, which override `recipe`. A `job`
    parameter is a job id.
    """

    def __init__(self, connection: Connection) -> None:
        self._call, self._call_bulk = connection.call, connection.call_bulk
        self._stub = JobsStub(connection.channel)

    def train(self, architecture: str, *, data: _PathLike, name: str, **options: Any) -> Job:
        """Submit a training job. `recipe`, such as {"epochs": 5}, overrides the default recipe."""
        fields = options | {"architecture": architecture, "name": name}
        return self.submit(_build_request(TrainingRequest, data, fields))

    def evaluate(self, model: str, *, data: _PathLike, **options: Any) -> Job:
        """Submit an evaluation job. Its metrics are stored in the job's `result`."""
        return self.submit(_build_request(EvaluationRequest, data, options | {"model": model}))

    def search(self, architecture: str, *, data: _PathLike, name: str, **options: Any) -> Job:
        """Submit a search job, with options such as `trials=20` and `budget={"energy_mj": 0.5}`."""
        fields = options | {"architecture": architecture, "name": name}
        if isinstance(preset := fields.get("accelerator"), str):
            fields["accelerator"] = {"base": preset}
        return self.submit(_build_request(SearchRequest, data, fields))

    def calibrate(self, model: str, *, data: _PathLike, **options: Any) -> Job:
        """Submit a calibration on labelled chips, with options such as `false_rejection_rate`."""
        return self.submit(_build_request(CalibrationRequest, data, options | {"model": model}))

    def finetune(self, model: str, *, data: _PathLike, **options: Any) -> Job:
        """Submit a fine-tuning on labelled chips. `name` defaults to that of `model`."""
        return self.submit(_build_request(FinetuningRequest, data, options | {"model": model}))

    def adapt(self, model: str, *, data: _PathLike, **options: Any) -> Job:
        """Submit an adaptation to unlabelled chips. `name` defaults to that of `model`."""
        return self.submit(_build_request(AdaptationRequest, data, options | {"model": model}))

    def submit(self, request: Request) -> Job:
        """Queue `request` as a new job, and return its record."""
        message = convert_to_message(to_request_fields(request), pb.SubmitJobRequest)
        return convert_to_record(
            self._call(self._stub.SubmitJob, message, is_idempotent=False).job, Job
        )

    def show(self, job: str, *, with_curve: bool = True) -> Job:
        """Return the job's current record."""
        request = pb.GetJobRequest(id=job, with_curve=with_curve)
        return convert_to_record(self._call(self._stub.GetJob, request).job, Job)

    def follow(self, job: str) -> Iterator[Job]:
        """Yield the job's record at each poll until it ends. The last record has the curve."""
        for _ in self._poll_job(job):
            if (record := self.show(job, with_curve=False)).has_ended:
                break
            yield record
        yield self.show(job)

    def wait(self, job: str) -> Job:
        """Block until the job ends, and return its record. Raise unless it succeeded."""
        [record] = (record for record in self.follow(job) if record.has_ended)
        if record.state != "succeeded":
            raise ConflictError(f"job {record.id} {record.state}: {record.error or 'by request.'}")
        return record

    def logs(self, job: str, *, follow: bool = False) -> Iterator[LogLine]:
        """Yield the job's log lines. With `follow`, continue until the job ends."""
        request = pb.GetJobLogRequest(id=job)
        for _ in self._poll_job(job):
            response = self._call(self._stub.GetJobLog, request)
            for line in response.lines:
                request.after = line.cursor
                yield convert_to_record(line, LogLine)
            if response.has_ended or not follow:
                return

    def report(self, job: str) -> str:
        """Return the HTML report of a search, or of an evaluation with `report=True`."""
        request = pb.GetJobReportRequest(id=job)
        return str(self._call_bulk(_GET_JOB_REPORT, request, MAX_MESSAGE_BYTES).html)

    def csv(self, job: str) -> str:
        """Return each chip's result, as CSV, from an evaluation with `csv=True`."""
        request = pb.GetJobCsvRequest(id=job)
        return str(self._call_bulk(_GET_JOB_CSV, request, MAX_MESSAGE_BYTES).csv)

    def cancel(self, job: str) -> Job:
        """Cancel a queued or running job, and return its record. Idempotent."""
        return convert_to_record(
            self._call(self._stub.CancelJob, pb.CancelJobRequest(id=job)).job, Job
        )

    def list(self, state: JobState | None = None, *, limit: int = 50) -> list[Job]:
        """Return up to `limit` jobs, newest first, optionally only those in `state`."""
        request = convert_to_message({"state": state, "limit": limit}, pb.ListJobsRequest)
        return [
            convert_to_record(job, Job) for job in self._call(self._stub.ListJobs, request).jobs
        ]

    def _poll_job(self, job: str) -> Iterator[None]:
        """Yield once per poll interval. Log a warning if the job is queued after `LONG_WAIT_S`."""
        for poll_count in itertools.count():
            yield
            time.sleep(_POLL_INTERVAL_S)
            if poll_count == LONG_WAIT_S // _POLL_INTERVAL_S and self.show(job).state == "queued":
                running_ids = ", ".join(record.id for record in self.list("running"))
                reason = (
                    f"the workers are busy with {running_ids}"
                    if running_ids
                    else "no worker has claimed it"
                )
                LOGGER.warning(
                    "Job %s is still queued: %s. `rangeline worker` adds one.", job, reason
                )


def _build_request[R: Request](
    request_type: type[R], data: _PathLike, fields: Mapping[str, Any]
) -> R:
    """Build a `request_type` from the non-None `fields` and the absolute path of `data`."""
    values = {name: value for name, value in fields.items() if value is not None}
    shortcut_keys = _RECIPE_SHORTCUTS if issubclass(request_type, TrainingRequest) else ()
    if shortcuts := {key: values.pop(key) for key in shortcut_keys if key in values}:
        values["recipe"] = {**values.get("recipe", {}), **shortcuts}
    return to_record(
        msgspec.to_builtins(values) | {"data": str(Path(data).absolute())}, request_type
    )
