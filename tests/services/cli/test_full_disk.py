"""`rangeline up` and a worker, with their home directory on a full disk."""

import json
import shutil
import subprocess

import psutil
import pytest

from rangeline import Frame
from rangeline.services.cli.launcher.status import check_processes
from rangeline.services.cli.request_files import write_report
from rangeline.services.jobs.store import JobStore
from rangeline.shared.errors import UnavailableError
from rangeline.training.requests import EvaluationRequest
from support.harness import (
    RANGELINE,
    create_client,
    create_settings,
    run_cli,
    run_process,
    wait_until,
)
from support.jobs import has_exited, run_job_worker
from support.small_disk import mount_small_disk


@pytest.fixture
def disk(tmp_path, sim_store):
    with mount_small_disk(tmp_path / "disk", 128) as disk:
        shutil.copytree(sim_store.root, disk.root / "models")
        yield disk


def test_up_reports_a_full_disk_and_recovers(disk, files):
    settings = create_settings(disk.root)

    def read_pids():
        return json.loads((disk.root / "pids.json").read_text())

    with (
        (disk.root / "up.log").open("w") as log,
        run_process(
            [*RANGELINE, "up"], settings, stdout=subprocess.PIPE, stderr=log, text=True
        ) as up,
        create_client(settings) as client,
        create_client(settings, timeout_s=2) as short_timeout_client,
    ):
        assert any("is up" in line for line in up.stdout)
        pids = read_pids()
        assert client.send(Frame(files[0], "before", "rlat")).chips == 1

        disk.fill()
        with pytest.raises(UnavailableError, match=r"disk.*full"):
            short_timeout_client.send(Frame(files[1], "during", "rlat"))
        with pytest.raises(UnavailableError, match=r"disk.*full"):
            short_timeout_client.jobs.list()
        assert "is full" in " ".join(run_cli(settings, "status", "redis").stdout.split())
        assert client.recognize(files[0], model="rlat").chips == 1
        assert [name for name, pid in pids.items() if has_exited(pid)] == ["redis"]

        psutil.Process(pids["cost"]).kill()  # its restart cannot be written to the pid file
        wait_until(lambda: has_exited(pids["cost"]))
        wait_until(lambda: check_processes(settings, ["cost"])[0].ready)

        disk.free()
        wait_until(lambda: all(status.ready for status in check_processes(settings)))
        assert client.send(Frame(files[1], "before")).chips == 2
        assert {name for name, pid in read_pids().items() if pid != pids[name]} == {"redis", "cost"}
        assert up.poll() is None


def test_job_waits_for_disk_space_without_counting_a_crash(disk, settings, sim_directory):
    settings = create_settings(disk.root, redis_url=settings.redis_url)
    job_store = JobStore(settings)
    disk.fill()
    job = job_store.submit_job(
        EvaluationRequest(model="rlat@1", data=str(sim_directory / "few"), report=True)
    )

    def read_log():
        return "\n".join(line.text for line in job_store.read_log(job.id))

    with run_job_worker(settings):
        wait_until(lambda: "No space left" in read_log(), timeout_s=120)
        assert "Waiting, because the disk is full" in read_log()
        assert not [*disk.root.glob("reports/*")]
        disk.free()
        wait_until(lambda: job_store.get_job(job.id).has_ended, timeout_s=120)
    record = job_store.get_job(job.id)
    assert (record.state, record.crashes, record.attempts) == ("succeeded", 0, 2)
    assert job_store.get_report_path(job.id).read_text().rstrip().endswith("</html>")


def test_failed_report_write_preserves_the_previous_report(disk):
    write_report("previous", path := disk.root / "report.html")
    disk.fill()
    with pytest.raises(UnavailableError, match=r"report\.html: No space left"):
        write_report("next" * 10_000, path)
    assert path.read_text() == "previous"
