"""A real Dask scheduler and two workers, in a network namespace that has only loopback."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ADDRESS = "tcp://127.0.0.1:8786"
ISOLATED = [
    "unshare",
    "--net",
    "--pid",
    "--fork",
    "--kill-child",
    "--mount-proc",
    "--map-root-user",
]
# A worker that gets here for the third time dies as if pre-empted, with work done and in hand.
TRAP = """
import os, signal
from oodlake.store.pools import Pool

def dask_setup(worker):
    add, calls = Pool.add, []

    def dying(*arguments):
        calls.append(1)
        if len(calls) == 3:
            try:
                os.mkdir("killed")
                os.kill(os.getpid(), signal.SIGKILL)
            except FileExistsError:
                pass
        add(*arguments)

    Pool.add = dying
"""


def can_isolate():
    if not (shutil.which("unshare") and shutil.which("ip")):
        return False
    return subprocess.run([*ISOLATED, "true"], capture_output=True).returncode == 0


@pytest.mark.skipif(not can_isolate(), reason="no network namespace can be made here")
def test_a_cluster_that_loses_a_worker_gives_one_machines_results(study):
    import oodlake
    from tests.studies import assert_same_metrics, edit

    edit(study, '"vim"]', '"vim", {name = "knn", k = 3}]')
    expected = oodlake.run(study, store=study.parent / "alone", results=study.parent / "expected")
    (study.parent / "trap.py").write_text(TRAP)
    command = [*ISOLATED, sys.executable, __file__]
    done = subprocess.run(command, cwd=study.parent, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-4000:]
    assert (study.parent / "killed").exists()
    assert_same_metrics(oodlake.load_results(study.parent / "results/study"), expected)


def inside_the_namespace():
    """Everything started here ends with this process, which is the namespace's first."""
    from distributed import Client

    from oodlake.cli import main
    from oodlake.evaluation import fitting, scoring
    from oodlake.extract.writing import ShardWriter

    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    dask = [Path(sys.executable).with_name("dask")]
    subprocess.Popen([*dask, "scheduler", "--port", "8786", *local])
    for nanny in ("--nanny", "--no-nanny"):
        subprocess.Popen(
            [*dask, "worker", ADDRESS, nanny, "--nthreads", "2", "--preload", "trap.py", *local]
        )
    with Client(ADDRESS, timeout=60) as client:
        client.wait_for_workers(2, timeout=120)
    fitting.fit_all = scoring.score_all = ShardWriter.add = None  # only the workers may compute
    return main(["run", "study.toml", "--scheduler", ADDRESS])


if __name__ == "__main__":
    sys.exit(inside_the_namespace())
