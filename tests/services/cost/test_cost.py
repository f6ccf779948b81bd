"""The cost commands, and the cost service through the Python client."""

import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from rangeline.costmodel import PRESETS, model_layers
from rangeline.costmodel.placement import read_workload
from rangeline.costmodel.queries import Attachments, ComparisonQuery, EstimateQuery
from rangeline.protos.v1 import cost_pb2
from rangeline.services.client.cost import CostClient
from rangeline.services.cost import layer_loader
from rangeline.services.cost.estimator import CostEstimator
from rangeline.services.cost.traces import compute_trace_key, read_shipped_trace
from rangeline.shared.errors import (
    InvalidInputError,
    NotFoundError,
    RangelineError,
    UnavailableError,
)
from rangeline.shared.models import Manifest, Member, ModelStore, Provenance
from rangeline.shared.preprocessing import ProfilePreprocessor
from rangeline.training.architectures import ARCHITECTURES
from support.cost_cases import build_gemm_graph, build_graph, build_node
from support.harness import (
    build_environment,
    create_client,
    create_settings,
    run_cli_in_process,
    run_service,
)
from support.small_disk import mount_small_disk

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; import rangeline.__main__"
DOCUMENTED = re.findall(
    r"```toml\n# (\S+)\n(.*?)```",
    (Path(__file__).parents[3] / "docs" / "cost.md").read_text(),
    re.DOTALL,
)


def publish_model(settings, name, *widths, **provenance):
    """Publish a model with one member per width, each a GEMM of 32 × 64 × width MACs."""
    members = [
        Member(name=f"m{n}", architecture="", preprocessor=ProfilePreprocessor()) for n in widths
    ]
    files = {
        f"m{n}.onnx": build_graph(
            [build_node("MatMul", "x w")], {"x": ("b", "length", 64)}, {"w": (64, n)}
        )
        for n in widths
    }
    manifest = Manifest(
        classes=("a", "b"), members=tuple(members), provenance=Provenance(**provenance)
    )
    return ModelStore(settings.models_directory).publish_model(name, manifest, files)


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return create_settings(tmp_path_factory.mktemp("home"))


@pytest.fixture(scope="module")
def server(settings):
    with run_service("cost", settings) as process:
        yield process


@pytest.fixture(scope="module")
def cost(settings, server):
    with create_client(settings, timeout_s=120) as client:
        yield client.cost


@pytest.fixture
def command(settings, tmp_path):
    """Return a function that runs the CLI without torch, beside the manual's example files."""
    for name, text in DOCUMENTED:
        (tmp_path / name).write_text(text)

    def run_command(line):
        return subprocess.run(
            [sys.executable, "-c", WITHOUT_TORCH, *line.split()],
            env=build_environment(settings),
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )

    return run_command


def test_every_architecture_has_a_shipped_trace():
    stale = [
        name
        for name, row in ARCHITECTURES.items()
        if not read_shipped_trace(compute_trace_key(row))
    ]
    assert stale == [], "run `python -m rangeline.services.cost.traces`"


def test_cost_json_reports_gemm_on_custom_array(command, tmp_path):
    (tmp_path / "product.onnx").write_bytes(build_gemm_graph(53, 24, 16))
    result = json.loads(command("cost product.onnx --array 8x8 --dataflow ws --json").stdout)
    (layer,) = result["layers"]
    assert (layer["op"], layer["compute_cycles"]) == ("MatMul", 3 * 2 * (16 + 8 + 53 - 2))
    assert result["macs"] == 53 * 24 * 16
    assert result["latency_ms"] > 0 < result["energy_mj"]


@pytest.mark.parametrize(
    ("line", "expected_text"),
    [
        ("cost resnet50 --accelerator npu.toml --layers", "not validated"),
        ("cost rlat --accelerator coral-usb", "host layers"),
        ("compare rlat vgg11 --accuracy rlat=0.97 --csv table.csv", "97.00%"),
        ("plan workload.toml", "p99 ms"),
    ],
)
def test_commands_need_no_torch_and_fit_80_columns(command, line, expected_text):
    process = command(line)
    assert (process.returncode, process.stderr) == (0, "")
    assert expected_text in process.stdout
    assert max(map(len, process.stdout.splitlines())) <= 80


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("cost resnet5", "Did you mean 'resnet50'"),
        ("cost resnet18 --sequence-length 8", "no sequence input. Omit --sequence-length"),
        ("cost rlat --array 0x8", "--array must have 1 to 4096 rows"),
        ("compare rlat --accuracy rlta=0.5", "is not compared"),
    ],
)
def test_invalid_command_fails_with_cause(settings, line, message):
    with pytest.raises(RangelineError, match=message):
        run_cli_in_process(settings.home, *line.split())


