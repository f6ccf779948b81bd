import re
from pathlib import Path

import pytest

from rangeline import costmodel
from rangeline.costmodel import PRESETS, estimate, preset, read_accelerator
from rangeline.costmodel.cpu_calibration import measure_cpu
from rangeline.shared.errors import InvalidInputError, NotFoundError
from support.cost_cases import build_accelerator, build_gemm_layers


@pytest.mark.parametrize("name", PRESETS)
def test_preset_constants_cite_their_source(name):
    text = (Path(costmodel.__file__).parent / "presets" / f"{name}.toml").read_text()
    constants = re.findall(r"^\w+ = [\d.]+.*", text.partition("[host] # assumed")[0], re.MULTILINE)
    assert constants
    assert [line for line in constants if "#" not in line] == []
    assert text.count("# fitted") <= 4


def test_paper_preset_has_published_sizes_and_16_times_coral_multipliers():
    paper, coral = preset("paper-tpu"), preset("coral-usb").compute
    multipliers = paper.compute.pes * paper.compute.rows * paper.compute.columns
    assert multipliers == 256 * 256 == 16 * coral.pes * coral.rows * coral.columns
    assert (paper.buffer_bytes, paper.memory.scratchpad_kib) == (16 * 2 * 2**20, 8)


def test_accelerator_file_overrides_only_listed_keys_of_base(tmp_path):
    (file := tmp_path / "slow.toml").write_text('base = "coral-usb"\n[compute]\nclock_mhz = 250')
    slow = read_accelerator(file)
    assert (slow.name, slow.compute.clock_mhz, slow.compute.rows) == ("slow", 250, 16)
    assert slow.memory == preset("coral-usb").memory


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"compute": {"rows": 0}}, "compute.rows"),
        ({"memory": {"buffer_kib": -1}}, "memory.buffer_kib"),
        ({"compute": {"clock_mhz": float("nan")}}, "compute.clock_mhz"),
        ({"power": {"idle_w": float("inf")}}, "power.idle_w"),
        ({"compute": {"colums": 8}}, "Did you mean 'columns'"),
        ({"compute": {"operators": ["conv"]}}, "'conv' is not a supported operator.*'Conv'"),
        ({"compute": {"operators": ["Conv"]}}, r"needs a \[host\]"),
    ],
)
def test_invalid_value_error_names_the_key(tables, message):
    with pytest.raises(InvalidInputError, match=message):
        build_accelerator(**tables)


def test_base_is_not_resolved_as_a_path():
    with pytest.raises(NotFoundError, match="no accelerator named"):
        build_accelerator(base="../presets/eyeriss")


def test_cpu_calibration_reproduces_busy_power(tmp_path):
    (file := tmp_path / "cpu.toml").write_text(measure_cpu(busy_w=7, idle_w=1))
    cost = estimate(build_gemm_layers(512, 512, 512), read_accelerator(file)).report()
    assert cost.energy_mj / cost.latency_ms == pytest.approx(7, rel=0.2)
