"""Promotion, download, removal and eviction of models while the services run."""

import itertools
import os
import pty
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from rangeline import Frame
from rangeline.shared.errors import ConflictError, NotFoundError, UnavailableError
from rangeline.shared.models import ModelStore
from support.harness import (
    RANGELINE,
    build_environment,
    create_client,
    read_metric,
    run_cli_in_process,
    run_cli_json,
    run_service,
    wait_until,
)
from support.small_disk import mount_small_disk


def copy_model(store, source, name, files=None, **overrides):
    """Publish model `source` as `name`, with `files` and manifest fields replaced."""
    model = store.open_model(source)
    source_files = {file: model.read_file(file) for file in model.manifest.sha256}
    manifest = msgspec.structs.replace(model.manifest, **overrides)
    return store.publish_model(name, manifest, source_files | (files or {}))


@pytest.fixture
def store(stack):
    return ModelStore(stack.models_directory)


def test_promotion_and_rollback_under_load_fail_no_request(client, store, pixels, track):
    copy_model(store, "rlat", track)
    versions_by_path, stop_event = {"direct": [], "streamed": []}, threading.Event()

    def generate_load(path):
        numbers = itertools.takewhile(lambda _: not stop_event.is_set(), itertools.count())
        predictions = (
            client.recognize_many((pixels[0] for _ in numbers), model=track, in_flight=4)
            if path == "direct"
            else client.stream(
                (Frame(pixels[0], f"{track}/{number}", track) for number in numbers), in_flight=4
            )
        )
        versions_by_path[path].extend(
            prediction.error or prediction.version for prediction in predictions
        )

    def wait_for_version(version):
        wait_until(
            lambda: all(versions[-1:] == [version] for versions in versions_by_path.values())
        )

    first_result = client.send(Frame(pixels[0], track, track))
    with ThreadPoolExecutor() as executor:
        load_results = executor.map(generate_load, versions_by_path)
        try:
            wait_for_version(1)
            copy_model(store, "sarnet", track)
            assert client.recognize(pixels[0], model=track).version == 1
            assert client.models.promote(track).version == 2
            wait_for_version(2)
            assert client.send(Frame(pixels[1], track, track)).version == first_result.version
            client.models.promote(f"{track}@1")
            wait_for_version(1)
        finally:
            stop_event.set()
        list(load_results)
    assert {*versions_by_path["direct"], *versions_by_path["streamed"]} == {1, 2}


def test_store_cache_is_invalidated_by_the_next_change(settings, monkeypatch):
    monkeypatch.setattr("rangeline.shared.models.store._TIMESTAMP_RESOLUTION_S", 0.02)
    reader_store, writer_store = (
        ModelStore(settings.models_directory),
        ModelStore(settings.models_directory),
    )
    copy_model(writer_store, "rlat", "rlat")
    time.sleep(0.05)
    assert reader_store.open_model("rlat").version == reader_store.open_model("rlat@1").version == 1
    writer_store.promote_model("rlat", lambda model: None)
    writer_store.remove_model("rlat@1")
    for _ in "before", "after the timestamp resolution":
        assert reader_store.open_model("rlat").version == 2
        with pytest.raises(NotFoundError, match="no version 1"):
            reader_store.open_model("rlat@1")
        time.sleep(0.05)


def test_invalid_versions_cannot_be_promoted_but_a_later_valid_one_can(
    client, store, pixels, track
):
    [member] = copy_model(store, "rlat", track).manifest.members
    graph = store.open_model("rlat").read_file(member.graph_file)
    copy_model(store, "rlat", track, {member.graph_file: graph[:5000]})
    copy_model(store, "rlat", track, classes=("a", "b"))
    (copy_model(store, "rlat", track).directory / member.graph_file).write_bytes(graph[:-1])
    for version, cause in (2, "does not run"), (3, "4 logits for 2 classes"), (4, "checksum"):
        with pytest.raises(ConflictError, match=cause):
            client.models.promote(f"{track}@{version}")
        assert client.recognize(pixels[0], model=track).version == 1
    copy_model(store, "rlat", track)
    client.models.promote(track)
    assert client.recognize(pixels[0], model=track).version == 5


def test_download_matches_the_stored_model(client, store, tmp_path):
    model = store.open_model("sarnet")
    paths = client.models.download("sarnet", tmp_path)
    expected_contents = {file: model.read_file(file) for file in model.files}
    assert {path.name: path.read_bytes() for path in paths} == expected_contents
    assert store.summarize_model(model) in client.models.list()
    assert client.models.show("sarnet")["classes"] == list(model.manifest.classes)


