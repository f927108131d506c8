"""A figure is one Vega-Lite chart. The page, a notebook and a file all draw it from that."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any, Self

import polars as pl
import vl_convert

from oodlake.data_manifests.locations import Location, locate
from oodlake.errors import ResultsError, suggest
from oodlake.tables import visible

Spec = dict[str, Any]
FILE_TYPES = ("pdf", "svg", "png")
_STAR = "M0,-1.2L.3,-.4L1.15,-.37L.48,.16L.7,.97L0,.5L-.7,.97L-.48,.16L-1.15,-.37L-.3,-.4Z"
_HOURGLASS = "M-1,-1L1,-1L-1,1L1,1Z"
# The first seven are those of Okabe and Ito, which colour-blind readers can tell apart.
_COLOURS = (  # noqa: SIM905
    "#0072b2 #d55e00 #009e73 #cc79a7 #e69f00 #56b4e9 #222222 #7b4fb5 #8c564b #9aa300 "
    "#e7298a #0b4f4a #f28e8e #5254a3 #7fc97f #a50f15 #999999 #b59be0 #c9a66b #17becf"
).split()
_STYLE = {
    "font": "Helvetica, Arial, sans-serif",
    "view": {"stroke": "#d5d9de"},
    "axis": {
        "gridColor": "#eef0f2",
        "domain": False,
        "tickColor": "#d5d9de",
        "tickCount": 5,
        "labelColor": "#49525c",
        "labelFontSize": 11,
        "labelLimit": 320,
        "titleFontSize": 12,
        "titleFontWeight": "normal",
    },
    "legend": {
        "labelFontSize": 12,
        "labelLimit": 260,
        "symbolLimit": 0,
        "symbolOpacity": 1,
        "titleFontSize": 12,
    },
    "header": {"labelFontSize": 12, "labelFontWeight": "bold", "labelPadding": 6, "title": None},
    "range": {
        "category": _COLOURS,
        "symbol": [
            *("circle", "square", "triangle-up", "diamond", "cross", _STAR, "triangle-down"),
            *(_HOURGLASS, "triangle-right", "triangle-left"),
        ],
    },
}


@dataclass(frozen=True, repr=False)
class Figure:
    """A chart, its data, and a choice of what it shows, such as a model and some detectors."""

    title: str
    caption: str
    chart: Spec
    data: pl.DataFrame
    #: Values of the chart's parameters, and for each the names that it may take.
    choice: Mapping[str, str | Sequence[str]]
    options: Mapping[str, Sequence[str]]
    #: The detectors to show for each model, until some are chosen.
    suggested: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"Figure({self.title!r}, {dict(self.choice)})"

    def select(self, **choice: str | Sequence[str]) -> Self:
        """The same figure for another `model`, `dataset`, `measure` or list of `detectors`."""
        for key, value in choice.items():
            if key not in self.options:
                raise ResultsError(f"This figure has no {key!r}. {suggest(key, self.options)}")
            if isinstance(value, str) != isinstance(self.choice[key], str):
                kind = "one name" if isinstance(self.choice[key], str) else "a list of names"
                raise ResultsError(f"A figure's {key!r} is {kind}, not {value!r}.")
            for name in [value] if isinstance(value, str) else value:
                if name not in self.options[key]:
                    remedy = suggest(str(name), self.options[key])
                    raise ResultsError(f"This figure has nothing for {name!r}. {remedy}")
        suggested = {} if "detectors" in choice else self.suggested
        if suggested and "model" in choice:
            choice["detectors"] = suggested[str(choice["model"])]
        return replace(self, choice={**self.choice, **choice}, suggested=suggested)

    @property
    def spec(self) -> Spec:
        """The whole Vega-Lite specification, which `altair.Chart.from_dict` also reads."""
        return self._spec(self.data)

    def save(self, where: str | os.PathLike[str] | Location) -> None:
        """Writes a PDF, SVG or PNG file, by the ending of its name."""
        file = locate(where)
        file_type = PurePath(file.name).suffix.lower()[1:]
        check_file_type(file_type)
        file.write(self._draw(file_type))

    def _repr_svg_(self) -> str:
        return self._draw("svg").decode()

    def _spec(self, data: pl.DataFrame) -> Spec:
        # Names travel as data and as parameter values, never inside an expression.
        texts = [name for name, dtype in data.schema.items() if dtype == pl.String]
        names = {name for column in texts for name in data[column].drop_nulls().unique()}
        spelled = {name: visible(name) for name in names if name != visible(name)}
        return {
            **self.chart,
            "config": _STYLE,
            "params": [
                {"name": key, "value": visible(v) if isinstance(v, str) else [*map(visible, v)]}
                for key, v in self.choice.items()
            ],
            "data": {"name": "rows"},
            "datasets": {"rows": data.with_columns(pl.col(texts).replace(spelled)).to_dicts()},
        }

    def _draw(self, file_type: str) -> bytes:
        # Other models' and sets' rows would only be handed over to be filtered out.
        chosen = {key: self.choice[key] for key in ("model", "dataset") if key in self.choice}
        spec = self._spec(self.data.filter(**chosen) if chosen else self.data)
        if file_type == "svg":
            return vl_convert.vegalite_to_svg(spec, allowed_base_urls=[]).encode()
        if file_type == "pdf":
            return vl_convert.vegalite_to_pdf(spec, allowed_base_urls=[])
        return vl_convert.vegalite_to_png(spec, scale=3, allowed_base_urls=[])


def check_file_type(file_type: str) -> None:
    if file_type not in FILE_TYPES:
        raise ResultsError(f"Cannot save a figure as {file_type!r}. Use .pdf, .svg or .png.")


def number(name: str, title: str | None, **more: Any) -> Spec:
    """The encoding of a numeric column."""
    return {"field": name, "type": "quantitative", "title": title, **more}


def category(name: str, **more: Any) -> Spec:
    """The encoding of a column of names."""
    return {"field": name, "type": "nominal", **more}


def panels(name: str, columns: int, chart: Spec) -> Spec:
    """A panel for each value of a column, in the order of the column `order`."""
    order = {"field": "order", "op": "min"}
    lines = {"labelExpr": "split(datum.value, '\\n')", "labelAnchor": "middle"}
    return {
        "facet": category(name, sort=order, header=lines),
        "columns": columns,
        "spec": chart,
        "spacing": 16,
        "resolve": {"scale": {"x": "independent", "y": "independent"}},
    }


OF_MODEL = {"filter": "datum.model === model"}
OF_DETECTORS = {"filter": "indexof(detectors, datum.detector) >= 0"}
BY_DETECTOR = category("detector", scale={"domain": {"expr": "detectors"}})