def test_new_input_size_without_torch_names_the_extra(command):
    process = command("cost resnet18 --input-size 77")
    assert (process.returncode, process.stdout) == (1, "")
    assert re.fullmatch(r"error: .*`train` extra\.\n", process.stderr)


def test_infeasible_plan_fails_and_prints_nearest_feasible_plan(command, tmp_path):
    file = tmp_path / "workload.toml"
    file.write_text(re.sub(r"power_budget_w = \d+", "power_budget_w = 0.1", file.read_text()))
    process = command("plan workload.toml --json")
    (violation,) = json.loads(process.stdout)["shortfalls"]
    assert (process.returncode, violation["constraint"]) == (1, "power_budget_w")
    assert violation["message"] in process.stderr


def test_plan_reports_host_only_streams(settings, tmp_path):
    streams = (f'[[streams]]\nmodel = "{model}"\n' for model in ("rlat", "resnet18"))
    text = "".join(f"{stream}frames_per_s = 9\nlatency_ms = 90\n" for stream in streams)
    (file := tmp_path / "workload.toml").write_text(text)
    output = run_cli_in_process(settings.home, "plan", file).stdout
    assert re.findall(r"(\S+) is faster on the host alone", output) == ["rlat"]


def test_service_results_match_library(cost, settings, command, tmp_path):
    estimator, npu = CostEstimator(settings), str(tmp_path / "npu.toml")
    query = EstimateQuery(model="resnet18", accelerator=npu, batch=3, by_layer=True)
    expected = estimator.estimate_cost(query, Attachments.from_names([], [npu]))
    assert cost.estimate("resnet18", npu, batch=3, by_layer=True) == expected
    assert cost.compare("rlat", "eyeriss") == cost.compare(["rlat"], ["eyeriss"])
    assert cost.compare(accelerators=PRESETS) == estimator.compare_models(
        ComparisonQuery(accelerators=PRESETS), Attachments()
    )
    workload = read_workload(tmp_path / "workload.toml")
    expected = estimator.plan_workload(workload, Attachments.from_workload(workload, tmp_path))
    assert cost.plan(tmp_path / "workload.toml") == expected


def test_name_resolves_to_live_version_and_ensemble_sums_members(cost, settings):
    publish_model(settings, "mine", 3)
    ensemble = publish_model(settings, "mine", 5, 7)
    assert cost.estimate("mine").macs == 32 * 64 * 3
    ModelStore(settings.models_directory).promote_model(ensemble.ref, validate_model=model_layers)
    result = cost.estimate("mine", sequence_length=4)
    assert (result.network, result.macs) == ("mine@2", 4 * 64 * (5 + 7))


def test_client_attaches_graph_and_receives_its_errors(cost, tmp_path):
    (file := tmp_path / "mine.onnx").write_bytes(build_gemm_graph(2, 3, 4))
    assert cost.estimate(file).macs == 24
    file.write_bytes(build_graph([build_node("Det", "x")], {"x": (2, 2)}))
    with pytest.raises(InvalidInputError, match=r"mine\.onnx: .*operator Det"):
        cost.estimate(file)


def test_service_does_not_resolve_names_as_paths(cost, command, tmp_path):
    (file := tmp_path / "private.onnx").write_bytes(build_gemm_graph(2, 3, 4))
    for fields in ({"model": str(file)}, {"model": "rlat", "accelerator": f"{tmp_path}/npu.toml"}):
        with pytest.raises(NotFoundError):
            cost._connection.call(cost._stub.Estimate, cost_pb2.EstimateRequest(**fields))


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"models": ["rlat"] * 257}, "<= 256"),
        ({"models": ["x" * 1000] * 2000}, "at most 1,048,576 bytes"),
        (
            {"models": ["rlat"] * 256, "accelerators": PRESETS * 4, "dataflows": ["ws", "os"]},
            "rows",
        ),
        ({"input_size": 10**6}, "input_size"),
        ({"batch": -1}, "batch"),
    ],
    ids=range(5),
)
def test_oversized_request_is_rejected(cost, request_, message):
    with pytest.raises(InvalidInputError, match=message):
        cost.compare(**request_)


