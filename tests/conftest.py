"""Fixtures that every part of the suite may use."""

import fcntl
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from hypothesis import settings

from rangeline.shared.models import ModelStore
from rangeline.training.data import load_dataset
from rangeline.training.simulator import write_simulated_set
from support.harness import create_settings, run_redis_server

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

os.environ.setdefault("OMP_NUM_THREADS", "1")  # pytest already runs tests in parallel
# In a shell's background job SIGINT is ignored, which the processes under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

REFERENCE_DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def build_once(tmp_path_factory):
    """Return a function `(name, fill)` that calls `fill(directory)` in only one pytest process."""
    private_directory = tmp_path_factory.getbasetemp()
    shared_directory = (
        private_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else private_directory
    )
    if cache_directory := os.environ.get("RANGELINE_TEST_CACHE"):  # reused by later runs
        (shared_directory := Path(cache_directory)).mkdir(parents=True, exist_ok=True)

    def build_directory(name, fill):
        with (shared_directory / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (marker_path := shared_directory / f"{name}.done").exists():
                fill(shared_directory / name)
                marker_path.touch()
        return shared_directory / name

    return build_directory


@pytest.fixture(scope="session")
def real_data_directory(build_once):
    """The directory that holds mstar3/, mstar10/ and formats/. Skips the test if there is none."""
    if data_directory := os.environ.get("RANGELINE_TEST_DATA"):
        return Path(data_directory)
    if not REFERENCE_DATA.is_dir():
        pytest.skip("no real chips: set RANGELINE_TEST_DATA")
    unpack = "bash", REFERENCE_DATA / "unpack"
    return build_once(
        "real-chips", lambda directory: subprocess.run([*unpack, directory], check=True)
    )


@pytest.fixture(scope="session")
def redis_url(tmp_path_factory):
    """The URL of a real Redis. Append `/N` to select a separate database."""
    with run_redis_server(create_settings(tmp_path_factory.mktemp("redis"))) as url:
        yield url


@pytest.fixture(scope="session")
def sim_directory(build_once):
    def write_simulated_sets(directory):
        write_simulated_set(directory / "train", chips_per_vehicle=72, depression_deg=17, seed=0)
        write_simulated_set(directory / "test", chips_per_vehicle=24, depression_deg=15, seed=1)
        write_simulated_set(directory / "few", chips_per_vehicle=6, depression_deg=17, seed=2)

    return build_once("simulated", write_simulated_sets)


@pytest.fixture(scope="session")
def sim_train(sim_directory):
    return load_dataset(sim_directory / "train")


@pytest.fixture(scope="session")
def sim_test(sim_directory):
    return load_dataset(sim_directory / "test")


@pytest.fixture(scope="session")
def sim_few(sim_directory):
    return load_dataset(sim_directory / "few")


@pytest.fixture(scope="session")
def sim_store(build_once, tmp_path_factory, sim_train):
    """A store with `rlat` and `sarnet`, trained on simulated chips."""
    from rangeline.training.architectures import ARCHITECTURES
    from rangeline.training.trainer import fit_network, publish_network

    def train_models(directory):
        for name, epochs in ("rlat", 30), ("sarnet", 24):
            fitted = fit_network(
                ARCHITECTURES[name].apply_recipe_overrides({"epochs": epochs}), sim_train
            )
            publish_network(fitted, name, ModelStore(directory))

    private_directory = tmp_path_factory.mktemp("sim-home") / "models"
    return ModelStore(shutil.copytree(build_once("sim-models", train_models), private_directory))


@pytest.fixture
def empty_store(tmp_path):
    return ModelStore(tmp_path / "models")
