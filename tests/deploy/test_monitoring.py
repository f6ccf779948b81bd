"""`rangeline up --prometheus` under traffic, read by the dashboards' queries and by `top`."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from rangeline import Frame
from rangeline.deploy.dashboards import render_dashboards
from rangeline.services.cli.launcher.local_prometheus import get_prometheus_url
from rangeline.services.cli.launcher.status import check_processes
from rangeline.shared.errors import NotFoundError
from rangeline.shared.settings import SERVICES, Settings
from support.harness import RANGELINE, create_client, create_settings, run_process, wait_until
from support.promql import query_by_label, query_series

ROOT = Path(__file__).parents[2]
DASHBOARDS = {p.name: p.read_text() for p in (ROOT / "deploy/grafana/dashboards").glob("*.json")}
ALERTS = (ROOT / "deploy" / "prometheus" / "alerts.yml").read_text()
MANUAL = ROOT / "docs" / "reference.md"


def list_dashboard_queries():
    return {
        re.sub(r"\$__(rate_interval|range)", "5m", target["expr"])
        for dashboard in DASHBOARDS.values()
        for panel in json.loads(dashboard)["panels"]
        for target in panel["targets"]
    }


def test_dashboard_links_have_the_default_placement():
    links = [link for dashboard in DASHBOARDS.values() for link in json.loads(dashboard)["links"]]
    assert len(links) == len(DASHBOARDS)
    assert not any("placement" in link for link in links)


def send_traffic(client, chips, sent_counts):
    frames = [Frame(chip, f"track-{n % 3}", "rlat") for n, chip in enumerate(chips)]
    assert all(result.chips for result in client.stream(frames))
    assert not client.submit(frames[0])
    assert next(client.stream([Frame(b"no chip", "track-0")])).error
    client.recognize(chips[0], model="rlat")
    with pytest.raises(NotFoundError):
        client.recognize(chips[0], model="absent")
    client.cost.estimate("rlat")
    sent_counts.update(accepted=len(frames), duplicate=1, invalid=1)


def read_first_busy_overview(top):
    overviews = map(json.loads, top.stdout)
    return next(o for o in overviews if o["frames_per_s"]["answered"] and len(o["tracks"]) == 3)


def scrape_every_second(settings):
    """Shorten Prometheus's scrape interval to 1 s, which shortens the test."""
    path = settings.home_directory / "prometheus" / "prometheus.yml"
    path.write_text(path.read_text().replace('"5s"', '"1s"'))
    os.kill(check_processes(settings, ["prometheus"])[0].pid, signal.SIGHUP)


def test_every_query_has_data_and_the_counters_add_up(tmp_path, sim_store, sim_few):
    shutil.copytree(sim_store.root, tmp_path / "models")
    settings, sent_counts = create_settings(tmp_path, job_niceness=0), Counter()
    url, chips = get_prometheus_url(settings), [example.path for example in sim_few.examples[:6]]
    with ThreadPoolExecutor() as threads, ExitStack() as exit_stack:
        log = exit_stack.enter_context((tmp_path / "log").open("w"))
        command = [*RANGELINE, "up", "--prometheus"]
        exit_stack.enter_context(
            run_process(command, settings, stdout=subprocess.DEVNULL, stderr=log)
        )
        wait_until(lambda: check_processes(settings, ["prometheus"])[0].ready)
        scrape_every_second(settings)
        wait_until(
            lambda: query_by_label(url, "service", "up == 1").keys() == {*SERVICES, "worker"}
        )
        wait_until(lambda: all(status.ready for status in check_processes(settings)))

        client = exit_stack.enter_context(create_client(settings))
        job = client.jobs.train("rlat", data=sim_few.root, name="long", recipe={"epochs": 1000})
        commands = [
            [*RANGELINE, "top", "--json", *options] for options in ([], ["--prometheus", url])
        ]
        tops = [
            exit_stack.enter_context(run_process(c, settings, stdout=subprocess.PIPE))
            for c in commands
        ]
        overviews = [threads.submit(read_first_busy_overview, top) for top in tops]

        without_data, deadline_s = list_dashboard_queries(), time.monotonic() + 120
        without_data |= {"rangeline_training_loss", "rangeline_training_validation_accuracy_ratio"}
        while without_data or not all(overview.done() for overview in overviews):
            assert time.monotonic() < deadline_s, without_data
            send_traffic(client, chips, sent_counts)
            without_data = {query for query in without_data if not query_series(url, query)}
            time.sleep(0.5)
        assert (tmp_path / "log").read_text() == ""
        client.jobs.cancel(job.id)

        for overview in (future.result() for future in overviews):
            assert all(service["ready"] for service in overview["services"].values())
            assert overview["latency"]["whole_way"]["mean_s"] > 0
            assert overview["models"].keys() == {"rlat"}
            assert {result["track"] for result in overview["tracks"]} == {
                f"track-{n}" for n in "012"
            }

        def query_counters():
            return (
                query_by_label(url, "outcome", "rangeline_frames_total"),
                query_by_label(url, "path", "sum by (path) (rangeline_recognitions_total)"),
                query_by_label(url, "service", "rangeline_frame_duration_seconds_count > 0"),
                query_by_label(url, "service", 'rangeline_backlog_frames{model="rlat@1"}'),
            )

        expected = (
            {**sent_counts, "refused": 0},
            {"stream": sent_counts["accepted"], "direct": sent_counts["duplicate"]},
            {"inference": sent_counts["accepted"]},
            {"ingest": 0, "inference": 0},
        )
        wait_until(lambda: query_counters() == expected)
        assert not query_series(url, 'ALERTS{alertstate="firing", alertname!="SlowAnswers"}')
        assert not query_series(url, "rangeline_ready == 0")

        # Counted, since a job's gauges are NaN once it has ended.
        exported = query_by_label(
            url, "__name__", 'count by (__name__) ({__name__=~"rangeline_.*"})'
        )
        exported = {re.sub("_(bucket|count|sum)$", "", name) for name in exported}
        assert exported == set(re.findall(r"^\| `(rangeline_\w+)`", MANUAL.read_text(), re.M))
        assert set(re.findall(r"(?<!:)(rangeline_\w+?)(?:_bucket)?\b", ALERTS)) <= exported


def test_committed_dashboards_are_current():
    assert render_dashboards() == DASHBOARDS, "run python -m rangeline.deploy.dashboards"


def test_the_manual_lists_every_setting():
    listed = re.findall(r"^\| `RANGELINE_(\w+)` \|", MANUAL.read_text(), re.M)
    assert sorted(listed) == sorted(name.upper() for name in Settings.__struct_fields__)