def test_subprocess_trace_is_cached_and_service_memory_stays_bounded(cost, server, command):
    traced = cost.estimate("sarnet", input_size=128)
    assert traced.macs == pytest.approx(4 * cost.estimate("sarnet").macs, rel=0.01)
    assert json.loads(command("cost sarnet --input-size 128 --json").stdout)["macs"] == traced.macs
    assert psutil.Process(server.pid).memory_info().rss < 150 * 2**20


def test_compare_ranks_stored_models_only_on_the_same_data(tmp_path):
    pytest.importorskip("matplotlib")
    settings = create_settings(tmp_path / "home")
    cases = {"a": ("one", 0.99), "b": ("one", 0.9), "c": ("two", 0.8), "d": ("two", 0.7)}
    cases |= {"e": ("", 0.6), "f": ("", 0.5)}
    for width, (name, (fingerprint, accuracy)) in enumerate(cases.items(), 1):
        provenance = {"data_fingerprint": fingerprint, "validation_accuracy": {"1": accuracy}}
        publish_model(settings, name, 100 * width, **provenance)
    output = run_cli_in_process(settings.home, "compare", *cases, "--figures", tmp_path).stdout
    assert re.findall(r"(\w)@1 .* yes", output) == ["a", "c"]
    assert output.count("Accuracy: ") == 4
    assert len(list(tmp_path.glob("tradespace-*.png"))) == 2


@pytest.mark.parametrize(
    "line",
    [
        "compare rlat --csv {}/old.toml",
        "compare rlat --figures {}",
        "measure-cpu {}/old.toml --force",
    ],
)
def test_full_disk_is_reported_and_leaves_no_partial_file(settings, tmp_path, monkeypatch, line):
    if "--figures" in line:
        pytest.importorskip("matplotlib")
    monkeypatch.setattr("rangeline.costmodel.cpu_calibration.measure_cpu", lambda **_: "x" * 10_000)
    with mount_small_disk(tmp_path / "disk", 1) as disk:
        (old_path := disk.root / "old.toml").touch()
        disk.fill()
        with pytest.raises(UnavailableError, match="No space left"):
            run_cli_in_process(settings.home, *line.format(disk.root).split())
        assert sorted(path.name for path in disk.root.iterdir()) == ["filler", old_path.name]


def test_full_disk_skips_the_layer_cache(tmp_path):
    with mount_small_disk(tmp_path / "disk", 1) as disk:
        settings = create_settings(disk.root)
        publish_model(settings, "mine", 3)
        disk.fill()
        assert (
            CostEstimator(settings).estimate_cost(EstimateQuery(model="mine"), Attachments()).macs
            == 32 * 64 * 3
        )
        assert list((disk.root / "cache" / "layers").iterdir()) == []


def test_reader_timeout_is_not_reported_as_invalid_input(settings, monkeypatch):
    monkeypatch.setattr(layer_loader, "_STARTUP_TIMEOUT_S", 0)
    monkeypatch.setattr(layer_loader, "_TIMEOUT_PER_NETWORK_S", 0)
    files = Attachments(graphs={"graph": build_gemm_graph(2, 3, 4)})
    with pytest.raises(UnavailableError, match="timed out"):
        CostEstimator(settings, use_subprocess=True).estimate_cost(
            EstimateQuery(model="graph"), files
        )


@pytest.mark.parametrize(
    ("query_type", "method", "request_type"),
    [
        (EstimateQuery, CostClient.estimate, cost_pb2.EstimateRequest),
        (ComparisonQuery, CostClient.compare, cost_pb2.CompareRequest),
    ],
)
def test_client_parameters_and_proto_fields_match_the_query_record(
    query_type, method, request_type
):
    fields = set(query_type.__struct_fields__)
    assert set(inspect.signature(method).parameters) == fields | {"self"}
    assert set(request_type.DESCRIPTOR.fields_by_name) == fields | {"attachments"}


def test_cost_client_imports_neither_the_service_nor_the_solver():
    code = f"import sys, {CostClient.__module__}; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert modules & {"highspy", "rangeline.services.cost", "rangeline.training"} == set()
