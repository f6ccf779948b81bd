"""Archives what a release stores, with its results, for `test_released.py`.

PYTHONPATH=tests python tests/released/make.py tests/released/VERSION.zip
"""

import os
import sys
import tempfile
import zipfile
from pathlib import Path

import msgspec
import numpy as np

from rangeline.services.jobs.store import JobStore
from rangeline.shared.models import ModelStore
from rangeline.shared.models.recognizer import Recognizer
from rangeline.shared.preprocessing import crop_centre
from rangeline.shared.readers import read_chip
from rangeline.training.search.storage import StudyStorage
from rangeline.training.simulator import VEHICLES, simulate_chip, write_simulated_set
from support.harness import (
    create_client,
    create_settings,
    run_cli_json,
    run_local_redis,
    run_service,
)
from support.jobs import run_job_worker

SEQUENCE = {"epochs": 100, "network": {"embedding": 16, "stem": [4, 4]}}
IMAGE = {"epochs": 60, "network": {"channels": [4, 4, 8]}}
SEARCHED = {
    "epochs": 3,
    "network": {"embedding": 16, "blocks": 1, "depth": 2, "expansion": 1.0},
    "front_end": {"sequence_length": 4},
}
TRACKS = [[0], [1], [0, 1, 2]]


def run_jobs(settings, data):
    """Leave one job in each state. Return Redis's content as commands, and the job records."""
    with run_service("jobs", settings), create_client(settings) as client:
        jobs, job_store = client.jobs, JobStore(settings)
        with run_job_worker(settings):
            jobs.train("rlat", data=data, name="sequence", recipe=SEQUENCE)
            jobs.wait(jobs.train("sarnet", data=data, name="image", recipe=IMAGE).id)
            jobs.evaluate("image", data=data)
            jobs.train("rlat", data=data / "tank", name="one-class")
            options = {"recipe": SEARCHED, "trials": 5, "space": {"batch_size": {"low": 32}}}
            study = jobs.wait(
                jobs.search("rlat-paper", data=data, name="found", **options).id
            ).study
        jobs.cancel(jobs.train("rlat", data=data, name="unwanted").id)
        job_id = jobs.evaluate("sequence", data=data).id
        [attempt_id] = job_store.read_document(job_id).queued_attempts
        job_store.queue.rq_queue.remove(attempt_id)
        job_store.claim_attempt(attempt_id, "host:1")
        jobs.evaluate("image", data=data)
        commands = list(generate_restore_commands(job_store.redis))
        ids = [job.id for job in jobs.list()]
        records = {job: run_cli_json(settings, "jobs", "show", job)[0] for job in ids}
        logs = {job: [line.text for line in jobs.logs(job)] for job in ids}
    return commands, {"jobs": records, "logs": logs, "study": study}


def generate_restore_commands(redis):
    for key in sorted(redis.keys()):
        match redis.type(key):
            case _ if key.startswith(b"rq:worker"):
                pass
            case b"string":
                yield "SET", key, redis.get(key)
            case b"list":
                yield "RPUSH", key, *redis.lrange(key, 0, -1)
            case b"set":
                yield "SADD", key, *redis.smembers(key)
            case b"hash":
                yield from (("HSET", key, *pair) for pair in redis.hgetall(key).items())
            case b"zset":
                members = redis.zrange(key, 0, -1, withscores=True)
                yield from (("ZADD", key, score, member) for member, score in members)
            case b"stream":
                for cursor, fields in redis.xrange(key):
                    yield "XADD", key, cursor, *(part for pair in fields.items() for part in pair)


def write_chips(directory):
    """Write three chips, quantised to a few levels so that they compress well."""
    rng = np.random.default_rng(1)
    for index, azimuth_deg in enumerate((30, 33, 36)):
        pixels = crop_centre(simulate_chip(VEHICLES[2], azimuth_deg, 17, rng).pixels, 64, 64)
        np.save(directory / f"{index}.npy", np.round(pixels * 16).astype(np.complex64))


def compute_predictions(model, directory):
    chips = [
        model.manifest.preprocess_chip(read_chip(directory / f"{n}.npy").chip) for n in range(3)
    ]
    recognitions = Recognizer(model).recognize(chips, TRACKS)
    return [
        {"track": track, "label": recognition.label, "probabilities": recognition.probabilities}
        for track, recognition in zip(TRACKS, recognitions, strict=True)
    ]


def build_archive_files(home):
    """Return the content of the archive's files, by name."""
    settings = create_settings(home)
    write_simulated_set(home / "chips", chips_per_vehicle=10, depression_deg=17, seed=0)
    with run_local_redis(settings):
        commands, expected = run_jobs(settings, home / "chips")
    write_chips(home)
    store, names = ModelStore(settings.models_directory), ("sequence", "image")
    expected["answers"] = {
        name: compute_predictions(store.open_model(name), home) for name in names
    }
    expected["trials"] = StudyStorage(settings).load_study(expected["study"]).get_finished_trials()

    def anonymize_data(data):
        if not isinstance(data, bytes):
            return data
        data = data.replace(os.fsencode(home / "chips"), b"/data/chips")
        return data.replace(os.uname().nodename.encode() + b":", b"host:")

    patterns = "*.npy", "studies/studies.db", *(f"models/{name}/1/*" for name in names)
    files = {str(f.relative_to(home)): f.read_bytes() for p in patterns for f in home.glob(p)}
    return {
        name: anonymize_data(d) if name.endswith(".json") else d for name, d in files.items()
    } | {
        "redis.msgpack": msgspec.msgpack.encode([list(map(anonymize_data, c)) for c in commands]),
        "said.json": anonymize_data(msgspec.json.encode(expected)),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, zipfile.ZipFile(sys.argv[1], "w") as archive:
        for name, data in build_archive_files(Path(directory)).items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED, 9)
