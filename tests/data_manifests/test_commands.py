"""`oodlake datasets` and `oodlake init`. Downloads come from a server on this machine."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from oodlake.data_manifests import catalogue
from oodlake.data_manifests.ready_studies import study_names
from oodlake.data_manifests.text_files import read_list
from oodlake.study import read_study
from tests.data_manifests.builders import pictures, tar_bytes, write_tree, zip_bytes

FILES = pictures("SUN/images/a.jpg", "SUN/images/b.jpg")


@pytest.fixture
def publish(monkeypatch):
    """Makes `mos-sun` a set of two images, which this test serves."""
    served, requests = {}, []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200 if served[self.path] else 404)
            self.send_header("Content-Length", str(len(served[self.path])))
            self.end_headers()
            self.wfile.write(served[self.path])

        def log_message(self, *arguments):
            pass

    def serve(name, content, checksum="right"):
        served[f"/{name}"] = content
        checksum = f"md5:{hashlib.md5(content).hexdigest()}" if checksum == "right" else checksum
        url = f"http://127.0.0.1:{server.server_port}/{name}"
        real = catalogue.manifest("mos-sun")
        changes = {
            "downloads": (catalogue.Download(url=url, checksum=checksum),),
            "keys": {**real.keys, "count": 2},
        }
        monkeypatch.setitem(catalogue.manifests(), real.name, real.model_copy(update=changes))
        return requests

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield serve
        server.shutdown()


def files_in(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


@pytest.mark.parametrize(
    ("name", "archive"),
    [("SUN.tar.gz", tar_bytes(FILES, "gz")), ("SUN.zip", zip_bytes(FILES))],
    ids=["tar", "zip"],
)
def test_a_download_is_unpacked_once_and_replaces_nothing(cli, publish, tmp_path, name, archive):
    requests = publish(name, archive)
    done = cli("datasets", "mos-sun", "--download", tmp_path)
    assert (done.status, "Terms:" in done.out) == (0, True)
    assert files_in(tmp_path / "mos") == {name: archive, **FILES}
    (tmp_path / "mos/SUN/images/a.jpg").write_bytes(b"edited")
    assert cli("datasets", "mos-sun", "--download", tmp_path).status == 0
    assert (tmp_path / "mos/SUN/images/a.jpg").read_bytes() == b"edited"
    (tmp_path / "mos" / name).write_bytes(b"mine")
    assert "not the published file" in cli("datasets", "mos-sun", "--download", tmp_path).err
    assert (tmp_path / "mos" / name).read_bytes() == b"mine"
    assert len(requests) == 1


@pytest.mark.parametrize(
    ("content", "checksum", "message", "left"),
    [
        (tar_bytes(FILES), "sha256:" + "0" * 64, "published checksum", []),
        (b"", None, "Cannot download", []),
        (tar_bytes(FILES | pictures("../../out.jpg")), "right", "leads out", ["root/mos/SUN.tar"]),
        (tar_bytes(FILES)[:1560], "right", "ends early", ["root/mos/SUN.tar"]),
    ],
    ids=["checksum", "absent", "escape", "short"],
)
def test_a_bad_download_unpacks_nothing(cli, publish, tmp_path, content, checksum, message, left):
    publish("SUN.tar", content, checksum)
    done = cli("datasets", "mos-sun", "--download", tmp_path / "root")
    assert (done.status, message in done.err) == (2, True)
    assert list(files_in(tmp_path)) == left


def test_without_a_checksum_the_count_is_still_checked(cli, publish, tmp_path):
    publish("SUN.tar", tar_bytes(pictures("SUN/images/a.jpg")), None)
    done = cli("datasets", "mos-sun", "--download", tmp_path)
    assert "No checksum is known" in done.out
    assert (done.status, "holds 1 images, not 2" in done.err) == (2, True)


def test_listing_and_describing(cli, tmp_path):
    rows = {line.split()[0]: line.split() for line in cli("datasets").out.splitlines()[1:]}
    assert list(rows) == list(catalogue.manifests())
    assert rows["imagenet-r"][1:4] == ["covariate", "30,000", "yes"]
    described = cli("datasets", *rows).out
    assert "CC BY 4.0" in described
    assert "million tiny" not in described.lower()
    assert "Did you mean 'ninco'" in cli("datasets", "NINKO").err
    assert "no public download" in cli("datasets", "imagenet-val", "--download", tmp_path).err
    assert cli("datasets", "--download", tmp_path).status == 2


@pytest.mark.parametrize("name", study_names())
def test_every_ready_study_parses_and_its_parts_fit(cli, tmp_path, name):
    from oodlake.metrics.detectors import detector_class

    root = tmp_path / 'the "data" \\ root'
    data = [] if name == "starter" else ["--data", root]
    assert cli("init", name, "--to", tmp_path, *data).status == 0
    study = read_study(tmp_path / "study.toml")
    for dataset in study.datasets.values():
        if dataset.manifest and dataset.path:
            assert Path(dataset.path) == root / catalogue.manifest(dataset.manifest).home
    for model in study.models.values():
        if model.class_names:
            extra = model.head in ("background", "shared")
            assert len(read_list(model.class_names)) + extra == model.args["num_classes"]
    for entry in study.settings.detectors:
        table = entry if isinstance(entry, dict) else {"name": entry}
        grid = detector_class(table["name"]).grid
        assert all(key in grid for key, value in table.items() if value == "auto")


def test_the_papers_studies_are_whole(cli, tmp_path, monkeypatch):
    def study(name):
        assert "Set OODLAKE_DATA" in cli("init", name, "--to", tmp_path / f"{name}.toml").out
        return read_study(tmp_path / f"{name}.toml")

    monkeypatch.setenv("OODLAKE_DATA", "/data")
    averly = study("averly-chao")
    assert (len(averly.models), len(averly.sets("covariate")), len(averly.sets("semantic"))) == (
        9,
        4,
        8,
    )
    assert [d.name for d in averly.sets() if d.classes] == ["imagenet_r", "imagenet_a"]
    ten, hundred = study("bitterwolf-cifar10"), study("bitterwolf-cifar100")
    assert set(ten.datasets) - set(hundred.datasets) == {"celeba"}
    assert [d.name for d in ten.sets() if not d.in_mean] == ["openimages"]
    openood = study("openood-cifar10")  # it shares its class list with a study written above
    assert [d.suite for d in openood.sets("semantic")] == ["near"] * 2 + ["far"] * 4
    assert [d.name for d in openood.sets(tune=True)] == ["val", "val_tin"]


def test_init_never_overwrites(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(write_tree(tmp_path, {"cifar10_classes.txt": "mine"}))
    assert "cifar10_classes.txt exists" in cli("init", "openood-cifar10").err
    assert cli("init").status == 0
    before = files_in(tmp_path)
    assert [cli("init", name).status for name in ("starter", "openood-cifar100", "no")] == [2, 2, 2]
    assert files_in(tmp_path) == before
    assert before["cifar10_classes.txt"] == b"mine"
