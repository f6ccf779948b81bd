"""A Redis and a jobs service per test module. Each test starts the workers that it needs."""

import pytest

from rangeline.shared.models import ModelStore
from support.harness import create_client, create_settings, run_local_redis, run_service


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    settings = create_settings(tmp_path_factory.mktemp("jobs"), job_niceness=1, redis_fsync="no")
    with run_local_redis(settings), run_service("jobs", settings):
        yield settings


@pytest.fixture
def jobs(settings):
    with create_client(settings) as client:
        yield client.jobs
        for job in client.jobs.list("queued") + client.jobs.list("running"):
            client.jobs.cancel(job.id)


@pytest.fixture
def store(settings):
    return ModelStore(settings.models_directory)


@pytest.fixture
def data_directory(sim_directory):
    return sim_directory / "few"
