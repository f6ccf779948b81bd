"""The Prometheus endpoint of a process, and the metrics that ingest and inference share."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import cast, override
from wsgiref.types import StartResponse, WSGIEnvironment

import prometheus_client
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from rangeline.services.api import metric_names
from rangeline.shared.errors import ConflictError


class GaugeSet(Collector):
    """A labelled gauge whose series are replaced atomically, so no scrape sees a partial set."""

    def __init__(self, name: str, documentation: str, label_names: Sequence[str]) -> None:
        self._name, self._documentation, self._label_names = name, documentation, label_names
        self._series: Mapping[tuple[str, ...], float] = {}
        prometheus_client.REGISTRY.register(self)

    def replace_series(self, series: Mapping[tuple[str, ...], float]) -> None:
        """Export only `series`, which maps label values to the gauge's value."""
        self._series = series

    @override
    def collect(self) -> Iterator[GaugeMetricFamily]:
        family = GaugeMetricFamily(self._name, self._documentation, labels=self._label_names)
        for label_values, value in self._series.items():
            family.add_metric(label_values, value)
        yield family


_BACKLOG = GaugeSet(metric_names.BACKLOG_FRAMES, "Accepted frames without a result.", ["model"])
_BACKLOG_AGE = GaugeSet(
    metric_names.BACKLOG_AGE, "Age of the oldest frame without a result.", ["model"]
)
STAGE_SECONDS = prometheus_client.Histogram(
    metric_names.STAGE_DURATION,
    "Time that a batch of frames spends in one stage.",
    ["stage"],
    buckets=metric_names.LATENCY_BUCKETS_S,
)


def set_backlogs(backlogs: Mapping[str, tuple[int, float]]) -> None:
    """Export `backlogs`: each model version's queue length, and its oldest frame's age in seconds.

    Both ingest and inference export them, so that they remain visible while either is down.
    """
    _BACKLOG.replace_series({(ref,): length for ref, (length, _) in backlogs.items()})
    _BACKLOG_AGE.replace_series({(ref,): age_s for ref, (_, age_s) in backlogs.items()})


def start_metrics_server(host: str, port: int) -> None:
    """Serve /metrics on a daemon thread. Raises `ConflictError` if `port` cannot be bound."""
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    try:
        server, _ = prometheus_client.start_http_server(port, addr=host)
    except OSError as error:
        raise ConflictError(
            f"cannot serve metrics on port {port} ({error.strerror}). "
            "Stop what is using it, or set RANGELINE_PORT."
        ) from None
    metrics_app = prometheus_client.make_wsgi_app()

    def route_request(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if environ["PATH_INFO"] == "/metrics":
            return cast("Iterable[bytes]", metrics_app(environ, start_response))
        start_response("404 Not Found", [("Content-Type", "text/plain")])
        return [b"Not found. Metrics are at /metrics.\n"]

    server.set_app(route_request)
