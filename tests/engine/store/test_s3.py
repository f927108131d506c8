"""Against a SeaweedFS server that the tests start on the loopback address."""

import os
import random
import shutil
import socket
import subprocess
import threading
import time

import pytest

import oodlake
from oodlake.data_manifests import s3
from oodlake.data_manifests.locations import locate
from oodlake.store import shards
from oodlake.store.pools import Pool
from tests.studies import assert_same_metrics, edit

pytestmark = pytest.mark.skipif(not shutil.which("weed"), reason="SeaweedFS is not installed")
KEY, SECRET = "AKIATESTKEY7Q2", "test-secret-5f1d9c"


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Server:
    def __init__(self, folder):
        self.folder = folder
        base = random.SystemRandom().randrange(11_000, 20_000)  # each also takes its port + 10,000
        self.ports = {part: base + n for n, part in enumerate(("master", "volume", "filer", "s3"))}
        self.environment = {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.ports['s3']}",
        }

    def start(self):
        command = [
            *("weed", "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *("-master.telemetry=false", "-s3.port.iceberg=0", f"-dir={self.folder}"),
            *("-master.volumeSizeLimitMB=64", "-volume.max=100", "-volume.preStopSeconds=0"),
            *(f"-{part}.port={port}" for part, port in self.ports.items()),
        ]
        with (self.folder / "log").open("a") as log:
            environment = os.environ | self.environment
            self.process = subprocess.Popen(command, cwd=self.folder, env=environment, stderr=log)
        deadline = time.monotonic() + 90
        while not is_listening(self.ports["s3"]):
            assert self.process.poll() is None, (self.folder / "log").read_text()
            assert time.monotonic() < deadline
            time.sleep(0.1)

    def stop(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("seaweed"))
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in server.environment.items():
            patch.setenv(name, value)
        try:
            server.start()
            locate("s3://bucket/first").write(b"creates the bucket")
            yield server
        finally:
            server.stop()


def upload(folder, url):
    for file in folder.rglob("*"):
        if file.is_file():
            (locate(url) / file.relative_to(folder).as_posix()).write(file.read_bytes())


def test_images_store_results_and_guard_in_s3(server, study, cli, tmp_path):
    (study.parent / "images/textures/3_0.png").rename(
        study.parent / "images/textures/a b+%2F é.png"
    )
    expected = oodlake.run(study)
    upload(study.parent / "images", "s3://bucket/images")
    shutil.make_archive(tmp_path / "up/val", "gztar", study.parent / "images/val")
    shutil.make_archive(tmp_path / "up/train", "zip", study.parent / "images/train")
    upload(tmp_path / "up", "s3://bucket/images")
    edit(study, '"images/', '"s3://bucket/images/')
    edit(study, "/val", "/val.tar.gz")
    edit(study, "/train", "/train.zip")
    store, results = "s3://bucket/store", "s3://bucket/results"
    commands = [
        ("run", study, "--store", store, "--results", results),
        ("export", results, "--detector", "vim", "-o", "s3://bucket/guard"),
        ("report", results),
        ("gc", store, "--grace", 0, "--cache"),
        ("verify", store),
        ("ls", store),
        ("extract", study, "--store", store),
    ]
    runs = [cli(*words) for words in commands]
    assert [done.status for done in runs] == [0] * len(runs), [done.err for done in runs]
    assert "Sent 0 images" in runs[-1].out
    assert_same_metrics(oodlake.load_results(results), expected)
    assert oodlake.load_guard("s3://bucket/guard").class_names == ["cat", "dog", "bird"]
    bucket = locate("s3://bucket")
    written = [(bucket / e.path).read() for e in bucket.walk() if not e.path.startswith("images")]
    everything = b"".join(written) + "".join(done.out + done.err for done in runs).encode()
    assert KEY.encode() not in everything
    assert SECRET.encode() not in everything


def test_listings_past_1000_keys_and_create_only_writes(server):
    folder, names = locate("s3://bucket/many"), [f"{number:04}" for number in range(1100)]
    folder.each(lambda name: (folder / name).write(b"x"), names)
    assert folder.children() == sorted(entry.path for entry in folder.walk()) == names
    won = folder.each(lambda n: (folder / "commit").create(b"%d" % n), range(8))
    assert won.count(True) == 1
    assert (folder / "commit").read() == b"%d" % won.index(True)
    folder.delete()
    assert folder.children() == []


def test_large_objects_pass_through_a_file(server, monkeypatch):
    monkeypatch.setattr(s3, "_LARGEST_IN_MEMORY", 1000)
    content = random.randbytes(6_000_000)
    locate("s3://bucket/large").write(content[:5], content[5:])
    assert locate("s3://bucket/large").view() == content


def test_credentials_stay_out_of_errors(server, cli, monkeypatch):
    done = cli("ls", f"s3://{KEY}:{SECRET}@bucket/store")
    assert (done.status, SECRET in done.err) == (2, False)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"wrong-{SECRET}")
    done = cli("ls", "s3://bucket/store")
    assert (done.status, KEY in done.err, SECRET in done.err) == (2, False, False)


def test_a_server_that_restarts_mid_run(server, study, monkeypatch):
    expected, add, n_added = oodlake.run(study), Pool.add, []
    restart = threading.Timer(1, server.start)

    def add_during_an_outage(pool, *arguments):
        n_added.append(1)
        if len(n_added) == 2:
            server.stop()
            restart.start()
        add(pool, *arguments)

    monkeypatch.setattr(shards, "SHARD_BYTES", 2000)
    monkeypatch.setattr(Pool, "add", add_during_an_outage)
    try:
        assert_same_metrics(oodlake.run(study, store="s3://bucket/restarted"), expected)
    finally:
        restart.join()
    assert len(n_added) > 2
