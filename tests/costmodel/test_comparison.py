import csv
import io

import pytest

from rangeline.costmodel.comparison import Candidate, compare_networks, write_csv
from support.cost_cases import build_accelerator, build_gemm_layers

ROWS = compare_networks(
    [
        Candidate(name="fast", layers=build_gemm_layers(8, 8, 8), accuracy=0.9),
        Candidate(name="dominated", layers=build_gemm_layers(80, 80, 80), accuracy=0.9),
        Candidate(name="=right($^$)", layers=build_gemm_layers(800, 800, 800), accuracy=0.99),
        Candidate(name="unscored", layers=build_gemm_layers(1, 1, 1)),
    ],
    build_accelerator(),
    dataflow="best",
)


def test_pareto_front_contains_only_non_dominated_networks():
    assert [row.pareto for row in ROWS] == [True, False, True, False]
    assert (ROWS[2].relative_energy, ROWS[2].relative_latency) == (1, 1)
    assert ROWS[0].relative_latency == ROWS[0].latency_ms / ROWS[2].latency_ms


def test_csv_escapes_formula_in_network_name():
    write_csv(ROWS, file := io.StringIO())
    rows = list(csv.DictReader(file.getvalue().splitlines()))
    assert [row["network"] for row in rows] == ["fast", "dominated", "'=right($^$)", "unscored"]
    assert float(rows[0]["latency_ms"]) == ROWS[0].latency_ms


def test_figures_render_network_name_as_plain_text(tmp_path):
    figures = pytest.importorskip("rangeline.costmodel.figures")
    for draw in (figures.draw_relative_costs, figures.draw_tradespace):
        draw(ROWS, file := tmp_path / f"{draw.__name__}.png")
        assert file.read_bytes().startswith(b"\x89PNG")


def test_networks_are_ranked_only_within_their_accuracy_source():
    cases = [(8, 0.99, "a"), (80, 0.9, "a"), (200, 0.8, "b"), (400, 0.7, "b"), (1, 1.0, "c")]
    candidates = [
        Candidate(
            name=str(n),
            layers=build_gemm_layers(n, n, n),
            accuracy=accuracy,
            accuracy_source=source,
        )
        for n, accuracy, source in cases
    ]
    rows = compare_networks(candidates, build_accelerator(), dataflow="best")
    assert [row.pareto for row in rows] == [True, False, True, False, False]
