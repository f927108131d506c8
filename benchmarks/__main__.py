"""Prints each measured ratio beside its target: `python -m benchmarks [SUITE ...]`.

A suite is a module `benchmarks/bench_SUITE.py` whose `lines()` yields `Line`s.
"""

import argparse
import subprocess
import sys
from importlib import import_module
from pathlib import Path

from benchmarks.harness import Line

SUITES = sorted(p.stem.removeprefix("bench_") for p in Path(__file__).parent.glob("bench_*.py"))


def row(line: Line) -> str:
    ratio = f"{line.ratio:,.2f}× " + ("of the limit" if line.is_limit else "faster")
    target = f"{'≤' if line.is_limit else '≥'} {line.target:,g}×"
    cells = [
        line.work,
        f"{line.ours:.3g} {line.unit}",
        f"{line.other_name}: {line.other:.3g} {line.unit}",
        ratio,
        target if line.slack >= 1 else f"{target} **missed**",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    chosen = parser.parse_args().suites or SUITES
    if len(chosen) > 1:  # a process a suite, so that none inherits another's threads or memory
        for suite in chosen:
            subprocess.run([sys.executable, "-m", "benchmarks", suite], check=True)
        return
    print(f"\n### {chosen[0]}\n\n| work | oodlake | against | ratio | target |\n|-|-|-|-|-|")
    for line in import_module(f"benchmarks.bench_{chosen[0]}").lines():
        print(row(line), flush=True)


if __name__ == "__main__":
    main()
