import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from rangeline.costmodel import DEFAULT_SIZE, Layers, estimate, preset
from rangeline.costmodel.placement import Device, Stream, Workload, milp, read_workload
from rangeline.costmodel.placement.planner import plan_placement
from rangeline.costmodel.placement.pools import DeviceType
from rangeline.costmodel.placement.queueing import compute_tail_wait_ms
from rangeline.shared.errors import InvalidInputError
from support.cost_cases import build_gemm_layers

NETWORKS = {
    "tiny": build_gemm_layers(64, 64, 64),
    "five-mb": Layers.from_networks([build_gemm_layers(16, 1000, 2500)] * 2),
    "six-mb": Layers.from_networks([build_gemm_layers(16, 1000, 3000)] * 2),
}


def build_stream(model, frames_per_s, latency_ms):
    return Stream(model=model, frames_per_s=frames_per_s, latency_ms=latency_ms)


def build_usb_devices(count=None):
    return (Device(accelerator="coral-usb", count=count),)


def solve_workload(workload):
    networks = [NETWORKS[stream.model] for stream in workload.streams]
    return plan_placement(
        workload, networks, [preset(device.accelerator) for device in workload.devices]
    )


@pytest.mark.parametrize(
    ("loads", "times_ms"),
    [([0.1], [2.0]), ([0.8], [2.0]), ([0.3, 0.3], [0.5, 9.0]), ([0.7, 0.002], [0.1, 20.0])],
)
def test_tail_wait_matches_queue_simulation(loads, times_ms):
    rng, rates = np.random.default_rng(0), np.divide(loads, times_ms)
    work = rng.choice(times_ms, 2_000_000, p=rates / rates.sum())
    walk = np.cumsum(work - rng.exponential(1 / rates.sum(), len(work)))
    waits = walk - np.minimum.accumulate(walk)  # Lindley's recursion, in closed form
    assert compute_tail_wait_ms(loads, times_ms, 0.05) == pytest.approx(
        np.quantile(waits, 0.95), rel=0.05
    )


def generate_partitions(items):
    if not items:
        yield []
        return
    for rest in generate_partitions(items[1:]):
        yield [items[:1], *rest]
        for index in range(len(rest)):
            yield [*rest[:index], items[:1] + rest[index], *rest[index + 1 :]]


def generate_feasible_totals(workload):
    """Yield (devices, watts) of every feasible placement on two device types, by brute force."""
    layers = {(name, DEFAULT_SIZE): network for name, network in NETWORKS.items()}
    device_types = [
        DeviceType(d.accelerator, preset(d.accelerator), layers, workload) for d in workload.devices
    ]
    available_counts = [device.count for device in workload.devices]

    def generate_options(group):
        for counts in itertools.product(*(range(count + 1) for count in available_counts)):
            used = [
                (kind, count) for kind, count in zip(device_types, counts, strict=True) if count
            ]
            if len(used) == 1 and used[0][0].compute_min_device_count(group) <= used[0][1]:
                pool = used[0][0].build_pool(group, used[0][1])
                if all(assignment.tail_ms <= assignment.target_ms for assignment in pool.streams):
                    yield counts, pool.watts
            elif len(used) == 2 and len(group) == 1:  # split stream; fill either type first
                for (first, n_first), (second, n_second) in (used, used[::-1]):
                    first_rate = n_first * first.compute_max_frame_rate(group[0])
                    rest = group[0].frames_per_s - first_rate
                    if first_rate and 0 < rest <= n_second * second.compute_max_frame_rate(
                        group[0]
                    ):
                        parts = (first, first_rate, n_first), (second, rest, n_second)
                        pools = [
                            k.build_pool([replace(group[0], frames_per_s=r)], n)
                            for k, r, n in parts
                        ]
                        yield counts, sum(pool.watts for pool in pools)

    for groups in generate_partitions(list(workload.streams)):
        for choice in itertools.product(*map(generate_options, groups)):
            counts = np.sum([counts for counts, _ in choice], axis=0)
            watts = sum(watts for _, watts in choice)
            if (counts <= available_counts).all() and watts <= (
                workload.power_budget_w or math.inf
            ):
                yield counts.sum(), watts


@st.composite
def draw_workload(draw):
    rates, targets = st.sampled_from([3, 40, 170, 450]), st.sampled_from([1, 3, 8, 60])
    streams = st.builds(build_stream, st.sampled_from(list(NETWORKS)), rates, targets)
    drawn = draw(st.lists(streams, min_size=1, max_size=3))
    return Workload(
        streams=tuple(replace(stream, name=str(index)) for index, stream in enumerate(drawn)),
        devices=tuple(
            Device(accelerator=name, count=draw(st.integers(1, 3)))
            for name in ("coral-usb", "coral-dev-board")
        ),
        power_budget_w=draw(st.sampled_from([None, None, 1, 5])),
        minimise=draw(st.sampled_from(["devices", "watts"])),
    )


def apply_suggestions(workload, shortfalls):
    nearest = {(s.constraint, s.subject): s.nearest for s in shortfalls}
    budget_w = workload.power_budget_w
    return replace(
        workload,
        streams=tuple(
            replace(s, latency_ms=nearest.get(("latency_ms", s.label), s.latency_ms))
            for s in workload.streams
        ),
        devices=tuple(
            replace(d, count=nearest.get(("count", d.accelerator), d.count))
            for d in workload.devices
        ),
        power_budget_w=nearest.get(("power_budget_w", ""), budget_w),
    )


