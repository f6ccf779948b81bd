"""`rangeline plan`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from rangeline.services.cli.options import JsonOption
from rangeline.services.cli.output.console import (
    format_number,
    get_console,
    print_json,
    print_table,
)
from rangeline.shared.errors import ConflictError, prefix_errors
from rangeline.shared.settings import Settings

if TYPE_CHECKING:
    from rangeline.costmodel.placement import Plan


def plan_workload(
    file: Annotated[
        Path,
        Argument(
            metavar="WORKLOAD",
            help="A TOML file of models, frame rates, latency targets and devices.",
        ),
    ],
    as_json: JsonOption = False,
) -> None:
    """Assign models to accelerators, and count the devices.

    The workload has one table per model:

    \b
      [[streams]]
      model = "sarnet"     # a stored model, an architecture or an .onnx file
      frames_per_s = 1500
      latency_ms = 5       # 99th percentile, including queueing

    The default devices are Coral Edge TPUs. To use others:

    \b
      [[devices]]
      accelerator = "cpu.toml"   # a preset, or a file from `measure-cpu`
      count = 4                  # omit for an unlimited number
    """
    from rangeline.costmodel.placement import read_workload
    from rangeline.costmodel.queries import Attachments
    from rangeline.services.cost.estimator import CostEstimator

    workload = read_workload(file)
    with prefix_errors(file):
        attachments = Attachments.from_workload(workload, file.parent)
        result = CostEstimator(Settings.from_environment()).plan_workload(workload, attachments)
    if as_json:
        print_json(result)
    else:
        _print_plan(result)
    if not result.feasible:
        reasons = [violation.message for violation in result.shortfalls]
        if fraction := result.feasible_rate_share:
            reasons.append(f"Alternatively, reduce every frame rate to {fraction:.0%}.")
        if factor := result.feasible_latency_factor:
            reasons.append(f"Alternatively, multiply every latency_ms by {factor:g}.")
        summary = "is infeasible" if result.optimal else "has no feasible plan among those searched"
        raise ConflictError("\n".join([f"{file} {summary}.", *reasons]))


def _print_plan(result: Plan) -> None:
    console = get_console()
    heading = "Required" if result.feasible else "Nearest feasible plan"
    devices = f"{result.devices} device{'s' * (result.devices > 1)}"
    console.print(f"{heading}: {devices}, {format_number(result.watts)} W.")
    tail_heading = f">p{result.percentile:g} ms"
    for pool in result.pools:
        load = f"{pool.utilisation:.0%} utilisation, {format_number(pool.watts)} W"
        console.print(f"\n{pool.count} x {pool.accelerator}: {load}")
        print_table(
            ["stream", ">frames/s", ">inference ms", tail_heading, ">target ms", ">MB streamed"],
            (
                [
                    assignment.stream,
                    *map(
                        format_number,
                        (assignment.frames_per_s, assignment.inference_ms, assignment.tail_ms),
                    ),
                    *map(
                        format_number,
                        (assignment.target_ms, assignment.streamed_weight_bytes / 1e6),
                    ),
                ]
                for assignment in pool.streams
            ),
        )
        for assignment in pool.streams:
            if assignment.host_only:
                console.print(
                    f"{assignment.stream} is faster on the host alone, so it runs there. To "
                    "plan it on CPU cores, see `rangeline measure-cpu`."
                )
            elif assignment.host_operators:
                console.print(
                    f"{assignment.stream} runs {', '.join(assignment.host_operators)} on the host."
                )
    if not result.optimal:
        console.print("\nThe search was not exhaustive: a better plan may exist.")
