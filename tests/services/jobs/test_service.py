"""Submitting, reading and counting jobs."""

import json
import shutil

import pytest

from rangeline.services.jobs.admission import resolve_request
from rangeline.services.runtime.redis_client import connect_redis
from rangeline.services.runtime.redis_config import get_local_password
from rangeline.shared.errors import (
    ConflictError,
    ForbiddenError,
    InvalidInputError,
    NotFoundError,
)
from rangeline.shared.models import ModelStore
from rangeline.training.requests import TrainingRequest
from support.harness import (
    create_client,
    create_settings,
    run_cli,
    run_cli_json,
    run_service,
    wait_until,
)
from support.jobs import measure_resource_usage, run_job_worker, scrape_job_metric


@pytest.fixture(scope="module")
def trained_job(settings, sim_directory):
    """The record of the job that trained `first@1`."""
    with run_job_worker(settings), create_client(settings) as client:
        data = sim_directory / "few"
        job = client.jobs.train("rlat", data=data, name="first", recipe={"epochs": 3, "seed": 7})
        return client.jobs.wait(job.id)


def test_record_has_the_provenance_to_reproduce_the_training(settings, trained_job, sim_few):
    [record] = run_cli_json(settings, "jobs", "show", trained_job.id)
    assert (record["job"], record["state"], record["model"]) == (
        trained_job.id,
        "succeeded",
        "first@1",
    )
    assert [point["number"] for point in record["curve"]] == [1, 2, 3]
    provenance = record["provenance"]
    assert (provenance["recipe"]["seed"], provenance["data_fingerprint"]) == (
        7,
        sim_few.fingerprint,
    )
    assert provenance["recipe"]["learning_rate"] > 0
    assert "torch" in provenance["libraries"]
    with connect_redis(settings) as redis:
        assert not redis.keys(f"rq:job:{trained_job.id}*")  # so RQ cannot expire the record

    assert sorted(record["result"]["class_metrics"]) == list(sim_few.classes)
    output = run_cli(settings, "jobs", "show", trained_job.id).stdout
    assert sim_few.fingerprint in output
    assert "recall after 1" in output
    table = run_cli(settings, "jobs", "list").stdout
    assert trained_job.id in table
    assert max(map(len, table.splitlines())) <= 80
    log = [
        line["text"] for line in run_cli_json(settings, "jobs", "logs", trained_job.id, "--follow")
    ]
    assert (log[0], log[-1]) == ("Queued.", "Succeeded.")
    assert "Read 24 chips." in log


def test_finished_training_cannot_be_cancelled_and_has_no_report(jobs, trained_job):
    with pytest.raises(ConflictError, match="already succeeded"):
        jobs.cancel(trained_job.id)
    with pytest.raises(NotFoundError, match="has no report"):
        jobs.report(trained_job.id)
    with pytest.raises(NotFoundError, match="has no CSV"):
        jobs.csv(trained_job.id)
    with pytest.raises(NotFoundError, match="no job"):
        jobs.report("../../secret")


def test_queued_evaluation_matches_local_evaluation(
    settings, jobs, trained_job, data_directory, tmp_path
):
    command = "evaluate", "first", "--data", data_directory, "--threshold", "0.5"
    outputs = "--report", tmp_path / "page.html", "--csv", tmp_path / "queued.csv"
    with run_job_worker(settings):
        [queued] = run_cli_json(settings, *command, "--queue", *outputs)
    assert queued["evaluation"]["model"] == "first@1"
    [local] = run_cli_json(settings, *command, "--csv", tmp_path / "local.csv")
    assert jobs.show(queued["job"]).result == local
    assert local["threshold"] == 0.5
    assert (tmp_path / "queued.csv").read_bytes() == (tmp_path / "local.csv").read_bytes()
    assert "Rangeline evaluation" in (tmp_path / "page.html").read_text()
    assert "calibration error" in run_cli(settings, "jobs", "show", queued["job"]).stdout


def test_queued_comparison_pins_and_reports_every_model(
    settings, jobs, trained_job, data_directory
):
    store = ModelStore(settings.models_directory)
    model = store.open_model("first")
    files = {file: model.read_file(file) for file in model.manifest.sha256}
    store.publish_model("copy", model.manifest, files)
    with run_job_worker(settings):
        job = jobs.wait(jobs.evaluate("first", data=data_directory, other_models=["copy"]).id)
    assert job.evaluation.other_models == ("copy@1",)
    [other] = job.result["other_models"]
    assert (other["model"], other["accuracy"]) == ("copy", job.result["accuracy"])


def test_corrupt_chip_fails_the_job_without_a_retry(
    settings, jobs, trained_job, data_directory, tmp_path
):
    corrupt_directory = shutil.copytree(data_directory, tmp_path / "broken")
    truncated_file = next(file for file in sorted(corrupt_directory.rglob("*")) if file.is_file())
    truncated_file.write_bytes(truncated_file.read_bytes()[:3000])
    with run_job_worker(settings):
        job = jobs.evaluate("first", data=corrupt_directory)
        process = run_cli(settings, "jobs", "show", job.id, "--follow", "--json")
    record = json.loads(process.stdout)
    assert (process.returncode, record["state"], record["attempts"]) == (1, "failed", 1)
    assert truncated_file.name in record["error"]


