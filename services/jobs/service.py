"""The gRPC service that submits, queries and cancels jobs."""

import asyncio
from contextlib import suppress
from typing import Final

import redis
from prometheus_client import REGISTRY

from rangeline.protos.v1 import jobs_pb2 as pb
from rangeline.services.api.conversions import convert_to_message, convert_to_record
from rangeline.services.api.job_records import RequestEnvelope
from rangeline.services.jobs.admission import resolve_request
from rangeline.services.jobs.metrics import QueueMetrics
from rangeline.services.jobs.store import STATES, JobStore
from rangeline.services.runtime.handlers import Api, Context
from rangeline.services.runtime.redis_probe import probe_redis
from rangeline.services.runtime.server import Service
from rangeline.shared.errors import InvalidInputError, NotFoundError, suggest_choice
from rangeline.shared.settings import Settings

MAX_REQUEST_BYTES: Final = 1 << 16
MAX_LIST_LIMIT: Final = 1000
_DEFAULT_LIST_LIMIT: Final = 50
_RECOVERY_INTERVAL_S: Final = 2.0


class JobsServicer:
    def __init__(self, job_store: JobStore, settings: Settings) -> None:
        self._job_store, self._settings = job_store, settings

    async def SubmitJob(
        self, request: pb.SubmitJobRequest, context: Context
    ) -> pb.SubmitJobResponse:
        if request.ByteSize() > MAX_REQUEST_BYTES:
            raise InvalidInputError(
                f"the job request has {request.ByteSize():,} bytes, and the limit is "
                f"{MAX_REQUEST_BYTES:,} bytes."
            )
        job_request = convert_to_record(request, RequestEnvelope).request
        resolved_request = await asyncio.to_thread(resolve_request, job_request, self._settings)
        job = await asyncio.to_thread(self._job_store.submit_job, resolved_request)
        return convert_to_message({"job": job}, pb.SubmitJobResponse)

    async def GetJob(self, request: pb.GetJobRequest, context: Context) -> pb.GetJobResponse:
        job = await asyncio.to_thread(
            self._job_store.get_job, request.id, with_curve=request.with_curve
        )
        return convert_to_message({"job": job}, pb.GetJobResponse)

    async def ListJobs(self, request: pb.ListJobsRequest, context: Context) -> pb.ListJobsResponse:
        if not (states := [state for state in STATES if request.state in (state, "")]):
            hint = suggest_choice(request.state[:40], STATES)
            raise InvalidInputError(f"state={request.state!r:.40} is not a job state. {hint}")
        if request.limit > MAX_LIST_LIMIT:
            raise InvalidInputError(
                f"`limit` must be at most {MAX_LIST_LIMIT:,}, not {request.limit:,}."
            )
        jobs = await asyncio.to_thread(
            self._job_store.list_jobs, states, request.limit or _DEFAULT_LIST_LIMIT
        )
        return await asyncio.to_thread(convert_to_message, {"jobs": jobs}, pb.ListJobsResponse)

    async def GetJobLog(
        self, request: pb.GetJobLogRequest, context: Context
    ) -> pb.GetJobLogResponse:
        # The state is read before the log, so `has_ended` implies that the log is complete.
        job = await asyncio.to_thread(self._job_store.get_job, request.id)
        lines = await asyncio.to_thread(self._job_store.read_log, job.id, request.after)
        return convert_to_message(
            {"lines": lines, "has_ended": job.has_ended}, pb.GetJobLogResponse
        )

    async def GetJobReport(
        self, request: pb.GetJobReportRequest, context: Context
    ) -> pb.GetJobReportResponse:
        job = await asyncio.to_thread(self._job_store.get_job, request.id)
        path = self._job_store.get_report_path(job.id)
        if job.state != "succeeded" or not path.exists():
            raise NotFoundError(
                f"job {job.id} has no report. Reports exist only for successful searches, and for "
                "successful evaluations that requested one."
            )
        return pb.GetJobReportResponse(html=await asyncio.to_thread(path.read_text, "utf-8"))

    async def GetJobCsv(
        self, request: pb.GetJobCsvRequest, context: Context
    ) -> pb.GetJobCsvResponse:
        job = await asyncio.to_thread(self._job_store.get_job, request.id)
        path = self._job_store.get_csv_path(job.id)
        if job.state != "succeeded" or not path.exists():
            raise NotFoundError(
                f"job {job.id} has no CSV file. One exists only for a successful evaluation that "
                "requested it."
            )
        # `read_text` would translate the line endings.
        return pb.GetJobCsvResponse(csv=(await asyncio.to_thread(path.read_bytes)).decode())

    async def CancelJob(
        self, request: pb.CancelJobRequest, context: Context
    ) -> pb.CancelJobResponse:
        job = await asyncio.to_thread(self._job_store.cancel_job, request.id)
        return convert_to_message({"job": job}, pb.CancelJobResponse)


def build_service(settings: Settings) -> Service:
    job_store = JobStore(settings)
    REGISTRY.register(QueueMetrics(job_store))

    async def check_readiness() -> None:
        await asyncio.to_thread(probe_redis, job_store.redis, settings)

    async def recover_leases(stop_event: asyncio.Event) -> None:
        """Recover expired leases periodically, in case no idle worker is running to do so."""
        while not stop_event.is_set():
            with suppress(redis.RedisError):
                await asyncio.to_thread(job_store.recover_expired_leases)
            with suppress(TimeoutError):
                await asyncio.wait_for(stop_event.wait(), _RECOVERY_INTERVAL_S)

    descriptor = pb.DESCRIPTOR.services_by_name["Jobs"]
    api = Api(
        descriptor, JobsServicer(job_store, settings), operator_methods=descriptor.methods_by_name
    )
    return Service(apis=[api], check_readiness=check_readiness, run_background_tasks=recover_leases)
