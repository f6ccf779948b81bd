"""`rangeline cost` and `rangeline measure-cpu`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
from typer import Argument, Option

from rangeline.services.cli.options import JsonOption
from rangeline.services.cli.output.console import (
    format_number,
    print_fields,
    print_json,
    print_table,
)
from rangeline.shared.errors import InvalidInputError
from rangeline.shared.files import write_atomically
from rangeline.shared.schema import to_record
from rangeline.shared.settings import Settings

if TYPE_CHECKING:
    from rangeline.costmodel import Cost

ACCELERATOR_HELP = "A preset (paper-tpu, coral-usb, coral-dev-board, eyeriss) or a .toml file."
DATAFLOW_HELP = "ws, is or os (weight-, input- or output-stationary), or best (chosen per layer)."
BatchOption = Annotated[int, Option(metavar="N", help="Batch size. Costs are per batch.")]
SequenceLengthOption = Annotated[
    int | None, Option(metavar="N", help="Input length of a sequence model, in profiles.")
]
InputSizeOption = Annotated[
    int | None, Option(metavar="PIXELS", help="Input side length of an image model.")
]


def estimate_cost(
    model: Annotated[str, Argument(help="A stored model, an architecture or an .onnx file.")],
    accelerator: Annotated[str, Option(metavar="NAME", help=ACCELERATOR_HELP)] = "paper-tpu",
    dataflow: Annotated[str, Option(metavar="NAME", help=DATAFLOW_HELP)] = "best",
    array: Annotated[
        str | None,
        Option(metavar="ROWSxCOLUMNS", help="Replace the arrays with one systolic array."),
    ] = None,
    batch: BatchOption = 1,
    sequence_length: SequenceLengthOption = None,
    input_size: InputSizeOption = None,
    layers: Annotated[
        bool, Option("--layers", help="List all layers, not only the eight slowest.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Estimate the latency and energy of one inference."""
    from rangeline.costmodel.queries import Attachments, EstimateQuery, select_query_fields
    from rangeline.services.cost.estimator import CostEstimator

    values = select_query_fields(EstimateQuery, locals()) | {"by_layer": True}
    query = to_record(values, EstimateQuery)
    attachments = Attachments.from_names([model], [accelerator])
    result = CostEstimator(Settings.from_environment()).estimate_cost(query, attachments)
    if as_json:
        print_json(result)
    else:
        _print_totals(result)
        _print_layers(result, show_all=layers)


def measure_cpu(
    file: Annotated[Path, Argument(help="The accelerator file to write.")] = Path("cpu.toml"),
    busy_watts: Annotated[
        float, Option(min=0, max=1000, metavar="W", help="Power of a busy core.")
    ] = 10,
    idle_watts: Annotated[
        float, Option(min=0, max=1000, metavar="W", help="Power of an idle core.")
    ] = 0,
    force: Annotated[bool, Option("--force", help="Replace the file if it exists.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Calibrate an accelerator file to one CPU core. Run it on an idle machine."""
    from rangeline.costmodel import cpu_calibration, read_accelerator

    if file.suffix != ".toml":
        raise InvalidInputError(f"{file}: an accelerator file's name must end in .toml.")
    if file.exists() and not force:
        raise InvalidInputError(f"{file} exists. Name another file, or pass --force.")
    if not 0 <= idle_watts <= busy_watts:
        raise InvalidInputError("--idle-watts must lie between 0 and --busy-watts.")
    text = cpu_calibration.measure_cpu(busy_w=busy_watts, idle_w=idle_watts)
    write_atomically(file, text.encode())
    if as_json:
        print_json(read_accelerator(file))
    else:
        print(f"{text}\nWrote {file}. Try `rangeline cost rlat --accelerator {file}`.")


def _print_totals(cost: Cost) -> None:
    """Print the totals of `cost`, and its energy and memory traffic by component."""
    energy, traffic = cost.energy_mj_by_part, msgspec.structs.asdict(cost.traffic_bytes)
    shape = "x".join(map(str, cost.input_shape))
    print(
        f"{cost.network} on {cost.accelerator}: input {shape}, batch {cost.batch}, "
        f"{cost.dataflow} dataflow\n"
    )
    host_layer_count = sum(layer.on_host for layer in cost.layers)
    host_operators = ", ".join(cost.host_operators)
    fields = {
        "latency": f"{format_number(cost.latency_ms)} ms, {cost.cycles:,} cycles; "
        f"limit: {cost.limit}",
        "energy": f"{format_number(cost.energy_mj)} mJ (not validated against hardware)",
        "MACs": f"{cost.macs:,}, at {cost.utilisation:.1%} utilisation",
        "weights": f"{format_number(cost.cached_weight_bytes / 1e6)} MB cached, "
        f"{format_number(cost.streamed_weight_bytes / 1e6)} MB streamed for every batch",
        "host layers": host_layer_count
        and f"{host_layer_count} of {len(cost.layers)} layers (unsupported: {host_operators})",
    }
    print_fields(fields)
    print()
    print_table(
        ["component", ">uJ", ">fraction", ">traffic MB"],
        (
            [
                part.replace("_", "-"),
                format_number(mj * 1e3),
                f"{mj / (cost.energy_mj or 1):.2%}",
                format_number(traffic[part] / 1e6) if part in traffic else "",
            ]
            for part, mj in msgspec.structs.asdict(energy).items()
        ),
    )


def _print_layers(cost: Cost, *, show_all: bool) -> None:
    """Print a table of the eight slowest layers of `cost`, or of all layers if `show_all`."""
    slowest = sorted(cost.layers, key=lambda layer: -layer.latency_ms)[:8]
    print()
    print_table(
        [
            "layer" if show_all else "slowest layers",
            "op",
            "flow",
            ">kMACs",
            ">us",
            ">uJ",
            ">util",
            "limit",
        ],
        (
            [
                layer.name if len(layer.name) <= 15 else f"...{layer.name[-12:]}",
                layer.op.replace("Normalization", "Norm")[:10],
                layer.dataflow,
                format_number(layer.macs / 1e3),
                f"{layer.latency_ms * 1e3:,.2f}",
                f"{layer.energy_mj * 1e3:,.2f}",
                f"{layer.utilisation:.0%}",
                layer.limit,
            ]
            for layer in (cost.layers if show_all else slowest)
        ),
    )
