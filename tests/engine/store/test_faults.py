"""After any fault, the next run gives an undisturbed run's metrics, or names the damage."""

import errno
import itertools
import os
import re
import shutil
import subprocess
import sys

import pytest

import oodlake
from oodlake.data_manifests.locations import DiskLocation
from tests.engine.store import quick_runs
from tests.studies import SETS, Classifier, assert_same_metrics, edit, write_study

FAULTS = {
    "lost": lambda file: file.unlink(),
    "cut": lambda file: file.write_bytes(file.read_bytes()[:-7]),
    "emptied": lambda file: file.write_bytes(b""),
    "flipped": lambda file: file.write_bytes(flipped(file.read_bytes())),
}


def flipped(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@pytest.fixture
def study(tmp_path, monkeypatch):
    quick_runs.stand_in(monkeypatch.setattr)
    study = write_study(tmp_path / "project", count=18)
    edit(study, '"max_logit", "energy", ', "")
    return study


@pytest.fixture
def expected(study, tmp_path):
    return oodlake.run(study, store=tmp_path / "undisturbed", results=tmp_path / "expected")


def in_children(*words):
    subprocess.run([sys.executable, quick_runs.__file__, *map(str, words)], check=True, timeout=500)


def one_of_each_kind(store):
    files = (file for file in sorted(store.rglob("*")) if file.is_file())
    kinds = {re.sub(r"[0-9a-f]{32}", "", str(f.relative_to(store))): f for f in files}
    return list(kinds.values())


def test_kill_9_at_100_random_moments(study, expected, tmp_path, cli):
    in_children("kills", study, tmp_path, 100)
    stores = sorted(tmp_path.glob("s[0-9]*"))
    assert len(stores) >= 20
    for store in stores:
        assert_same_metrics(oodlake.load_results(tmp_path / f"r{store.name[1:]}"), expected)
        assert cli("gc", store, "--grace", 0).status == 0
        assert cli("verify", store).status == 0
        assert len(list(store.glob("outputs/*/shards/*/rows.parquet"))) == len(
            list(store.glob("outputs/*/commits/*"))
        )


@pytest.mark.parametrize("shares", [["0/2", "1/2"], ["0/1", "0/1", "0/2", "1/3"]])
def test_s2_writers_at_once_with_gc_beside_them(study, expected, tmp_path, cli, shares):
    in_children("crowd", study, tmp_path, *shares)
    assert cli("evaluate", study, "--store", tmp_path / "store").status == 0
    assert_same_metrics(oodlake.load_results(study.parent / "results/study"), expected)


def test_a_full_disk(study, expected, tmp_path, cli, monkeypatch):
    for room in (0, 3, 20, 41, 77, 150, 260, 330, 400):
        syncs = itertools.count()

        def fsync(descriptor, syncs=syncs, room=room):
            if next(syncs) >= room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            done = cli("run", study, "--store", tmp_path / f"s{room}")
        assert done.status == 0 or (done.status, "No space left" in done.err) == (2, True)
        assert done.status == 2 or room > 150
        assert_same_metrics(oodlake.run(study, store=tmp_path / f"s{room}"), expected)


def test_a_commit_that_reports_failure_but_happened_is_kept(study, expected, monkeypatch):
    create = DiskLocation._create

    def as_on_nfs(location, content):
        create(location, content)
        raise FileExistsError

    monkeypatch.setattr(DiskLocation, "_create", as_on_nfs)
    assert_same_metrics(oodlake.run(study), expected)


@pytest.mark.parametrize("fault", FAULTS)
def test_damage_to_any_file_of_extracted_outputs(study, expected, tmp_path, cli, fault):
    for file in one_of_each_kind(tmp_path / "undisturbed"):
        store = tmp_path / "store"
        shutil.rmtree(store, ignore_errors=True)
        shutil.copytree(tmp_path / "undisturbed", store)
        FAULTS[fault](damaged := store / file.relative_to(tmp_path / "undisturbed"))
        shard = re.search(r"shards/\w+", str(file))
        if shard:
            assert cli("verify", store).status == 1
            shutil.rmtree(store / "cache")
        done = cli("run", study, "--store", store)
        if done.status != 0:
            assert (done.status, (shard[0] if shard else file.name) in done.err) == (2, True)
            if file.name == "format.json":
                damaged.unlink()
            assert cli("verify", store, "--repair").status == 0
            assert (
                int(re.search(r"Sent (\d+)", cli("extract", study, "--store", store).out)[1]) <= 7
            )
            assert cli("run", study, "--store", store).status == 0
        assert_same_metrics(oodlake.load_results(study.parent / "results/study"), expected)


@pytest.mark.parametrize("fault", ["lost", "cut"])
def test_s1_a_bad_chunk_is_named_though_every_score_is_cached(study, cli, fault):
    oodlake.run(study)
    chunk = next(study.parent.glob("store/outputs/*/shards/*/features/c/0/0"))
    FAULTS[fault](chunk)
    done = cli("evaluate", study)
    assert (done.status, str(chunk.parents[3]) in done.err) == (2, True)


@pytest.mark.parametrize("fault", ["lost", "flipped"])
def test_damaged_imports_are_named_and_never_dropped(store, tmp_path, cli, fault):
    net, folder = Classifier(), tmp_path / "store"
    net.fill(store, count=40)
    store.add_outputs("net", "val", **net.outputs(9), append=True)
    expected = oodlake.evaluate(store, **SETS)
    for file in one_of_each_kind(folder):
        if "/val-" not in str(file) and file.name != "model.json" and file.parent.name != "blobs":
            continue
        content = file.read_bytes()
        FAULTS[fault](file)
        shutil.rmtree(folder / "cache", ignore_errors=True)
        before = [f for f in sorted((folder / "imports").rglob("*")) if f.is_file()]
        status = cli("verify", folder, "--repair").status
        cli("gc", folder, "--grace", 0)
        assert [f for f in sorted((folder / "imports").rglob("*")) if f.is_file()] == before
        assert status == (file.name != "latest.json")
        if file.name in ("latest.json", "zarr.json"):  # evaluation can do without these
            assert_same_metrics(oodlake.evaluate(store, **SETS), expected)
        else:
            with pytest.raises(oodlake.errors.DamagedError, match=r"shard|missing|checksum"):
                oodlake.evaluate(store, **SETS)
        file.write_bytes(content)


def test_gc_spares_young_unfinished_attempts(study, cli):
    oodlake.run(study)
    store = study.parent / "store"
    next(store.glob("outputs/*/commits/*")).unlink()
    count = len(list(store.rglob("rows.parquet")))
    for words, left in (
        ((), count),
        (("--grace", 0, "--dry-run"), count),
        (("--grace", 0), count - 1),
    ):
        assert cli("gc", store, *words).status == 0
        assert len(list(store.rglob("rows.parquet"))) == left
