"""Runs one gRPC service, with health checks, reflection, metrics and graceful shutdown."""

import asyncio
import contextlib
import gc
import logging
import signal
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final

import grpc
from grpc_health.v1 import health as grpc_health
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2
from prometheus_client import Gauge

from rangeline.services.api import metric_names
from rangeline.services.api.status_codes import MAX_MESSAGE_BYTES
from rangeline.services.runtime.auth import TokenAuthorizer
from rangeline.services.runtime.handlers import Api, Context, HandlerFactory, to_public_error
from rangeline.services.runtime.metrics import start_metrics_server
from rangeline.shared import allocator
from rangeline.shared.errors import (
    ConflictError,
    InvalidInputError,
    NotFoundError,
    RangelineError,
    UnavailableError,
)
from rangeline.shared.settings import ServiceName, Settings

NOT_READY_REASON_KEY: Final = "rangeline-reason-bin"
"""Trailing metadata of a health check: why the service is not ready, in UTF-8."""

_CHECK_INTERVAL_S: Final = 0.5
_CHECK_TIMEOUT_S: Final = 2.0
_MAX_REASON_LENGTH: Final = 1000
_SHUTDOWN_GRACE_S: Final = 20.0
_TRIM_INTERVAL_S: Final = 10.0
_OPTIONS: Final = (
    ("grpc.so_reuseport", 0),  # otherwise a second server silently shares the port
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),  # clients ping to detect a hang
    ("grpc.keepalive_time_ms", 60_000),
    # On a slow link, a ping's acknowledgement is queued behind the client's data.
    ("grpc.keepalive_timeout_ms", 120_000),
    ("grpc.http2.ping_timeout_ms", 120_000),
    # A fixed flow-control window for calls without a pending read. Probing would raise it until
    # whole messages were buffered. A pending read opens the window by another 1 MiB.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 1 << 19),
    ("grpc.http2.max_frame_size", 1 << 20),
    # Calls that the event loop has not reached. gRPC would queue thousands, until all expired.
    ("grpc.server.max_pending_requests", 384),
    ("grpc.server.max_pending_requests_hard_limit", 448),
)

_log = logging.getLogger(__name__)
_READY = Gauge(metric_names.READY, "1 while the service is ready.")


