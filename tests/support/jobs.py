"""Job workers and their metrics, for tests and benchmarks."""

from contextlib import contextmanager

import psutil

from rangeline.services.jobs.worker_registry import list_live_workers
from rangeline.services.runtime.redis_client import connect_redis
from support.harness import RANGELINE, run_process, scrape_samples, wait_until


@contextmanager
def run_job_worker(settings):
    """Run `rangeline worker`, and yield its process once it has registered."""
    with run_process([*RANGELINE, "worker"], settings) as child, connect_redis(settings) as redis:
        wait_until(lambda: child.pid in [process.pid for process in list_live_workers(redis)])
        yield child


def get_job_process(worker):
    """Wait until `worker` has forked a child, and return that child."""
    return wait_until(lambda: psutil.Process(worker.pid).children())[0]


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def scrape_job_metric(settings, name):
    """Return all samples of process `name`, keyed by (metric name, label values in label order)."""
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for sample in scrape_samples(settings, name)
    }


def measure_resource_usage(settings, processes):
    """Return the resource counts and memory sizes that must not grow with the job count."""
    with connect_redis(settings) as redis:
        key_count = redis.dbsize()
    return {
        "series": sum(len(scrape_job_metric(settings, name)) for name in ("jobs", "worker")),
        "open files": psutil.Process(processes["worker"].pid).num_fds(),
        "Redis keys": key_count,
    } | {
        f"{name} MiB": round(psutil.Process(process.pid).memory_info().rss / 2**20, 1)
        for name, process in processes.items()
    }
