"""`rangeline up`, `serve`, `worker` and `status`."""

import time
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from rangeline.services.cli.options import JsonOption
from rangeline.services.cli.output.console import get_console, print_json, print_table
from rangeline.shared.settings import MAX_LOCAL_WORKERS, SERVICES, ServiceName, Settings

if TYPE_CHECKING:
    from rangeline.services.cli.launcher.status import ProcessStatus


def run_local_stack(
    prometheus: Annotated[
        bool,
        Option("--prometheus", help="Also run Prometheus, to store metrics and evaluate alerts."),
    ] = False,
    workers: Annotated[
        int,
        Option(
            min=1,
            max=MAX_LOCAL_WORKERS,
            metavar="N",
            help="Number of workers. Each runs one job at a time.",
        ),
    ] = 1,
) -> None:
    """Run Redis, the four services and a worker.

    A process that exits is restarted.
    """
    settings = _initialize_process("up")
    from rangeline.services.cli.launcher.stack import run_stack
    from rangeline.services.cli.launcher.status import check_processes

    with (
        suppress(KeyboardInterrupt),
        run_stack(settings, worker_count=workers, prometheus=prometheus) as stack,
    ):
        _print_statuses(check_processes(settings))
        if not find_spec("torch"):
            print("Without the `train` extra, the worker can neither train nor search.")
        print(f"Rangeline is up, with its data in {settings.home_directory}.")
        print("`rangeline top` shows its activity. Ctrl-C stops it.", flush=True)
        while True:
            time.sleep(0.2)
            stack.restart_exited_processes()


def run_service(
    service: Annotated[ServiceName, Argument(help=f"The service to run: {'|'.join(SERVICES)}.")],
) -> None:
    """Run one service in the foreground, as in a container."""
    settings = _initialize_process(service)
    import uvloop

    from rangeline.services.runtime import server
    from rangeline.services.runtime.ports import reserve_ports, wait_for_ports

    build_service = import_module(f"rangeline.services.{service}.service").build_service
    with reserve_ports(settings):
        ports = settings.get_grpc_port(service), settings.get_metrics_port(service)
        wait_for_ports([(settings.host, port) for port in ports])
        uvloop.run(server.run_server(service, build_service, settings))


def run_job_worker() -> None:
    """Run queued jobs, one at a time."""
    from rangeline.services.jobs.worker import run_worker
    from rangeline.services.runtime.ports import reserve_ports

    settings = _initialize_process("worker")
    with reserve_ports(settings):
        run_worker(settings)


def show_status(
    names: Annotated[
        list[str] | None,
        Argument(
            metavar="PROCESS",
            help="Check only these: redis, ingest, inference, jobs, cost, worker or prometheus.",
        ),
    ] = None,
    here: Annotated[bool, Option("--here", help="Count only the workers on this host.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Check the readiness of each process. Exit with 1 unless all are ready."""
    from rangeline.services.cli.launcher.status import check_processes

    statuses = check_processes(Settings.from_environment(), names or (), local_workers_only=here)
    if as_json:
        for status in statuses:
            print_json(status)
    else:
        _print_statuses(statuses)
    if not all(status.ready for status in statuses):
        raise Exit(1)


def _initialize_process(process: str) -> Settings:
    """Read the settings from the environment, and configure logging for `process`."""
    from rangeline.services.runtime.logging import start_logging

    settings = Settings.from_environment()
    start_logging(process, settings.log_level)
    return settings


def _print_statuses(statuses: list[ProcessStatus]) -> None:
    print_table(
        ["service", "ready", "address", "metrics", ">pid"],
        (
            [
                status.service,
                "yes" if status.ready else "NO",
                status.address,
                status.metrics_url,
                status.pid,
            ]
            for status in statuses
        ),
    )
    for problem in dict.fromkeys(status.problem for status in statuses if status.problem):
        names = ", ".join(status.service for status in statuses if status.problem == problem)
        get_console().print(f"{names}: {problem}")
