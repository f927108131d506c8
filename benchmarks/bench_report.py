"""The report, the tables and the figures, on a study of a paper's size."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import vl_convert

from benchmarks.harness import Line, best_time
from benchmarks.synthetic_results import synthetic_results
from oodlake.report import Report, write_report
from oodlake.results import load_results
from oodlake.tables import LAYOUTS, layout


def report_lines(folder: Path, models: int, detectors: int, images: int) -> Iterator[Line]:
    """The limit is what no report can spare: reading each score, and ranking it in its contest."""
    synthetic_results(models, detectors, images).save(folder)
    results = load_results(folder)

    def read_and_rank() -> None:
        for model in results.detectors():
            in_distribution, *others = results.scored_sets(model)
            for scored in others:
                for name, scores in scored.scores.items():
                    np.argsort(np.concatenate([in_distribution.scores[name], scores]))

    work = f"{models} models, {detectors} detectors, {images:,} images"
    own, limit = best_time(partial(write_report, folder), 2, 20), best_time(read_and_rank, 1)
    yield Line(f"report, {work}", own, limit, "the read and the argsorts", 3, is_limit=True)
    megabytes = (folder / "report.html").stat().st_size / 1e6
    yield Line("its size", megabytes, 15, "the most allowed", 1, is_limit=True, unit="MB")


def lines() -> Iterator[Line]:
    with tempfile.TemporaryDirectory() as scratch:
        small, large = Path(scratch, "small"), Path(scratch, "large")
        yield from report_lines(small, 2, 5, 311_000)
        yield from report_lines(large, 9, 30, 30_000)

        results = load_results(large)
        limit = best_time(lambda: load_results(large).metrics.rows())
        for name in LAYOUTS:
            own = best_time(partial(layout, results, name, "latex"))
            work = f"the {name} table, 270 rows"
            yield Line(work, own, limit, "reading the metrics as rows", 3, is_limit=True)

        figure = Report(small).figures["roc"]
        own = best_time(partial(figure.save, small / "roc.pdf"), 3)
        limit = best_time(partial(vl_convert.vegalite_to_pdf, figure.spec), 3)
        yield Line("the ROC figure as PDF", own, limit, "Vega-Lite alone", 3, is_limit=True)