@pytest.mark.parametrize(
    ("method", "name", "options", "error", "message"),
    [
        ("train", "rlta", {}, NotFoundError, "Did you mean 'rlat'"),
        ("train", "rlat", {"data": "/no/such/directory"}, NotFoundError, "is not a directory"),
        ("train", "rlat", {"data": "/" + "x" * 5000}, NotFoundError, "is not a directory"),
        ("train", "rlat", {"name": "../up"}, InvalidInputError, "cannot be a model's name"),
        ("train", "rlat", {"recipe": {"epocs": 1}}, InvalidInputError, "Did you mean 'epochs'"),
        ("train", "rlat", {"recipe": {"x": "y" * 70_000}}, InvalidInputError, "65,536 bytes"),
        ("train", "rlat", {"recipie": {}}, InvalidInputError, "Did you mean 'recipe'"),
        ("evaluate", "absent", {}, NotFoundError, "no model named 'absent'"),
        ("evaluate", "first", {"other_models": ["absent"]}, NotFoundError, "named 'absent'"),
        ("search", "rlat", {"trials": 0}, InvalidInputError, "trials"),
        ("search", "rlat", {"space": {"optimiser": "sgd"}}, InvalidInputError, "'optimizer'"),
        ("search", "rlat", {"accelerator": "eyeris"}, NotFoundError, "Did you mean 'eyeriss'"),
        ("search", "lstm", {"search_architecture": True}, InvalidInputError, "no sizes"),
    ],
)
def test_invalid_request_is_rejected_before_queueing(
    jobs, data_directory, method, name, options, error, message
):
    valid_options = (
        {"data": data_directory}
        if method == "evaluate"
        else {"data": data_directory, "name": "rejected"}
    )
    with pytest.raises(error, match=message):
        getattr(jobs, method)(name, **valid_options | options)
    assert jobs.list("queued") == []


def test_directory_without_files_is_rejected(jobs, tmp_path):
    (tmp_path / "T72").mkdir()
    with pytest.raises(InvalidInputError, match="contains no readable file"):
        jobs.train("rlat", data=tmp_path, name="rejected")


def test_data_must_be_under_the_data_roots(tmp_path, data_directory):
    root = tmp_path / "root"
    shutil.copytree(data_directory, root / "chips")
    shutil.copytree(data_directory, tmp_path / "root-too")
    (root / "link").symlink_to(data_directory)

    def resolve_data(data, **changes):
        request = TrainingRequest(architecture="rlat", data=str(data), name="model")
        return resolve_request(request, create_settings(tmp_path, **changes)).data

    roots = {"data_roots": f"{tmp_path / 'other'}:{root}"}
    assert resolve_data(root / "chips", **roots) == str(root / "chips")
    for forbidden_directory in (
        data_directory,
        root / "link",
        root / ".." / "root-too",
        tmp_path / "absent",
    ):
        with pytest.raises(ForbiddenError, match="outside RANGELINE_DATA_ROOTS"):
            resolve_data(forbidden_directory, **roots)
    with pytest.raises(InvalidInputError, match="absolute"):
        resolve_data("chips", **roots)
    assert resolve_data(data_directory) == str(data_directory)
    with pytest.raises(ForbiddenError, match="other machines"):
        resolve_data(data_directory, host="0.0.0.0")


def test_metrics_start_at_zero_and_resource_usage_is_bounded(settings, trained_job, data_directory):
    url = f"redis://:{get_local_password(settings)}@127.0.0.1:{settings.redis_port}/1"
    isolated_settings = create_settings(settings.home, redis_url=url, max_jobs=3, job_niceness=1)
    with (
        run_service("jobs", isolated_settings) as server,
        run_job_worker(isolated_settings) as worker,
        create_client(isolated_settings) as client,
    ):
        initial_samples = scrape_job_metric(isolated_settings, "jobs")
        names = "rangeline_jobs", "rangeline_jobs_finished_total", "rangeline_trials_total"
        for name, series_count in zip(names, (5, 18, 5), strict=True):
            assert [value for key, value in initial_samples.items() if key[0] == name] == [
                0
            ] * series_count
        assert initial_samples["rangeline_job_wait_seconds_count",] == 0

        def measure_after_jobs(job_count):
            for _ in range(job_count):
                client.jobs.wait(client.jobs.evaluate("first", data=data_directory).id)
            wait_until(
                lambda: not scrape_job_metric(isolated_settings, "worker")["rangeline_worker_busy",]
            )
            return measure_resource_usage(isolated_settings, {"jobs": server, "worker": worker})

        initial_usage, final_usage = measure_after_jobs(3), measure_after_jobs(4)
        tolerance = {"series": 0, "open files": 2, "Redis keys": 4, "jobs MiB": 3, "worker MiB": 3}
        assert {
            name
            for name in initial_usage
            if final_usage[name] > initial_usage[name] + tolerance[name]
        } == set()
        final_samples = scrape_job_metric(isolated_settings, "jobs")
        assert final_samples["rangeline_jobs_finished_total", "evaluation", "succeeded"] == 7
        assert final_samples["rangeline_job_wait_seconds_bucket", "+Inf"] == 7
        assert final_samples["rangeline_jobs", "succeeded"] == len(client.jobs.list()) == 3
