"""The figures that come from per-image scores: histograms, curves and agreement."""

from collections.abc import Collection, Mapping, Sequence

import polars as pl

from oodlake.report.agreement import MOST_IMAGES
from oodlake.report.figure import (
    BY_DETECTOR,
    OF_DETECTORS,
    OF_MODEL,
    Figure,
    Spec,
    category,
    number,
    panels,
)
from oodlake.report.outlines import PARTS
from oodlake.tables.lookup import Lookup, percent

_GROUPS = {
    "ID+": "#0072b2",
    "ID": "#0072b2",
    "ID−": "#d55e00",
    "C-OOD+": "#009e73",
    "C-OOD−": "#cc79a7",
    "C-OOD": "#cc79a7",
    "S-OOD": "#3d3d3d",
}
_MEASURES = {"Spearman correlation": "spearman", "Share of decisions that differ": "differ"}


def score_figures(
    outlines: Mapping[str, pl.DataFrame], lookup: Lookup, shown: Mapping[str, Sequence[str]]
) -> dict[str, Figure]:
    """`shown` gives each model's detectors to draw at first."""
    tpr = percent(lookup.tpr)
    described = {
        "histograms": (
            "Scores by group",
            f"+ marks right predictions and − wrong ones. Images right of the dashed threshold are "
            f"accepted: it keeps {tpr}% of ID+, or of ID where labels are lacking. Each group adds "
            "up to 100%, and the end bins hold the tails.",
            _histograms(set(outlines["histograms"]["group"])),
        ),
        "roc": (
            "ROC curves",
            "The share accepted of what should be (TPR), against that of what should not (FPR).",
            _curves("FPR (%)", "TPR (%)", {"domain": [0, 100]}),
        ),
        "risk-coverage": (
            "Risk-coverage curves",
            "The error rate among the accepted predictions, as more are accepted. Lower is better.",
            _curves("Coverage (%)", "Risk (%)", {"zero": True, "nice": False}),
        ),
    }
    figures = {}
    for name, (title, caption, chart) in described.items():
        data = outlines[name]
        if data.is_empty():
            continue
        keys = ["model", "dataset"] if name == "histograms" else ["model"]
        options = {key: data[key].unique(maintain_order=True).to_list() for key in keys}
        options["detectors"] = data["detector"].unique(maintain_order=True).to_list()
        choice = {key: options[key][0] for key in keys}
        if name == "histograms":  # a semantic set's has the ID groups too
            own = data.filter(model=choice["model"])["dataset"]
            choice["dataset"] = next((s for s in lookup.sets("semantic") if s in own), own[-1])
        choice["detectors"] = shown[choice["model"]]
        figures[name] = Figure(title, caption, chart, data, choice, options, shown)
    return figures


def agreement_figures(
    data: pl.DataFrame, lookup: Lookup, across: Sequence[str]
) -> dict[str, Figure]:
    """`across` are the detectors to compare between models at first."""
    caption = (
        f"Over the images of all sets, or {MOST_IMAGES:,} of them where there are more. Decisions "
        f"are made at TPR(ID) = {percent(lookup.tpr)}. Darker means more alike."
    )
    others = pl.col("other_model").replace_strict(lookup.detectors, return_dtype=pl.List(pl.String))
    data = data.with_columns(other=others)
    models = [model for model, names in lookup.detectors.items() if len(names) > 1]
    measures = {"measure": list(_MEASURES)}
    figures = {}
    if models:
        figures["agreement"] = Figure(
            "Agreement between detectors",
            caption,
            _matrix(
                [OF_MODEL],
                [],
                "datum.detector",
                "datum.other",
                max(map(len, lookup.detectors.values())),
            ),
            data.filter(model=pl.col("other_model")),
            {"model": models[0], "measure": measures["measure"][0]},
            {"model": models, **measures},
        )
    if (data["model"] != data["other_model"]).any():
        figures["agreement-across-models"] = Figure(
            "Agreement between models",
            f"Do differently trained models rank the same images alike? {caption}",
            _matrix(
                [OF_DETECTORS],
                [{"filter": "indexof(detectors, datum.other) >= 0"}],
                "datum.model + ' / ' + datum.detector",
                "datum.other_model + ' / ' + datum.other",
                sum(detector in across for _, detector in lookup.pairs),
            ),
            data,
            {"detectors": across, "measure": measures["measure"][0]},
            {"detectors": data["detector"].unique(maintain_order=True).to_list(), **measures},
        )
    return figures


def _in_percent(name: str) -> Spec:
    return {"calculate": f"datum.{name} * 100 / {PARTS}", "as": name}


