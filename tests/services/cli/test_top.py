"""The statistics and screen of `rangeline top`. test_monitoring.py runs it on a live stack."""

import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Gauge, generate_latest
from rich.console import Console

from rangeline import Result
from rangeline.services.cli.top.diagnosis import list_warnings
from rangeline.services.cli.top.metric_window import MetricWindow, iterate_windows
from rangeline.services.cli.top.overview import build_overview
from rangeline.services.cli.top.scrapes import parse_samples
from rangeline.services.cli.top.screen import render_screen
from rangeline.shared.settings import SERVICES
from support.harness import create_settings, run_cli


def build_scrape(time_s, *samples):
    """Return a scrape at `time_s` of `samples`, each (instance, name, labels, value)."""
    scrape = {}
    for instance, name, labels, value in samples:
        target = {
            "instance": instance,
            "service": instance if instance in SERVICES else "inference",
        }
        scrape.setdefault("up", {})[frozenset(target.items())] = 1, time_s
        scrape.setdefault(name, {})[frozenset((labels | target).items())] = value, time_s
    return scrape


def test_rates_handle_counter_resets_and_skip_replicas_that_were_down():
    before = build_scrape(10, ("steady", "n", {}, 100), ("restarted", "n", {}, 900))
    after = build_scrape(
        12,
        ("steady", "n", {}, 120),
        ("steady", "n", {"label": "new"}, 4),
        ("restarted", "n", {}, 6),
        ("was down", "n", {}, 1_000_000),
    )
    assert MetricWindow(before, after).compute_rate("n") == (20 + 4 + 6) / 2
    assert MetricWindow(before, after).compute_rate("n", label="new") == 2


def test_quantiles_are_interpolated_over_all_replicas():
    def build_buckets(instance, *counts):
        bounds = "1.0", "2.0", "+Inf"
        return [
            (instance, "h_bucket", {"le": bound}, count)
            for bound, count in zip(bounds, counts, strict=True)
        ]

    before = build_scrape(0, *build_buckets("a", 7, 7, 7), *build_buckets("b", 0, 0, 0))
    after = build_scrape(1, *build_buckets("a", 57, 57, 57), *build_buckets("b", 0, 40, 50))
    quantiles = [
        MetricWindow(before, after).compute_quantile(quantile, "h")
        for quantile in (0.25, 0.7, 0.99)
    ]
    assert quantiles == pytest.approx([0.5, 1.5, 2])
    assert MetricWindow(after, after).compute_quantile(0.5, "h") is None


@pytest.mark.parametrize("interval_s", [1, 5, 15, 60])
def test_rates_are_independent_of_the_scrape_interval(interval_s):
    timestamps_s = [second - second % interval_s for second in range(200)]
    scrapes = (build_scrape(time_s, ("a", "n", {}, 7 * time_s)) for time_s in timestamps_s)
    windows = list(iterate_windows(scrapes, interval_count=6))
    assert not any(window.has_new_samples for window in windows[:interval_s])
    assert {window.compute_rate("n") for window in windows[interval_s:]} == {7}


@given(st.text('a "\\n\n\r{},=#é\u2028'))
def test_label_values_round_trip_through_the_text_format(label):
    Gauge("g", "", ["label"], registry=(registry := CollectorRegistry())).labels(label).set(1)
    [(_, labels, *_)] = parse_samples(generate_latest(registry).decode())
    assert dict(labels) == {"label": label}


def build_duration_samples(histogram, seconds, **labels):
    """Return the samples of a duration histogram with one observation of `seconds`."""
    name, bounds = f"rangeline_{histogram}_duration_seconds", (0.005, 0.1, 25, "+Inf")
    samples = [("count", {}, 1), ("sum", {}, seconds)]
    samples += [("bucket", {"le": str(le)}, seconds <= float(le)) for le in bounds]
    return [
        ("inference", f"{name}_{suffix}", labels | extra_labels, value)
        for suffix, extra_labels, value in samples
    ]


