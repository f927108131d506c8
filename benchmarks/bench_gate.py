"""The gate from start to exit, and the comparisons."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Line, best_time
from benchmarks.synthetic_results import synthetic_results
from oodlake.comparison import compare
from oodlake.gate import update_baseline


def python(*words: object) -> None:
    subprocess.run([sys.executable, *map(str, words)], check=True, capture_output=True)


def gate_lines(folder: Path) -> Iterator[Line]:
    for models, detectors in ((1, 5), (9, 30)):
        results, baseline = folder / f"{models}", folder / f"{models}.csv"
        synthetic_results(models, detectors, images=2_000).save(results)
        update_baseline(results, baseline)
        rows = len(baseline.read_text().splitlines()) - 1
        own = best_time(partial(python, "-m", "oodlake", "check", results, "--baseline", baseline))
        yield Line(f"`oodlake check`, {rows:,} rows", own, 1, "one second", 1, is_limit=True)


def comparison_lines() -> Iterator[Line]:
    results = synthetic_results(models=1, detectors=2, images=311_000)
    ((model, detectors),) = results.detectors().items()
    pair = [(model, detector) for detector in detectors]
    sets = results.scored_sets(model)
    vectors = [np.concatenate([scored.scores[name] for scored in sets]) for name in detectors]
    sorts = best_time(lambda: [np.argsort(vector) for vector in vectors])
    # Each score is ranked within its set and among all.
    own = best_time(lambda: compare(results, *pair).agreement)
    yield Line("agreement, 311k rows", own, 2 * sorts, "the argsorts", 3, is_limit=True)
    own = best_time(lambda: compare(results, *pair).differences, 2, 10)
    name = "an argsort for each resample"
    yield Line("paired differences, 311k rows", own, 1000 * sorts, name, 3, is_limit=True)


def lines() -> Iterator[Line]:
    with tempfile.TemporaryDirectory() as folder:
        yield from gate_lines(Path(folder))
    yield from comparison_lines()
