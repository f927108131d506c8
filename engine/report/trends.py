"""Averly and Chao's figures across models, which need the metrics alone."""

from collections.abc import Mapping, Sequence

import polars as pl

from oodlake.report.figure import BY_DETECTOR, OF_DETECTORS, Figure, Spec, category, number, panels
from oodlake.tables.lookup import MISCLASSIFIED, NOVEL, NOVEL_FROM_ID, SHIFTED, Lookup, percent

_LINE = ["detector", "dataset"]
_POINTS = pl.Schema(
    {"model": str, "detector": str, "dataset": str, "order": int, "x": float, "y": float}
)


def trend_points(lookup: Lookup) -> dict[str, pl.DataFrame]:
    """For each figure, an (x, y) in percent for every model and detector that has both."""
    shifted = list(enumerate(lookup.sets("covariate")))
    rows: dict[str, list[tuple[object, ...]]] = {
        "accuracy-misclassified": [
            (*pair, "", 0, lookup.accuracy(pair), lookup.mean(pair, MISCLASSIFIED))
            for pair in lookup.pairs
        ],
        "accuracy-shifted": [
            (*pair, s, i, lookup.accuracy(pair, s), lookup.value(pair, "ms-ood", s, SHIFTED.metric))
            for pair in lookup.pairs
            for i, s in shifted
        ],
        "accuracy-novel": [
            (*pair, "", 0, lookup.accuracy(pair), lookup.mean(pair, NOVEL)) for pair in lookup.pairs
        ],
        "thresholds": [
            (*pair, "", 0, lookup.mean(pair, NOVEL_FROM_ID), lookup.mean(pair, NOVEL))
            for pair in lookup.pairs
        ],
    }
    return {
        name: pl.DataFrame(points, _POINTS, orient="row")
        .drop_nulls()
        .with_columns(pl.col("x", "y") * 100)
        for name, points in rows.items()
    }


def trend_figures(
    points: Mapping[str, pl.DataFrame], lookup: Lookup, shown: Sequence[str]
) -> dict[str, Figure]:
    tpr = percent(lookup.tpr)
    at, accuracy = f"at TPR(ID+) = {tpr} (%)", "Accuracy on the ID set (%)"
    described = {
        "accuracy-misclassified": (
            "Misclassified images",
            "The share of wrong ID predictions accepted, against accuracy. Lower is better.",
            _scatter(accuracy, f"FPR(ID−) {at}"),
        ),
        "accuracy-novel": (
            "Novel images",
            "The mean share accepted of the semantic sets, against accuracy. Lower is better.",
            _scatter(accuracy, f"FPR(S-OOD) {at}"),
        ),
        "accuracy-shifted": (
            "Shifted images",
            "F1 of accepting the right predictions, against the model's accuracy on that same "
            "set. Higher is better.",
            panels("dataset", 4, _scatter("Accuracy on the set (%)", f"F1 {at}", 215, "right")),
        ),
        "thresholds": (
            "ID or ID+ threshold",
            "Below the diagonal, a threshold set on the right predictions alone lets fewer novel "
            "images through.",
            _against_diagonal(f"FPR(S-OOD) at TPR(ID) = {tpr} (%)", f"FPR(S-OOD) {at}"),
        ),
    }
    return {
        name: Figure(
            title,
            caption,
            {"transform": [OF_DETECTORS], **chart},
            points[name],
            {"detectors": shown},
            {"detectors": list(dict.fromkeys(detector for _, detector in lookup.pairs))},
        )
        for name, (title, caption, chart) in described.items()
        if points[name].height
    }


def _axis(name: str, title: str) -> Spec:
    scale = {"zero": False, "nice": False, "padding": 14}
    return number(name, title, scale=scale, axis={"format": ".3~f"})


def _marks(x: str, y: str, legend_side: str = "bottom") -> Spec:
    legend = {"orient": legend_side, "direction": "vertical"}
    tooltip = [number("x", x, format=".2f"), number("y", y, format=".2f")]
    return {
        "mark": {"type": "point", "filled": True, "size": 100, "opacity": 0.85},
        "encoding": {
            "x": _axis("x", x),
            "y": _axis("y", y),
            "color": {**BY_DETECTOR, "legend": legend},
            "shape": category("model", sort=None, legend={**legend, "symbolFillColor": "#6b7480"}),
            "tooltip": [category("model"), category("detector"), *tooltip],
        },
    }


def _scatter(x: str, y: str, side: int = 295, legend_side: str = "bottom") -> Spec:
    trend = {
        "transform": [
            {"joinaggregate": [{"op": "distinct", "field": "x", "as": "n"}], "groupby": _LINE},
            {"filter": "datum.n > 1"},
            {"regression": "y", "on": "x", "groupby": _LINE},
        ],
        "mark": {"type": "line", "strokeDash": [5, 4], "strokeWidth": 1.5},
        "encoding": {"x": _axis("x", x), "y": _axis("y", y), "color": BY_DETECTOR},
    }
    return {"width": side, "height": side, "layer": [_marks(x, y, legend_side), trend]}


def _against_diagonal(x: str, y: str) -> Spec:
    diagonal = {
        "transform": [{"fold": ["x", "y"]}],
        "mark": {"type": "line", "color": "#9aa3ad", "strokeWidth": 1},
        "encoding": {"x": _axis("value", x), "y": _axis("value", y)},
    }
    return {"width": 295, "height": 295, "layer": [diagonal, _marks(x, y)]}
