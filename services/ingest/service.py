"""Assembles the ingest service."""

from contextlib import suppress

from rangeline.protos.v1 import ingest_pb2
from rangeline.services.ingest.admission import AdmissionController
from rangeline.services.ingest.servicer import IngestServicer
from rangeline.services.runtime.handlers import Api
from rangeline.services.runtime.metrics import set_backlogs
from rangeline.services.runtime.redis_client import connect_async_redis
from rangeline.services.runtime.server import Service
from rangeline.services.streams import QueueRegistry
from rangeline.shared.errors import RangelineError
from rangeline.shared.settings import Settings


def build_service(settings: Settings) -> Service:
    redis = connect_async_redis(settings)
    admission, queues = AdmissionController(redis, settings), QueueRegistry(redis)

    async def check_readiness() -> None:
        with suppress(RangelineError):  # the probe reports an outage
            set_backlogs(await queues.get_backlogs())
        await admission.check_readiness()

    api = Api(
        ingest_pb2.DESCRIPTOR.services_by_name["Ingest"],
        IngestServicer(admission),
        operator_methods={"ListDeadLetters", "ResubmitDeadLetter"},
        unparsed_methods={"SubmitStream"},
    )
    return Service(apis=[api], check_readiness=check_readiness)