def test_failed_download_leaves_no_file(client, store, track, tmp_path):
    *_, last_file = (model := copy_model(store, "rlat", track)).files
    (model.directory / last_file).write_bytes(b"")
    with pytest.raises(ConflictError, match="checksum"):
        client.models.download(track, tmp_path)
    assert not list(tmp_path.iterdir())


def test_download_to_a_full_disk_keeps_the_existing_files(client, tmp_path):
    with mount_small_disk(tmp_path / "disk", size_mib=8) as disk:
        paths = client.models.download("rlat", disk.root / "model")
        contents = {path: path.read_bytes() for path in paths}
        disk.fill()
        os.truncate(disk.root / "filler", (disk.root / "filler").stat().st_size - 65536)
        with pytest.raises(UnavailableError, match="No space left"):
            client.models.download("sarnet", disk.root / "model")
        assert {path: path.read_bytes() for path in (disk.root / "model").iterdir()} == contents


def publish_with_renamed_class(store, name):
    """Publish two versions, the second with one class renamed, and return that class."""
    first_class, *other_classes = copy_model(store, "rlat", name).manifest.classes
    copy_model(store, "rlat", name, classes=("renamed", *other_classes))
    return first_class


def test_remote_promotion_that_drops_classes_requires_force(client, store, track):
    missing_class = publish_with_renamed_class(store, track)
    with pytest.raises(ConflictError, match=f"{track}@1: {missing_class}.*`force`"):
        client.models.promote(track)
    assert store.get_live_version(track) == 1
    assert client.models.promote(track, force=True).version == store.get_live_version(track) == 2


def test_promote_command_names_the_force_option_without_a_terminal(settings):
    missing_class = publish_with_renamed_class(store := ModelStore(settings.models_directory), "m")
    with pytest.raises(ConflictError, match=f"m@1: {missing_class}.*--force"):
        run_cli_in_process(settings.home, "models", "promote", "m")
    assert store.get_live_version("m") == 1
    run_cli_in_process(settings.home, "models", "promote", "m", "--force")
    assert store.get_live_version("m") == 2


@pytest.mark.parametrize(
    ("reply", "options", "expected_version"), [(b"\n", [], 1), (b"y\n", ["--remote"], 2)]
)
def test_promote_command_prompts_on_a_terminal(
    stack, store, track, reply, options, expected_version
):
    missing_class = publish_with_renamed_class(store, track)
    controller, terminal = pty.openpty()
    os.write(controller, reply)
    completed = subprocess.run(
        [*RANGELINE, "models", "promote", track, *options],
        stdin=terminal,
        env=build_environment(stack),
        capture_output=True,
        text=True,
    )
    os.close(controller)
    os.close(terminal)
    assert f"{missing_class}. Promote it anyway?" in completed.stderr
    assert (completed.returncode == 0) == (expected_version == 2)
    assert store.get_live_version(track) == expected_version


def test_removed_model_still_serves_queued_frames_and_live_tracks(settings, pixels):
    store = ModelStore(settings.models_directory)
    with run_service("ingest", settings), create_client(settings) as client:
        client.submit(Frame(pixels[0], "t", "rlat", "waiting"))
        run_cli_json(settings, "models", "remove", "rlat")
        store.remove_model("sarnet")
        for marker in settings.models_directory.glob("*/*.removed"):
            os.utime(marker, (0, 0))
        with run_service("inference", settings):
            wait_until(lambda: not (settings.models_directory / "sarnet/1").exists())
            assert client.result("t", "waiting").error is None
            assert client.send(Frame(pixels[1], "t", "rlat")).chips == 2
            with pytest.raises(NotFoundError):
                client.submit(Frame(pixels[0], "new", "rlat"))


def test_loaded_models_stay_within_the_size_limit(settings, pixels):
    settings = msgspec.structs.replace(settings, max_loaded_mib=1)
    store = ModelStore(settings.models_directory)
    models = [copy_model(store, "rlat", "many") for _ in range(6)]
    with run_service("inference", settings), create_client(settings) as client:
        for model in models * 2:
            assert client.recognize(pixels[0], model=model.ref).version == model.version
        expected_count = max((1 << 20) // models[0].graph_bytes, 1)
        assert read_metric(settings, "inference", "model_loaded") == expected_count < 6
