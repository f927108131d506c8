"""Places and orders of work in which compiled kernels are known to fail."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import oodlake
from tests.studies import SETS, Classifier, assert_same_metrics

ROOT = Path(__file__).parents[2]
MOUNTING = ["unshare", "--mount", "--map-root-user"]
EVALUATE = """
import sys, oodlake
assert oodlake.__file__.startswith(sys.argv[1]), oodlake.__file__
store = f"{sys.argv[1]}/store"
oodlake.evaluate(store, id="val", semantic="novel", detectors="max_logit").save(sys.argv[2])
"""


def can_mount():
    return shutil.which("unshare") and subprocess.run([*MOUNTING, "true"]).returncode == 0


@pytest.mark.skipif(not can_mount(), reason="no read-only mount can be made here")
def test_s5_a_read_only_install_home_and_store(tmp_path):
    frozen, fresh = tmp_path / "frozen", shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "engine", frozen / "oodlake", ignore=fresh)
    for part in ("metrics", "data_manifests"):
        shutil.copytree(ROOT / part, frozen / "oodlake" / part, ignore=fresh)
    Classifier().fill(store := oodlake.Store(frozen / "store"))
    # Permissions do not bind root, and a mount does.
    script = 'mount --bind -o ro "$0" "$0" && ! touch "$0/probe" && exec "$@"'
    command = [sys.executable, "-c", EVALUATE, frozen, tmp_path / "results"]
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("XDG_", "NUMBA_"))}
    environment = kept | {"HOME": str(frozen), "PYTHONPATH": str(frozen)}
    subprocess.run([*MOUNTING, "sh", "-c", script, frozen, *command], env=environment, check=True)
    expected = oodlake.evaluate(store, id="val", semantic="novel", detectors="max_logit")
    assert_same_metrics(oodlake.load_results(tmp_path / "results"), expected)


def test_s6_kernels_then_decoding_workers_then_kernels(store, study):
    Classifier().fill(store, count=2000)
    before = oodlake.evaluate(store, **SETS)
    assert oodlake.run(study, workers=2).metrics["value"].count()
    shutil.rmtree(store.layout.cache.folder.url)
    assert_same_metrics(oodlake.evaluate(store, **SETS), before)
