"""report.html: one file that needs no network. The browser draws the figures from binned data."""

import base64
import gzip
import json
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
import polars as pl
import vl_convert

from oodlake.data_manifests.locations import Location, locate
from oodlake.errors import ResultsError
from oodlake.metrics.formulas import FORMULAS
from oodlake.report.contents import Report
from oodlake.report.figure import check_file_type
from oodlake.report.files import save_figures
from oodlake.report.mistakes import thumbnails as read_thumbnails
from oodlake.report.ranking import FEWEST_IMAGES
from oodlake.results import Results, load_results
from oodlake.results.results import Where
from oodlake.tables import visible
from oodlake.tables.lookup import percent

_SCRIPTS = ("controls.js", "tables.js", "figures.js", "start.js")
_ROW = ["model", "detector", "protocol", "dataset"]


def write_report(
    results: Results | Where,
    folder: Where | None = None,
    *,
    tpr: float | None = None,
    thumbnails: bool = True,
    figures: Sequence[str] = (),
) -> Location:
    """Writes report.html, by default in the results' own folder, and returns where it is.

    `figures` lists the file types, of pdf, svg and png, in which to fill figures/ beside it.
    """
    results = load_results(results)
    where = results.location if folder is None else locate(folder)
    if where is None:
        raise ResultsError("These results were never saved. Name a folder for the report.")
    for file_type in figures:
        check_file_type(file_type)
    report = Report(results, tpr)
    page = where / "report.html"
    page.write(_html(report, thumbnails).encode())
    if figures:
        save_figures(report.figures, where / "figures", figures)
    return page


@cache
def _vega() -> str:
    return str(vl_convert.javascript_bundle())  # type: ignore[call-arg]


def _html(report: Report, thumbnails: bool) -> str:
    results = report.results
    pictures, notes = read_thumbnails(report.galleries, results.info) if thumbnails else ({}, [])
    galleries = [
        gallery._replace(mistakes=shown)
        for gallery in report.galleries
        if (shown := [mistake for mistake in gallery.mistakes if mistake.digest in pictures])
    ]
    assets = files("oodlake.report") / "assets"
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # Markup is a str too, but has been escaped already.
        finalize=lambda value: visible(value) if type(value) is str else value,
    )
    environment.filters["percent"] = lambda share: f"{100 * share:.2f}"
    return environment.from_string((assets / "page.html").read_text("utf-8")).render(
        name=results.location.name if results.location else "",
        info=results.info,
        lookup=report.lookup,
        tpr=percent(report.lookup.tpr),
        recommendations={
            (row["model"], row["images"]): row for row in report.recommendations.to_dicts()
        },
        fewest_images=FEWEST_IMAGES,
        formulas=FORMULAS,
        findings=report.findings.to_dicts(),
        figures=report.figures,
        sizes=_sizes(results),
        thumbnails=thumbnails,
        galleries=galleries,
        pictures=pictures,
        picture_notes=notes,
        data=_packed(_data(report)),
        style=(assets / "page.css").read_text("utf-8"),
        scripts=[_vega(), *((assets / n).read_text("utf-8") for n in _SCRIPTS)],
    )


def _sizes(results: Results) -> dict[str, int]:
    return {block.dataset: block.rows for block in results.blocks if block.classes is None}


def _packed(data: dict[str, Any]) -> str:
    """Compressed JSON in base64, in which no name can pass for markup."""
    text = json.dumps(data, separators=(",", ":"), allow_nan=False)
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=3, mtime=0)).decode()


def _data(report: Report) -> dict[str, Any]:
    """What the page's scripts read."""
    figures = {
        name: {
            "spec": figure.spec,
            "options": {key: [*map(visible, names)] for key, names in figure.options.items()},
            "suggested": [[visible(m), [*map(visible, d)]] for m, d in figure.suggested.items()],
        }
        for name, figure in report.figures.items()
    }
    return {
        "figures": figures,
        "ranking": _columns(report.ranking),
        **_metrics(report.results, report.lookup.tpr),
    }


def _metrics(results: Results, first_tpr: float) -> dict[str, Any]:
    """A column for each metric and TPR. Shares are whole hundredths of a percent."""
    metrics = results.metrics
    rows = metrics.group_by(_ROW, maintain_order=True).agg(pl.col("n_accept", "n_reject").first())
    # A set's detectors go next to each other, to be compared.
    first_of_set = pl.col("index").min().over("model", "protocol", "dataset")
    rows = rows.with_row_index().sort(first_of_set, "index").drop("index")
    numbers = pl.col("value", "low", "high") if results.info.bootstrap else pl.col("value")
    columns = []
    for (metric, tpr), part in metrics.group_by("metric", "at_tpr", maintain_order=True):
        aligned = rows.select(_ROW).join(part, on=_ROW, how="left", maintain_order="left")
        figures = aligned.select((numbers * 10_000).round().cast(pl.Int64))
        columns.append(
            {
                "name": FORMULAS[metric].title,
                "tpr": tpr and percent(tpr),
                "higherIsBetter": FORMULAS[metric].higher_is_better,
                **figures.to_dict(as_series=False),
            }
        )
    tprs = [percent(tpr) for tpr in dict.fromkeys((first_tpr, *results.info.tpr))]
    return {"rows": _columns(rows), "metrics": columns, "tprs": tprs}


def _columns(frame: pl.DataFrame) -> dict[str, Any]:
    """A column of text becomes its distinct `names`, and a `code` for each row."""
    columns: dict[str, Any] = {}
    for column in frame:
        columns[column.name] = column.to_list()
        if column.dtype == pl.String:
            names = column.unique(maintain_order=True).to_list()
            codes = column.cast(pl.Enum(names)).to_physical().to_list()
            columns[column.name] = {"names": [*map(visible, names)], "codes": codes}
    return columns