def _histograms(groups: Collection[str]) -> Spec:
    # A fixed scale, so that a group keeps its colour from set to set.
    colours = {group: colour for group, colour in _GROUPS.items() if group in groups}
    scale = {"domain": list(colours), "range": list(colours.values())}
    encoding = {
        "x": number("score", "Score", scale={"zero": False, "nice": False}),
        "y": number("share", "Share of the group (%)", stack=None),
        "color": category("group", title=None, scale=scale),
    }
    bins = [
        # The last height comes twice, to close the last step.
        {"calculate": "sequence(datum.y.length + 1)", "as": "bin"},
        {"flatten": ["bin"]},
        {"calculate": "datum.start + datum.bin * datum.step", "as": "score"},
        {"calculate": "datum.y[min(datum.bin, datum.y.length - 1)]", "as": "share"},
        _in_percent("share"),
    ]
    steps = {"interpolate": "step-after"}
    layers = [
        {"mark": {"type": "area", "opacity": 0.14, **steps}, "encoding": encoding},
        {"mark": {"type": "line", "strokeWidth": 1.5, **steps}, "encoding": encoding},
        {
            "transform": [{"filter": "datum.bin === 0"}],
            "mark": {"type": "rule", "strokeDash": [5, 3], "color": "#222", "tooltip": True},
            "encoding": {"x": number("threshold", "Score")},
        },
    ]
    return {
        "transform": [
            OF_MODEL,
            {"filter": "datum.dataset === dataset"},
            OF_DETECTORS,
            {"calculate": "indexof(detectors, datum.detector)", "as": "order"},
            *bins,
        ],
        **panels("detector", 3, {"width": 280, "height": 150, "layer": layers}),
    }


def _curves(x: str, y: str, y_scale: Spec) -> Spec:
    lines = {
        "width": 150,
        "height": 150,
        "mark": {"type": "line", "strokeWidth": 1.6, "strokeJoin": "round"},
        "encoding": {
            "x": number("x", x, scale={"domain": [0, 100]}),
            "y": number("y", y, scale=y_scale),
            "color": BY_DETECTOR,
            "order": number("point", None),
            "tooltip": category("detector"),
        },
    }
    points = [
        {"calculate": "sequence(datum.x.length)", "as": "point"},
        {"flatten": ["x", "y", "point"]},
        _in_percent("x"),
        _in_percent("y"),
        {"calculate": "datum.dataset + '\\n' + datum.between", "as": "panel"},
    ]
    return {"transform": [OF_MODEL, OF_DETECTORS, *points], **panels("panel", 5, lines)}


def _matrix(
    rows: list[Spec], cells: list[Spec], row_name: str, column_name: str, size: int
) -> Spec:
    """`size` is the number of rows to expect: a small matrix gets larger cells."""
    step = min(max(30, 560 // size), 56)
    is_share = f"{_MEASURES}[measure] === 'differ'"
    axis = {"domain": False, "ticks": False, "labelPadding": 4}
    return {
        "transform": [
            *rows,
            {"flatten": ["other", *_MEASURES.values()]},
            *cells,
            {"calculate": row_name, "as": "row"},
            {"calculate": column_name, "as": "column"},
            {"calculate": f"datum[{_MEASURES}[measure]]", "as": "value"},
            {"filter": "isValid(datum.value)"},
            {"calculate": f"datum.value / {PARTS}", "as": "value"},
            {"joinaggregate": [{"op": op, "field": "value", "as": op} for op in ("min", "max")]},
            {
                "calculate": f"({is_share} ? datum.max - datum.value : datum.value - datum.min)"
                " > (datum.max - datum.min) * 0.55",
                "as": "is_dark",
            },
        ],
        "width": {"step": step},
        "height": {"step": step * 3 // 4},
        "encoding": {
            "x": category("column", title=None, sort=None, axis={**axis, "labelAngle": -45}),
            "y": category("row", title=None, sort=None, axis=axis),
            "tooltip": [
                category("row"),
                category("column"),
                number("value", "value", format=".3f"),
            ],
        },
        "layer": [
            {
                "mark": {"type": "rect", "stroke": "white", "strokeWidth": 1},
                "encoding": {
                    "color": number(
                        "value",
                        None,
                        scale={"scheme": "blues", "reverse": {"expr": is_share}, "zero": False},
                        legend={"title": {"signal": "measure"}, "titleOrient": "right"},
                    )
                },
            },
            {
                "mark": {
                    "type": "text",
                    "fontSize": min(step // 3, 13),
                    "color": {"expr": "datum.is_dark ? 'white' : '#1c2530'"},
                },
                "encoding": {"text": number("value", None, format=".2f")},
            },
        ],
    }
