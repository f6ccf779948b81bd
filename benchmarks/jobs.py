"""A worker's resource growth over many jobs, and its reaction times. Uses simulated chips.

PYTHONPATH=tests python benchmarks/jobs.py [--jobs 500] [--idle-s 180]
"""

import argparse
import tempfile
import time
from pathlib import Path

from rangeline.training.simulator import write_simulated_set
from support.harness import create_client, create_settings, run_local_redis, run_service, wait_until
from support.jobs import (
    get_job_process,
    has_exited,
    measure_resource_usage,
    run_job_worker,
    scrape_job_metric,
)

ENDLESS_RECIPE = {"epochs": 1_000_000}
MAX_JOBS = 50


def measure_resource_growth(settings, jobs, data, job_count):
    with run_service("jobs", settings) as server, run_job_worker(settings) as worker:
        jobs.wait(jobs.train("rlat", data=data, name="small", recipe={"epochs": 1}).id)
        for number in range(1, job_count + 1):
            jobs.wait(jobs.evaluate("small", data=data).id)
            if number % 100 == 0 or number in (MAX_JOBS, job_count):
                wait_until(
                    lambda: not scrape_job_metric(settings, "worker")["rangeline_worker_busy",]
                )
                usage = measure_resource_usage(settings, {"jobs": server, "worker": worker})
                print(f"after {number} jobs: {usage}", flush=True)


def measure_reaction_times(settings, jobs, data, idle_s):
    with run_service("jobs", settings), run_job_worker(settings) as first:
        time.sleep(idle_s)
        job = jobs.train("rlat", data=data, name="long", recipe=ENDLESS_RECIPE).id
        record = wait_until(lambda: (record := jobs.show(job)).start_time and record)
        waited_s = (record.start_time - record.submit_time).total_seconds()
        print(f"start after {idle_s} s idle: {waited_s:.2f} s", flush=True)
        wait_until(lambda: jobs.show(job).curve, 600)
        time_action(
            "retry, child killed",
            get_job_process(first).kill,
            create_attempt_condition(jobs, job, 2),
        )
        with run_job_worker(settings) as second:
            time_action("retry, worker killed", first.kill, create_attempt_condition(jobs, job, 3))
            child = get_job_process(second)
            time_action("cancel", lambda: jobs.cancel(job), lambda: has_exited(child.pid))
            jobs.train("rlat", data=data, name="long", recipe=ENDLESS_RECIPE)
            wait_until(lambda: jobs.list("running"))
            time_action(
                "stop of a busy worker", second.terminate, lambda: second.poll() is not None
            )


def create_attempt_condition(jobs, job, attempt_count):
    return lambda: jobs.show(job, with_curve=False).attempts == attempt_count


def time_action(description, action, condition):
    """Print the time from calling `action` until `condition` holds."""
    started_s = time.monotonic()
    action()
    wait_until(condition)
    print(f"{description}: {time.monotonic() - started_s:.2f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=500)
    parser.add_argument("--idle-s", type=int, default=180)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        settings, data = (
            create_settings(home, max_jobs=MAX_JOBS, job_niceness=0),
            Path(home) / "chips",
        )
        write_simulated_set(data, chips_per_vehicle=3, depression_deg=17, seed=0)
        with run_local_redis(settings), create_client(settings) as client:
            if options.jobs:
                measure_resource_growth(settings, client.jobs, data, options.jobs)
            measure_reaction_times(settings, client.jobs, data, options.idle_s)
