"""Throughput, CPU time per chip and latency of Rangeline, alone or beside mosec and Triton.

    python benchmarks/serving.py MODEL --data DIR [--against PAPER_MODEL]

The models are under RANGELINE_HOME. Each server runs in turn on one core, and the client on
another. CPU time is the server's alone: for the durable path, ingest, Redis and inference together.
"""

import re
import sys
from itertools import product
from pathlib import Path
from typing import Annotated

import numpy as np
import servers
import typer
from benchmark_stack import CLIENT_CORE, pin_to_core, run_benchmark_stack
from loads import BATCHED, CONCURRENT, SINGLE, WINDOWS, measure_server
from scipy.special import softmax

from rangeline.services.cli.output.console import print_table
from rangeline.shared.models import ModelStore
from rangeline.shared.models.recognizer import Recognizer
from rangeline.shared.settings import Settings
from rangeline.training.data import load_dataset

RANGELINE_LOADS = (
    ("direct", SINGLE),
    ("direct", CONCURRENT),
    ("direct", BATCHED),
    ("standard", CONCURRENT),
    ("standard", BATCHED),
    ("durable", SINGLE),
    ("durable", CONCURRENT),
)


def build_requests(chips, model, load):
    """Split `chips`, or sequences built from them, into requests of the size that `load` sets."""
    if load.sends_sequences:
        preprocessor = model.manifest.members[0].preprocessor
        preprocessed_chips = [preprocessor.preprocess_chip(chip) for chip in chips]
        rows = np.array(
            [
                preprocessor.build_sequence(preprocessed_chips[index : index + 8])
                for index in range(len(chips) - 8)
            ]
        )
    else:
        rows = np.array([chip.pixels for chip in chips])
    size = load.chips_per_request
    return [rows[index : index + size] for index in range(0, len(rows) - size, size)]


def assert_correct_responses(server, requests, chips, model, *, calibrated):
    """Check `server` against in-process recognition, so that only a correct server is timed."""
    actual = np.concatenate([np.ravel(row) for row in server.send_requests(iter(requests[:20]))])
    actual = actual.reshape(-1, len(model.manifest.classes))
    preprocessed_chips = [model.manifest.preprocess_chip(chip) for chip in chips[: len(actual)]]
    recognizer, tracks = Recognizer(model), [[index] for index in range(len(actual))]
    if calibrated:
        expected = [
            [*r.probabilities.values()] for r in recognizer.recognize(preprocessed_chips, tracks)
        ]
    else:
        expected = softmax(
            recognizer.compute_track_scores(preprocessed_chips, tracks).logits[:, 0], axis=1
        )
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def main(
    model: str,
    data: Annotated[Path, typer.Option(help="A directory of labelled chips of one size.")],
    against: Annotated[str | None, typer.Option(help="The model that the peers serve.")] = None,
    only: Annotated[str, typer.Option(help="Only the rows that match this pattern.")] = "",
    seconds: float = 1.5,
    rounds: int = 5,
):
    settings = Settings.from_environment()
    models = [
        ModelStore(settings.models_directory).open_model(ref) for ref in (model, against) if ref
    ]
    chips = [example.chip for example in load_dataset(data).examples]
    rows = []

    def is_selected(name, model, load):
        return re.search(only, f"{name} {model.name} {load.name}")

    def run_load(name, model, load, server):
        requests = build_requests(chips, model, load)
        if name != "durable" and not load.sends_sequences:
            calibrated = name in dict(RANGELINE_LOADS)
            assert_correct_responses(server, requests, chips, model, calibrated=calibrated)
        measure_server(server, requests, seconds / 2)
        runs = np.array([measure_server(server, requests, seconds) for _ in range(rounds)])
        (rate, cpu_us, p50, p99), half_range = np.median(runs, axis=0), np.ptp(runs[:, 1]) / 2
        cells = f"{rate:,.0f}", f"{cpu_us:,.0f} ±{half_range:.0f}", f"{p50:.2f}", f"{p99:.2f}"
        rows.append([name, model.name, load.name, *cells])
        print(*rows[-1], file=sys.stderr)

    def measure_peer(name, configure, venvs, model, load):
        setup = configure, venvs, model, load, build_requests(chips, model, load)[0]
        all_outputs = model is models[0]
        with pin_to_core(CLIENT_CORE), servers.run_peer(*setup, all_outputs=all_outputs) as server:
            run_load(name, model, load, server)

    with run_benchmark_stack() as stack:
        resident = {}
        for stored_model in models:
            for path, load in RANGELINE_LOADS:
                if is_selected(path, stored_model, load):
                    run_load(
                        path,
                        stored_model,
                        load,
                        servers.connect_rangeline(stack, path, stored_model, load),
                    )
            resident = resident or stack.get_resident_mib()
    if against:
        venvs = servers.install_peers()
        peers = {"mosec": servers.configure_mosec, "triton": servers.configure_triton}
        for (name, configure), stored_model, load in product(
            peers.items(), models, (SINGLE, CONCURRENT, BATCHED, WINDOWS)
        ):
            if is_selected(name, stored_model, load):
                measure_peer(name, configure, venvs, stored_model, load)

    print_table(["server", "model", "load", ">chips/s", ">CPU µs", ">p50 ms", ">p99 ms"], rows)
    print("Resident MiB:", resident)


if __name__ == "__main__":
    typer.run(main)
