"""Assembly of the inference service."""

import asyncio

from grpc_health.v1.health import aio as grpc_health

from rangeline.protos.open_inference import protocol_pb2
from rangeline.protos.v1 import inference_pb2, models_pb2
from rangeline.services.inference.model_cache import ModelCache
from rangeline.services.inference.models_servicer import ModelsServicer
from rangeline.services.inference.open_protocol import OpenProtocolServicer
from rangeline.services.inference.servicer import InferenceServicer
from rangeline.services.inference.stream_processor import StreamProcessor
from rangeline.services.runtime.handlers import Api
from rangeline.services.runtime.redis_client import connect_async_redis
from rangeline.services.runtime.server import Service
from rangeline.services.streams import ResultReader
from rangeline.shared.models.recognizer import require_provider
from rangeline.shared.settings import Settings


def build_service(settings: Settings) -> Service:
    """Return the gRPC APIs, readiness check and stream processing of an inference replica."""
    require_provider(settings.provider)
    redis = connect_async_redis(settings)
    model_cache, result_reader = ModelCache(settings), ResultReader(redis, settings)
    stream_processor = StreamProcessor(redis, model_cache, result_reader, settings)
    inference = inference_pb2.DESCRIPTOR.services_by_name["Inference"]
    models = models_pb2.DESCRIPTOR.services_by_name["Models"]
    open_protocol = protocol_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
    health = grpc_health.HealthServicer()

    async def check_readiness() -> None:
        await stream_processor.check_redis()
        await model_cache.health.check_readiness()

    async def run_background_tasks(stopping: asyncio.Event) -> None:
        async with asyncio.TaskGroup() as tasks:
            verification = tasks.create_task(model_cache.health.log_damaged_models())
            await stream_processor.process_queues(stopping)
            verification.cancel()

    return Service(
        apis=[
            Api(
                inference,
                InferenceServicer(model_cache, result_reader),
                unparsed_methods={"RecognizeStream"},
            ),
            Api(
                models,
                ModelsServicer(model_cache.store),
                operator_methods={"DownloadModel", "PromoteModel"},
            ),
            Api(
                open_protocol,
                OpenProtocolServicer(model_cache, health),
                unauthenticated_methods={"ServerLive", "ServerReady"},
                unparsed_methods={"ModelInfer"},
            ),
        ],
        health=health,
        check_readiness=check_readiness,
        run_background_tasks=run_background_tasks,
    )