async def _check_nothing() -> None:
    """Succeed, as the readiness check of a service without dependencies."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Service:
    """The gRPC APIs, readiness check and background task of one server process."""

    apis: Sequence[Api]
    check_readiness: Callable[[], Awaitable[None]] = _check_nothing
    """Raises if the service is not ready. It is called twice a second."""
    run_background_tasks: Callable[[asyncio.Event], Coroutine[Any, Any, object]] = (
        asyncio.Event.wait
    )
    """Runs concurrently with the server until the event is set. If it fails, the process exits."""
    health: grpc_health.aio.HealthServicer = field(default_factory=grpc_health.aio.HealthServicer)
    """The server updates this with the result of each readiness check."""


async def run_server(
    name: ServiceName, build: Callable[[Settings], Service], settings: Settings
) -> None:
    """Serve the service that `build` returns until SIGTERM or SIGINT, then drain unary calls."""
    allocator.reuse_freed_memory()
    handlers, service = HandlerFactory(TokenAuthorizer(settings)), build(settings)
    stop_event = asyncio.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop_event.set)

    server = grpc.aio.server(options=_OPTIONS)
    service_names = [api.descriptor.full_name for api in service.apis]
    readiness = _ReadinessServicer(service, service_names)
    health_pb2_grpc.add_HealthServicer_to_server(readiness, server)
    reflection_api = Api(
        reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"],
        reflection.aio.ReflectionServicer(
            [*service_names, grpc_health.SERVICE_NAME, reflection.SERVICE_NAME]
        ),
    )
    server.add_generic_rpc_handlers(
        [handlers.build_service_handler(api) for api in (*service.apis, reflection_api)]
    )
    _bind_port(server, settings.get_address(name), settings)
    start_metrics_server(settings.host, settings.get_metrics_port(name))

    if isinstance(error := await readiness.update_status(), ConflictError | InvalidInputError):
        raise error  # configuration errors are not retryable
    await server.start()
    gc.freeze()  # otherwise each full collection blocks calls while it traverses all imports
    _trim_heap_periodically()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(service.run_background_tasks(stop_event))
        while not stop_event.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop_event.wait(), _CHECK_INTERVAL_S)
            await readiness.update_status()
        await service.health.enter_graceful_shutdown()
        tasks.create_task(server.stop(_SHUTDOWN_GRACE_S))
        # Only unary calls are drained. Streams have no time limit, and resume on another replica.
        await asyncio.sleep(0.1)
        while handlers.open_counts["calls"]:  # noqa: ASYNC110 - polls only at shutdown
            await asyncio.sleep(0.02)
        await server.stop(0.1)


def _trim_heap_periodically() -> None:
    """Trim the heap until the event loop ends, so that a burst does not leave the process large."""
    allocator.trim_heap()
    asyncio.get_running_loop().call_later(_TRIM_INTERVAL_S, _trim_heap_periodically)


class _ReadinessServicer(health_pb2_grpc.HealthServicer):  # type: ignore[misc]  # it is untyped
    """Runs the service's check, and serves gRPC's health calls with its result."""

    def __init__(self, service: Service, service_names: Sequence[str]) -> None:
        self._service = service
        self._service_names = ["", *service_names]
        self._reason: str | None = None
        self._is_ready: bool | None = None

    async def Watch(self, request: health_pb2.HealthCheckRequest, context: Context) -> None:
        await self._service.health.Watch(request, context)

    async def Check(self, request: health_pb2.HealthCheckRequest, context: Context) -> Any:
        if self._reason is not None:
            reason = self._reason[:_MAX_REASON_LENGTH].encode(errors="replace")
            context.set_trailing_metadata(((NOT_READY_REASON_KEY, reason),))
        return await self._service.health.Check(request, context)

    async def update_status(self) -> RangelineError | None:
        """Check the service and publish the result. Return the error if it is not ready."""
        error = await self._run_check()
        reason = None if error is None else str(error)
        if reason is None and self._reason is not None:
            # A warning, so that the default log level shows when an outage ended.
            _log.warning("ready", extra={"previous_reason": self._reason})
        elif reason != self._reason:
            _log.warning("not ready", extra={"reason": reason})
        self._reason = reason
        if (is_ready := error is None) != self._is_ready:
            self._is_ready = is_ready
            _READY.set(is_ready)
            states = health_pb2.HealthCheckResponse
            status = states.SERVING if is_ready else states.NOT_SERVING
            for name in self._service_names:
                await self._service.health.set(name, status)
        return error

    async def _run_check(self) -> RangelineError | None:
        try:
            await asyncio.wait_for(self._service.check_readiness(), _CHECK_TIMEOUT_S)
        except TimeoutError:
            return UnavailableError(
                f"the readiness check timed out after {_CHECK_TIMEOUT_S:g} s. "
                "Check that Redis is responding."
            )
        except Exception as error:
            return to_public_error(error)
        return None


def _bind_port(server: grpc.aio.Server, address: str, settings: Settings) -> None:
    """Bind `server` to `address`, with TLS if `settings` name a certificate and a key."""
    try:
        if settings.tls_certificate and settings.tls_key:
            key_pair = (
                Path(settings.tls_key).read_bytes(),
                Path(settings.tls_certificate).read_bytes(),
            )
            server.add_secure_port(address, grpc.ssl_server_credentials([key_pair]))
        elif settings.tls_certificate or settings.tls_key:
            raise InvalidInputError("set both RANGELINE_TLS_CERTIFICATE and RANGELINE_TLS_KEY.")
        else:
            server.add_insecure_port(address)
    except OSError as error:
        raise NotFoundError(f"{error.filename} cannot be read ({error.strerror}).") from None
    except RuntimeError:
        tls_cause = ", or the TLS files are not a PEM pair" if settings.tls_key else ""
        raise ConflictError(
            f"cannot listen on {address}: the port is taken{tls_cause}. "
            "Stop what is using it, or set RANGELINE_PORT."
        ) from None