@given(draw_workload())
def test_plan_matches_brute_force_or_suggests_feasible_values(workload):
    result, options = solve_workload(workload), list(generate_feasible_totals(workload))
    assert result.feasible == bool(options)
    if options:
        best = min(options, key=lambda o: o if workload.minimise == "devices" else o[::-1])
        assert (result.devices, result.watts) == pytest.approx(best, rel=1e-4)
    else:
        assert solve_workload(apply_suggestions(workload, result.shortfalls)).feasible
    assignments = [assignment for pool in result.pools for assignment in pool.streams]
    assert all(entry.tail_ms <= entry.target_ms for entry in assignments)
    rate = sum(stream.frames_per_s for stream in workload.streams)
    assert sum(entry.frames_per_s for entry in assignments) == pytest.approx(rate, rel=1e-5)


def test_colocated_models_compete_for_the_parameter_cache():
    streams = build_stream("five-mb", 5, 100), build_stream("six-mb", 10, 100)
    (pool,) = solve_workload(Workload(streams=streams, devices=build_usb_devices())).pools
    quiet, busy = pool.streams
    assert (quiet.streamed_weight_bytes, busy.streamed_weight_bytes) == (5e6, 0)
    assert quiet.inference_ms > 4 * estimate(NETWORKS["five-mb"], preset("coral-usb")).latency_ms
    strict_streams = tuple(replace(stream, latency_ms=8) for stream in streams)
    assert (
        solve_workload(Workload(streams=strict_streams, devices=build_usb_devices())).devices == 2
    )


def test_streams_of_one_model_cache_its_weights_once():
    (pool,) = solve_workload(
        Workload(streams=(build_stream("six-mb", 5, 100),) * 2, devices=build_usb_devices())
    ).pools
    streamed = {assignment.stream: assignment.streamed_weight_bytes for assignment in pool.streams}
    assert streamed == {"six-mb #1": 0, "six-mb #2": 0}


def test_stream_is_split_across_device_types():
    devices = (*build_usb_devices(1), Device(accelerator="coral-dev-board", count=1))
    result = solve_workload(Workload(streams=(build_stream("tiny", 2500, 50),), devices=devices))
    assert result.feasible
    assert [pool.count for pool in result.pools] == [1, 1]


def test_device_shortage_reports_required_count_and_feasible_rate():
    result = solve_workload(
        Workload(streams=(build_stream("tiny", 3000, 50),), devices=build_usb_devices(1))
    )
    each_per_s = 0.8 * 1000 / estimate(NETWORKS["tiny"], preset("coral-usb")).latency_ms
    (violation,) = result.shortfalls
    assert (violation.constraint, violation.nearest) == ("count", math.ceil(3000 / each_per_s))
    assert result.feasible_rate_share == math.floor(100 * each_per_s / 3000) / 100


def test_strict_target_reports_feasible_latency_factor():
    def solve_with_target(latency_ms):
        return solve_workload(
            Workload(streams=(build_stream("tiny", 800, latency_ms),), devices=build_usb_devices(1))
        )

    factor = solve_with_target(1).feasible_latency_factor
    assert solve_with_target(factor).feasible
    assert not solve_with_target(factor / 1.5).feasible


def test_many_streams_fit_one_device_and_plan_is_not_marked_optimal():
    streams = tuple(build_stream("tiny", 1 + n, 20 + n) for n in range(12))
    result = solve_workload(Workload(streams=streams, devices=build_usb_devices()))
    assert (result.devices, result.optimal) == (1, False)


STREAM = '[[streams]]\nmodel = "tiny"\nframes_per_s = 1\nlatency_ms = 5\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "streams"),
        (STREAM * 33, "<= 32"),
        (STREAM.replace("= 1", "= 0"), r"streams\[0\].frames_per_s"),
        (STREAM + '[[devices]]\naccelerator = "a"\n' * 2, "listed twice"),
        (STREAM + "power_budget_w = 5", "before the first"),
    ],
    ids=range(5),
)
def test_invalid_workload_error_names_file_and_key(tmp_path, text, message):
    (file := tmp_path / "load.toml").write_text(text)
    with pytest.raises(InvalidInputError, match=rf"load\.toml.*{message}"):
        read_workload(file)


@pytest.mark.parametrize("frames_per_s", [5, 400])
def test_solver_timeout_returns_a_valid_plan_marked_not_optimal(monkeypatch, frames_per_s):
    monkeypatch.setitem(milp._SOLVER_OPTIONS, "time_limit", 0.0)
    models = itertools.cycle(NETWORKS)
    streams = tuple(build_stream(next(models), frames_per_s + n, 40 + 5 * n) for n in range(7))
    devices = (*build_usb_devices(1), Device(accelerator="coral-dev-board", count=1))
    result = solve_workload(Workload(streams=streams, devices=devices))
    assert (result.optimal, result.feasible) == (False, frames_per_s == 5)
    assert result.feasible == (result.devices <= 2)
    assignments = [assignment for pool in result.pools for assignment in pool.streams]
    assert sorted(a.frames_per_s for a in assignments) == [s.frames_per_s for s in streams]
    assert all(a.tail_ms <= a.target_ms for a in assignments)
