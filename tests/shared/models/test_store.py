"""The model store with damaged entries, a full disk, and promotions that drop classes."""

import os
import shutil
import subprocess
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rangeline.shared.errors import (
    ConflictError,
    InvalidInputError,
    NotFoundError,
    UnavailableError,
)
from rangeline.shared.models import Manifest, Member, ModelRef, ModelStore
from rangeline.shared.preprocessing import ImagePreprocessor
from support.harness import run_cli_in_process
from support.small_disk import mount_small_disk

MEMBER = Member(
    name="network", architecture="any", preprocessor=ImagePreprocessor(rows=16, columns=16)
)


def publish_version(store, name, classes=("a", "b")):
    manifest = Manifest(classes=classes, members=(MEMBER,))
    return store.publish_model(name, manifest, {MEMBER.graph_file: bytes(8192)})


def promote_version(store, ref, **options):
    return store.promote_model(ref, lambda model: None, **options)


def replace_with_directory(path):
    path.unlink(missing_ok=True)
    path.mkdir()
    (path / "file").touch()


def replace_with_symlink(path, target):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    path.symlink_to(target)


def set_live_to_removed_version(directory):
    (directory / "live").write_text("1\n")
    (directory / "1.removed").touch()


@pytest.fixture
def store(empty_store):
    """Two versions each of `healthy` and `other`, neither of which was promoted."""
    for name in "healthy", "healthy", "other", "other":
        publish_version(empty_store, name)
    return empty_store


DAMAGE_FUNCTIONS = {
    "empty live file": lambda root: (root / "live").touch(),
    "binary live file": lambda root: (root / "live").write_bytes(b"\xff\0\0"),
    "negative live version": lambda root: (root / "live").write_text("-1"),
    "overlong live version": lambda root: (root / "live").write_text("9" * 5000),
    "missing live version": lambda root: (root / "live").write_text("7\n"),
    "removed live version": set_live_to_removed_version,
    "live is a directory": lambda root: replace_with_directory(root / "live"),
    "live is a dangling symlink": lambda root: replace_with_symlink(root / "live", "missing"),
    "live is a symlink loop": lambda root: replace_with_symlink(root / "live", "live"),
    "first version deleted": lambda root: shutil.rmtree(root / "1"),
    "first version is a dangling symlink": lambda root: replace_with_symlink(root / "1", "missing"),
    "first version is a symlink loop": lambda root: replace_with_symlink(root / "1", "1"),
    "missing manifest": lambda root: (root / "1/manifest.json").unlink(),
    "empty manifest": lambda root: (root / "1/manifest.json").write_text(""),
    "manifest is a directory": lambda root: replace_with_directory(root / "1/manifest.json"),
    "unreadable manifest": lambda root: replace_with_symlink(
        root / "1/manifest.json", "manifest.json"
    ),
    "manifest is not UTF-8": lambda root: (root / "1/manifest.json").write_bytes(
        b'{"format": 3, "classes": ["\xff"]}'
    ),
    "manifest without members": lambda root: (root / "1/manifest.json").write_text(
        '{"format": 3, "classes": ["a"], "members": []}'
    ),
}


@pytest.mark.parametrize("repair", ["promote", "remove"])
@pytest.mark.parametrize("damage", DAMAGE_FUNCTIONS)
def test_damage_is_isolated_reported_and_repairable(store, damage, repair, caplog):
    DAMAGE_FUNCTIONS[damage](store.root / "other")
    summaries = [store.summarize_model(model) for model in store.list_models()]
    live_versions = [(summary.name, summary.version) for summary in summaries if summary.live]
    assert live_versions == [("healthy", 1)]
    assert "other" in caplog.text
    assert promote_version(store, "healthy").ref == store.open_model("healthy").ref == "healthy@2"
    with pytest.raises(ConflictError, match="other"):
        store.open_model("other")
    assert store.open_model("other@2").version == 2

    if repair == "promote":
        promote_version(store, "other")
        assert store.open_model("other").version == 2
    else:
        store.remove_model("other")
        assert store.list_names() == ["healthy"]
        publish_version(store, "other")
        assert promote_version(store, "other").version == store.open_model("other").version == 3


