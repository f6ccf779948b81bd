"""A shared running stack for tests that only use it, and settings for tests that break theirs."""

import itertools
import shutil
import uuid

import pytest
import redis

from rangeline.services.cli.launcher.status import check_processes
from rangeline.shared.models import ModelStore
from rangeline.shared.preprocessing import crop_centre
from rangeline.shared.readers import read_chip
from rangeline.training.export.ensembles import build_ensemble
from support.harness import (
    RANGELINE,
    create_client,
    create_settings,
    publish_with_preprocessor,
    run_process,
    wait_until,
)

_DATABASES = itertools.cycle(range(1, 15))


def _populate_home(home, store):
    shutil.copytree(store.root, home / "models")
    copied_store = ModelStore(home / "models")
    publish_with_preprocessor(copied_store, "looks", trained_on="complex", looks=4)
    build_ensemble(["rlat", "sarnet"], "both", copied_store)
    return home


@pytest.fixture(scope="session")
def stack(tmp_path_factory, sim_store, redis_url):
    """The settings of a running `rangeline up` with `rlat`, `looks`, `sarnet` and `both`."""
    home = _populate_home(tmp_path_factory.mktemp("home"), sim_store)
    settings = create_settings(home, redis_url=f"{redis_url}/0")
    with run_process([*RANGELINE, "up"], settings) as up:
        wait_until(
            lambda: up.poll() is not None or all(s.ready for s in check_processes(settings)), 120
        )
        assert up.poll() is None
        yield settings


@pytest.fixture(scope="session")
def client(stack):
    with create_client(stack) as client:
        yield client


@pytest.fixture
def settings(tmp_path, sim_store, redis_url):
    """The same models, an empty database and free ports, with nothing running."""
    url = f"{redis_url}/{next(_DATABASES)}"
    redis.Redis.from_url(url).flushdb()
    return create_settings(_populate_home(tmp_path / "home", sim_store), redis_url=url)


@pytest.fixture
def track():
    return f"track-{uuid.uuid4().hex[:8]}"


@pytest.fixture(scope="session")
def files(sim_test):
    """Every simulated test chip, vehicle by vehicle in azimuth order."""
    return [
        sim_test.examples[index].path for chips in sim_test.group_by_vehicle() for index in chips
    ]


@pytest.fixture(scope="session")
def pixels(files):
    """The chips of `files` as arrays, cropped to 64×64."""
    return [crop_centre(read_chip(file).chip.pixels, 64, 64) for file in files]
