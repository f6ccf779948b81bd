"""Job metrics. No value is stored in a job's child process, which would lose it on exit."""

import math
import mmap
from collections.abc import Iterator
from itertools import accumulate, product
from typing import Final, get_args, override

import redis
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from rangeline.services.api import metric_names
from rangeline.services.api.job_records import JobKind
from rangeline.services.jobs.store import TERMINAL_STATES, JobStore
from rangeline.services.jobs.transaction import WAIT_BUCKETS_S
from rangeline.training.requests import Progress
from rangeline.training.search.records import TrialEndState


class QueueMetrics(Collector):
    """Reads Redis at each scrape, so every replica of the service exports the same values."""

    def __init__(self, job_store: JobStore) -> None:
        self._job_store = job_store

    @override
    def collect(self) -> Iterator[Metric]:
        try:
            job_counts, counters = self._job_store.count_jobs(), self._job_store.read_counters()
        except redis.RedisError:
            return  # omit the series, since zeros would be wrong values

        def get_counter(name: str) -> float:
            return counters.get(name, 0.0)

        jobs = GaugeMetricFamily(metric_names.JOBS, "Stored jobs.", labels=["state"])
        for state, count in job_counts.items():
            jobs.add_metric([state], count)
        finished = CounterMetricFamily(
            metric_names.JOBS_FINISHED, "Jobs that have ended.", labels=["kind", "state"]
        )
        for kind, state in product(get_args(JobKind), TERMINAL_STATES):
            finished.add_metric([kind, state], get_counter(f"finished:{kind}:{state}"))
        trials = CounterMetricFamily(
            metric_names.TRIALS, "Finished trials of search jobs.", labels=["state"]
        )
        for state in get_args(TrialEndState):
            trials.add_metric([state], get_counter(f"trials:{state}"))
        cumulative_counts = accumulate(get_counter(f"waited:{bound}") for bound in WAIT_BUCKETS_S)
        waits = HistogramMetricFamily(
            metric_names.JOB_WAIT,
            "Time from a job's submission to its first start.",
            buckets=list(zip(map(floatToGoString, WAIT_BUCKETS_S), cumulative_counts, strict=True)),
            sum_value=get_counter("waited"),
        )
        yield from (jobs, finished, trials, waits)


_WORKER_GAUGES: Final = {
    metric_names.WORKER_BUSY: "1 while the worker is running a task.",
    metric_names.TRAINING_PROGRESS: "The completed fraction of the current stage.",
    metric_names.TRAINING_LOSS: "The latest training loss, or NaN.",
    metric_names.TRAINING_VALIDATION_ACCURACY: "The latest validation accuracy, or NaN.",
}


class WorkerMetrics(Collector):
    """Gauges in anonymous shared memory, which forked children write and the worker exports."""

    def __init__(self) -> None:
        self._values = memoryview(mmap.mmap(-1, 8 * len(_WORKER_GAUGES))).cast("d")
        self.reset_gauges(is_busy=False)

    def reset_gauges(self, *, is_busy: bool) -> None:
        self._set_gauges(float(is_busy), 0.0, math.nan, math.nan)

    def record_progress(self, progress: Progress) -> None:
        completed_fraction = progress.step / progress.steps if progress.steps else None
        self._set_gauges(None, completed_fraction, progress.loss, progress.validation_accuracy)

    @override
    def collect(self) -> Iterator[Metric]:
        for (name, description), value in zip(_WORKER_GAUGES.items(), self._values, strict=True):
            yield GaugeMetricFamily(name, description, value)

    def _set_gauges(self, *values: float | None) -> None:
        """Set the gauges in the order of `_WORKER_GAUGES`. None leaves a gauge unchanged."""
        for index, value in enumerate(values):
            if value is not None:
                self._values[index] = value


WORKER_METRICS: Final = WorkerMetrics()
