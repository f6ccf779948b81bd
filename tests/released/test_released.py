"""What each release stored still opens and gives its recorded results. See `make.py`."""

import json
import os
import zipfile
from pathlib import Path

import msgspec
import pytest

from rangeline.services.jobs.transaction import LEASES_KEY
from rangeline.services.runtime.redis_client import connect_redis
from rangeline.shared.models import ModelStore
from rangeline.shared.models.recognizer import Recognizer, validate_model
from rangeline.shared.readers import read_chip
from rangeline.shared.schema import to_record
from rangeline.training.requests import SearchRequest
from rangeline.training.search.config import build_search_config
from rangeline.training.search.storage import StudyStorage
from support.harness import create_client, create_settings, run_local_redis, run_service
from support.jobs import run_job_worker


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*.zip")), ids=lambda file: file.stem)
def settings(request, tmp_path):
    zipfile.ZipFile(request.param).extractall(tmp_path)
    return create_settings(tmp_path, redis_fsync="no")


@pytest.fixture
def expected(settings):
    return json.loads((settings.home_directory / "said.json").read_text())


def select_released_fields(current, released):
    """Return `current` as JSON values, without the fields that `released` lacks."""
    current = json.loads(msgspec.json.encode(current))
    if isinstance(released, dict) and isinstance(current, dict):
        return {
            key: select_released_fields(current.get(key), value) for key, value in released.items()
        }
    if isinstance(released, list) and isinstance(current, list):
        return [select_released_fields(*pair) for pair in zip(current, released, strict=True)]
    return current


@pytest.mark.parametrize("name", ["sequence", "image"])
def test_model_gives_its_recorded_results(settings, expected, name):
    model = ModelStore(settings.models_directory).open_model(name)
    validate_model(model)
    written = json.loads(model.read_file("manifest.json"))
    assert select_released_fields(model.manifest, written) == written

    chips = [read_chip(file).chip for file in sorted(settings.home_directory.glob("*.npy"))]
    preprocessed_chips = [model.manifest.preprocess_chip(chip) for chip in chips]
    for prediction in expected["answers"][name]:
        [recognition] = Recognizer(model).recognize(preprocessed_chips, [prediction["track"]])
        assert recognition.label == prediction["label"]
        assert recognition.probabilities == pytest.approx(prediction["probabilities"], abs=1e-4)


def test_same_search_resumes_its_stored_study(settings, expected):
    [job] = [job for job in expected["jobs"].values() if job["kind"] == "search"]
    request_fields = job["search"] | {"data": str(settings.home_directory)}
    plan = build_search_config(to_record(request_fields, SearchRequest))
    assert plan.get_study_name(job["provenance"]["data_fingerprint"]) == expected["study"]
    study = StudyStorage(settings).open_study(expected["study"], has_cost=False)
    assert (
        select_released_fields(study.get_finished_trials(), expected["trials"])
        == expected["trials"]
    )


def test_job_records_open_and_unfinished_jobs_run(settings, expected, sim_directory):
    commands = msgspec.msgpack.decode((settings.home_directory / "redis.msgpack").read_bytes())
    with (
        run_local_redis(settings),
        connect_redis(settings) as redis,
        create_client(settings) as client,
    ):
        for command in commands:
            redis.execute_command(*command)
        [lease] = redis.zrange(LEASES_KEY, 0, -1)
        redis.zadd(LEASES_KEY, {lease: 2**40})
        with run_service("jobs", settings):
            assert [job.id for job in client.jobs.list()] == list(expected["jobs"])
            for job, record in expected["jobs"].items():
                shown = client.jobs.show(job)
                current = msgspec.to_builtins(shown) | {"job": shown.id, "kind": shown.kind}
                assert select_released_fields(current, record) == record
                assert [line.text for line in client.jobs.logs(job)] == expected["logs"][job]

            unfinished = client.jobs.list("queued") + client.jobs.list("running")
            for key in redis.keys("rangeline:1:job:*"):
                redis.set(
                    key, redis.get(key).replace(b"/data/chips", os.fsencode(sim_directory / "few"))
                )
            redis.zadd(LEASES_KEY, {lease: 0})
            with run_job_worker(settings):
                finished = [client.jobs.wait(job.id) for job in unfinished]
    assert [(job.model, job.attempts) for job in finished] == [("image@1", 1), ("sequence@1", 2)]