def test_incomplete_version_directory_does_not_break_the_commands(sim_store, tmp_path):
    root = shutil.copytree(sim_store.root, tmp_path / "models")
    (root / "other/1").mkdir(parents=True)
    assert "rlat@1" in run_cli_in_process(tmp_path, "models", "list").stdout
    assert "rlat@1 is live" in run_cli_in_process(tmp_path, "models", "promote", "rlat@1").stdout
    with pytest.raises(ConflictError, match=r"other@1 is damaged: manifest\.json"):
        run_cli_in_process(tmp_path, "models", "show", "other")
    assert "Removed other@1" in run_cli_in_process(tmp_path, "models", "remove", "other").stdout


def test_unreadable_model_directory_is_reported(store, caplog):
    replace_with_symlink(store.root / "other", "other")
    assert [model.ref for model in store.list_models()] == ["healthy@1", "healthy@2"]
    assert "other" in caplog.text
    with pytest.raises(ConflictError, match=r"cannot read .*other"):
        store.open_model("other")


def test_unrecognised_entries_are_ignored_and_never_purged(store):
    directory = store.root / "other"
    unrelated_directories = [directory / "notes", store.root / "other copy/1"]
    for path in unrelated_directories:
        path.mkdir(parents=True)
    for path in store.root / "README", directory / "7", directory / "notes.removed":
        path.touch()
        os.utime(path, (0, 0))
    (directory / "8.removed").symlink_to("missing")
    store.purge_removed_models(in_use=())
    assert all(path.is_dir() for path in unrelated_directories)
    assert store.list_names() == ["healthy", "other"]
    assert promote_version(store, "other").version == 2
    assert publish_version(store, "other").version == 9


def test_publishing_does_not_satisfy_a_dangling_live_file(store):
    (store.root / "other/live").write_text("3\n")
    assert publish_version(store, "other").version == 4
    assert store.get_live_version("other") is None


def test_first_version_after_removing_all_is_live(store):
    promote_version(store, "other@2")
    store.remove_model("other")
    with pytest.raises(NotFoundError):
        store.open_model("other")
    assert publish_version(store, "other").ref == store.open_model("other").ref == "other@3"


def test_promotion_that_drops_classes_requires_force(store):
    publish_version(store, "other", classes=("a", "c"))
    publish_version(store, "other", classes=("c", "a", "root"))
    with pytest.raises(ConflictError, match=r"other@3 lacks .* other@1: b\. .*`force`"):
        promote_version(store, "other@3")
    assert store.get_live_version("other") == 1
    promote_version(store, "other@3", force=True)
    assert promote_version(store, "other@4").version == store.get_live_version("other") == 4


def test_writes_to_a_full_disk_fail_cleanly_and_succeed_once_space_is_freed(tmp_path):
    with mount_small_disk(tmp_path / "disk", size_mib=1) as disk:
        store = ModelStore(disk.root / "models")
        for _ in range(3):
            publish_version(store, "m")
        paths_before = set(store.root.rglob("*"))
        disk.fill()
        with pytest.raises(UnavailableError, match="No space left"):
            publish_version(store, "m")
        with pytest.raises(UnavailableError, match="No space left"):
            promote_version(store, "m")
        assert set(store.root.rglob("*")) == paths_before
        assert store.remove_model("m@2") == ["m@2"]  # a marker needs no data block
        disk.free()
        assert publish_version(store, "m").version == promote_version(store, "m").version == 4


def test_removal_interrupted_by_inode_exhaustion_keeps_the_live_version(tmp_path):
    with mount_small_disk(tmp_path / "disk", size_mib=1) as disk:
        store = ModelStore(disk.root / "models")
        for _ in range(3):
            publish_version(store, "m")
        usage = os.statvfs(disk.root)
        option = f"remount,nr_inodes={usage.f_files - usage.f_ffree + 1}"
        subprocess.run(["mount", "-o", option, disk.root], check=True)
        with pytest.raises(UnavailableError, match="No space left"):
            store.remove_model("m")
        assert store.list_versions("m") == [1, 2]
        assert store.open_model("m").version == 1


@given(st.text("aZ0 19@.-/\n²", max_size=8))
def test_model_ref_round_trips_or_is_rejected(text):
    with suppress(InvalidInputError):
        assert str(ModelRef.parse(text)) == text


@pytest.mark.parametrize("text", ["", "m@", "m@0", "m@01", "m@1@2", "../m", "m" * 65])
def test_invalid_model_ref_is_rejected(text):
    with pytest.raises(InvalidInputError):
        ModelRef.parse(text)
