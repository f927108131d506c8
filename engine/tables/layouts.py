"""The tables of Bitterwolf et al., of Averly and Chao, and of the OpenOOD leaderboard."""

from collections.abc import Callable

from oodlake.errors import ResultsError, suggest
from oodlake.results import Results, load_results
from oodlake.results.results import Where
from oodlake.run_info import DetectorInfo
from oodlake.tables.formats import Format, write
from oodlake.tables.lookup import Lookup, percent
from oodlake.tables.rows import Rows, metric_name
from oodlake.tables.table import Column, Table

_SCORES = ("s1", "s2", "s3")
# Bitterwolf et al.'s names for their methods, in the order of their tables.
_METHODS = (
    "Classi",
    "Separate BinDisc",
    "Separate Combi",
    "BGC",
    "Shared BinDisc",
    "Shared Classi",
    "Shared Combi",
    "Cross-model",
)


def layout(
    results: Results | Where, name: str, format: Format = "text", tpr: float | None = None
) -> str:
    """The results, in percent, in one of `LAYOUTS`. `tpr` defaults to the study's first."""
    if name not in LAYOUTS:
        raise ResultsError(f"There is no table layout {name!r}. {suggest(name, LAYOUTS)}")
    tables = LAYOUTS[name](Lookup(load_results(results), tpr))
    return write([table for table in tables if table.figures], format)


def _semantic_sets(lookup: Lookup, layout_name: str) -> list[str]:
    if not lookup.sets("semantic"):
        raise ResultsError(
            f"The {layout_name} layout needs a semantic set, and these results have none. "
            "Add one to the study, or use the ms-ood layout."
        )
    in_mean_first = sorted(lookup.info.datasets, key=lambda dataset: not dataset.in_mean)
    return [dataset.name for dataset in in_mean_first if dataset.role == "semantic"]


def _left_out_of_mean(lookup: Lookup) -> str:
    names = [s.name for s in lookup.info.datasets if s.role == "semantic" and not s.in_mean]
    return f"The mean leaves out {', '.join(names)}." if names else ""


def _method(detector: DetectorInfo, heads: dict[str, str]) -> tuple[int, str]:
    """Where a detector stands in the paper's tables, and what it is called there."""
    head, score = heads[detector.model], detector.name
    other = detector.parameters.get("discriminator") if score in _SCORES else None
    if other not in (None, detector.model):
        if heads.get(other) != "discriminator":
            return _METHODS.index("Cross-model"), f"{detector.model} ⊗ {other} {score}"
        method = "Separate BinDisc" if score == "s1" else "Separate Combi"
    elif head == "shared":
        combined = "Shared BinDisc" if score == "s1" else "Shared Combi"
        method = combined if score in _SCORES else "Shared Classi"
    else:
        method = {"background": "BGC", "discriminator": "Separate BinDisc"}.get(head, "Classi")
    names_score = score in _SCORES and not method.endswith("BinDisc")
    return _METHODS.index(method), f"{method} {score}" if names_score else method


def _bitterwolf(lookup: Lookup) -> list[Table]:
    sets = ["mean", *_semantic_sets(lookup, "bitterwolf")]
    heads = {model.name: model.head for model in lookup.info.models}
    methods = {(d.model, d.alias): _method(d, heads) for d in lookup.info.detectors}
    rows = Rows(lookup, sorted(lookup.pairs, key=lambda pair: methods[pair][0]))
    rows.keys.insert(0, Column("method", [methods[members[0]][1] for members in rows.members]))

    def columns(metric: str) -> list[Column]:
        return [rows.cell(metric_name(metric, lookup), s, "conventional", s, metric) for s in sets]

    where = f"in percent. In-distribution: {lookup.id_set}."
    return [
        rows.table(
            f"Accuracy and AUROC, {where}",
            [rows.accuracy(), *columns("auroc")],
            _left_out_of_mean(lookup),
        ),
        rows.table(
            f"Outliers accepted at TPR(ID) = {percent(lookup.tpr)}, {where}",
            columns("fpr"),
            _left_out_of_mean(lookup),
        ),
    ]


def _ms_ood(lookup: Lookup) -> list[Table]:
    rows, tpr = Rows(lookup), percent(lookup.tpr)
    shifted, novel = lookup.sets("covariate"), lookup.sets("semantic")
    side_by_side = rows.table(
        f"Model-specific detection at TPR(ID+) = {tpr}, in percent.",
        [
            rows.accuracy(),
            rows.cell("", "FPR(ID−)", "ms-ood", lookup.id_set, "fpr"),
            *(rows.cell("F1(C-OOD)", s, "ms-ood", s, "f1") for s in shifted),
            *(rows.cell("FPR(S-OOD)", s, "ms-ood", s, "fpr") for s in ["mean", *novel]),
        ],
        _left_out_of_mean(lookup),
    )
    rejecting_all = rows.table(
        f"Accuracy on each shifted set, and the share of it accepted at TPR(ID) = {tpr} "
        "(protocol g-odin), in percent.",
        [
            column
            for s in shifted
            for column in (rows.accuracy(s, s), rows.cell(s, "FPR(C-OOD)", "g-odin", s, "fpr"))
        ],
    )
    if not side_by_side.figures and not rejecting_all.figures:
        raise ResultsError(
            "The ms-ood layout needs a classifier with a labelled ID set, or a covariate set, and "
            "these results have neither. Add labels, or use the bitterwolf or openood layout."
        )
    return [side_by_side, rejecting_all]


def _openood(lookup: Lookup) -> list[Table]:
    sets = _semantic_sets(lookup, "openood")
    suites = {s.suite for s in lookup.info.datasets if s.role == "semantic" and s.suite}
    near_first = sorted(suites, key=lambda suite: (suite != "near", suite != "far", suite))
    rows, fpr = Rows(lookup), f"FPR{percent(lookup.tpr)}"

    def columns(names: list[str]) -> list[Column]:
        return [
            rows.cell(name, heading, "conventional", name, metric)
            for name in names
            for heading, metric in (("AUROC", "auroc"), (fpr, "fpr_ood_positive"))
        ]

    meaning = (
        f"{fpr} is fpr_ood_positive, as in OpenOOD: the share of ID images rejected where "
        f"{percent(lookup.tpr)}% of the outliers are."
    )
    means = [f"mean:{suite}" for suite in near_first] or ["mean"]
    return [
        rows.table(
            f"Means over outlier sets, in percent. In-distribution: {lookup.id_set}.",
            [*columns(means), rows.accuracy()],
            meaning,
        ),
        rows.table("Each outlier set, in percent.", columns(sets), meaning),
    ]


LAYOUTS: dict[str, Callable[[Lookup], list[Table]]] = {
    "bitterwolf": _bitterwolf,
    "ms-ood": _ms_ood,
    "openood": _openood,
}
