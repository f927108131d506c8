"""The Slurm example, with a stand-in for sbatch that runs each job at once."""

import os
import subprocess
import sys
from pathlib import Path

import oodlake

SBATCH = """#!/usr/bin/env bash
set -e
last=0
for word in "$@"; do [[ $word == --array=* ]] && last=${word##*-}; done
for task in $(seq 0 "$last"); do SLURM_ARRAY_TASK_ID=$task sh -c "${!#}" >&2; done
echo 7
"""


def test_the_job_array_leaves_whole_results(study, tmp_path):
    (tmp_path / "sbatch").write_text(SBATCH)
    (tmp_path / "sbatch").chmod(0o755)
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    script = Path(__file__).parents[2] / "examples/slurm.sh"
    subprocess.run(["bash", script, study, "2"], env=os.environ | {"PATH": path}, check=True)
    assert oodlake.load_results(study.parent / "results/study").images.collect().height == 90