HIGH_LATENCY = [
    *build_duration_samples("frame", 90),
    *build_duration_samples("stage", 0.05, stage="model"),
]
READY = [(name, "rangeline_ready", {}, 1) for name in SERVICES]


@pytest.mark.parametrize(
    ("samples", "load", "expected_text"),
    [
        ([*READY, *build_duration_samples("frame", 0.004)], 3, None),
        ([*READY, ("ingest", "rangeline_ready", {}, 0), *HIGH_LATENCY], 0, "usually due to Redis"),
        (READY[:1], 0, "Inference is down or hung"),
        (READY[1:], 0, "Ingest is down or hung"),
        (
            [*READY, *HIGH_LATENCY, ("inference", "process_cpu_seconds_total", {}, 1)],
            3,
            "smaller model",
        ),
        (
            [*READY, *HIGH_LATENCY, ("ingest", "process_cpu_seconds_total", {}, 1)],
            0,
            "smaller chips",
        ),
        ([*READY, *HIGH_LATENCY], 3, "oversubscribed"),
        ([*READY, *HIGH_LATENCY], 0, ">25.0 s"),
        (
            [*READY, *HIGH_LATENCY, *build_duration_samples("stage", 1, stage="publish")],
            0,
            "disk or network latency",
        ),
        ([*READY, ("ingest", "rangeline_frames_total", {"outcome": "refused"}, 1)], 0, "a limit"),
        ([*READY, ("jobs", "rangeline_jobs", {"state": "queued"}, 1)], 0, "no worker"),
    ],
)
def test_warnings_name_the_likely_cause(samples, load, expected_text):
    overview = build_overview(
        MetricWindow(build_scrape(0, *READY), build_scrape(1, *samples)), [], load
    )
    Console(file=(output := io.StringIO()), width=80).print(render_screen(overview, 24))
    assert expected_text in output.getvalue() if expected_text else not list_warnings(overview)
    assert all(line in output.getvalue() for line in list_warnings(overview))


def test_screen_fits_80_by_24_and_ignores_markup():
    model = "m" * 64
    window = MetricWindow(
        build_scrape(0, ("a", "rangeline_ready", {}, 1)),
        build_scrape(
            1,
            ("a", "rangeline_recognitions_total", {"model": model, "label": ""}, 123_456),
            ("a", "rangeline_backlog_frames", {"model": f"{model}@1"}, 4000),
            ("a", "rangeline_backlog_frames", {"model": f"{model}@2"}, 6000),
            ("a", "rangeline_backlog_age_seconds", {"model": f"{model}@1"}, 4000),
        ),
    )
    probabilities = {"c" * 40: 0.75, "[red]x": 0.25}
    tracks = [Result(track="[/bold]", frame="1", error="an error " * 20)]
    tracks += [
        Result(
            track=f"{index}{'t' * 200}",
            frame="1",
            chips=10**5,
            probabilities=probabilities,
            label="c" * 40,
            in_distribution_score=-12.348,
        )
        for index in range(30)
    ]
    Console(file=(output := io.StringIO()), width=80).print(
        render_screen(build_overview(window, tracks, 0.5), 24)
    )
    assert len(output.getvalue().splitlines()) == 24
    for expected_text in (
        "[/bold]",
        "25% [red]x",
        "10,000",
        "4,000.0 s",
        "DOWN",
        "8 of 31",
        "━" * 9,
        "-12.35",
        "75%",
    ):
        assert expected_text in output.getvalue()


def test_service_metrics_port_is_rejected_as_prometheus_url(stack):
    process = run_cli(stack, "top", "--prometheus", stack.get_metrics_url("ingest"))
    assert process.returncode == 1
    assert "Is it a Prometheus" in process.stderr


def test_top_reports_that_the_stack_is_down(tmp_path):
    process = run_cli(create_settings(tmp_path), "top")
    assert process.returncode == 1
    assert "rangeline up" in process.stderr
