"""Whether the findings of Averly and Chao's sections 6.2 to 6.4 hold on a study's results."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import polars as pl

from oodlake.errors import some_of
from oodlake.tables.lookup import MISCLASSIFIED, Lookup

HOLDS, PARTLY, FAILS, UNKNOWN = "holds", "partly", "does not hold", "cannot be judged"
_USUALLY = 2 / 3  # the share of cases that a finding made "in general" needs
_PAPERS_FIVE = ("msp", "max_logit", "energy", "gradnorm", "vim")
_X, _Y = pl.col("x"), pl.col("y")
_IS_MSP, _IS_GRADNORM = pl.col("name") == "msp", pl.col("name") == "gradnorm"
_MODELS = "two models of different accuracy"
_RIVALS = "msp, and another detector that does not tie with it"
_NOT_GRADNORM = "a detector other than gradnorm, which is their exception"
_ID = "a labelled ID set with right and wrong predictions"
_SHIFTED = "labelled ID and covariate sets"
_NOVEL = "a labelled ID set and a semantic set"


class Verdict(NamedTuple):
    verdict: str
    evidence: str


def judge_findings(
    points: Mapping[str, pl.DataFrame], separations: pl.DataFrame, lookup: Lookup
) -> pl.DataFrame:
    """A row a finding. `points` are those of the figures, so the two cannot disagree.

    `separations` holds two AUROCs for each shifted set: x for ID+ against C-OOD−, and y for
    C-OOD+ against ID−.
    """
    names = pl.DataFrame(
        [(d.model, d.alias, d.name) for d in lookup.info.detectors],
        dict.fromkeys(("model", "detector", "name"), pl.String),
        orient="row",
    )

    def named(frame: pl.DataFrame) -> pl.DataFrame:
        return frame.join(names, on=["model", "detector"], maintain_order="left")

    wrong, shifted, novel, thresholds = (
        named(points[name])
        for name in ("accuracy-misclassified", "accuracy-shifted", "accuracy-novel", "thresholds")
    )
    separations = named(separations)
    aurocs = [lookup.mean(pair, MISCLASSIFIED, "auroc") for pair in lookup.pairs]
    sections = {
        "6.2": {
            "More accurate models accept fewer of their misclassified ID images.": _trend(
                wrong.filter(~_IS_GRADNORM), "fall", _lacking(wrong, _ID, _NOT_GRADNORM)
            ),
            **_exceptions(wrong, "misclassified", _ID),
            "For every model, MSP accepts the fewest misclassified ID images.": _msp_leads(
                wrong, -_Y, "models", _ID, needed=1
            ),
            "Right ID predictions usually score higher than wrong ones.": _count(
                [auroc > 0.5 for auroc in aurocs if auroc is not None],
                "AUROC is above 50% for {} pairs of model and detector.",
                _ID,
            ),
        },
        "6.3": {
            "The higher a model's accuracy on a shifted set, the higher its F1 there.": _trend(
                shifted, "rise", _SHIFTED
            ),
            "MSP generally has the highest F1 on shifted sets.": _msp_leads(
                shifted, _Y, "pairs of model and set", _SHIFTED
            ),
            "Telling ID+ from C-OOD− is easier than telling C-OOD+ from ID−.": _count(
                separations.select(_X > _Y).to_series(),
                "Its AUROC is the higher for {} triples of model, detector and set.",
                _SHIFTED,
            ),
            "MSP tells C-OOD+ from ID− better than the other detectors.": _msp_leads(
                separations, _Y, "pairs of model and set, by AUROC", _SHIFTED
            ),
        },
        "6.4": {
            "More accurate models accept fewer novel images.": _trend(
                novel.filter(~_IS_GRADNORM), "fall", _lacking(novel, _NOVEL, _NOT_GRADNORM)
            ),
            **_exceptions(novel, "novel", _NOVEL),
            "No detector is the best on novel images for every model.": _no_winner(novel),
            "The ID+ threshold lets fewer novel images through than the ID threshold.": _count(
                thresholds.filter((_X > 0) | (_Y > 0)).select(_Y < _X).to_series(),
                "FPR drops for {} pairs of model and detector, leaving out those already at 0.",
                f"{_NOVEL}, some of whose images are accepted",
                needed=1,
            ),
            "MSP gains the most from the ID+ threshold.": _msp_leads(
                thresholds, _X - _Y, "models", _NOVEL
            ),
        },
    }
    rows = [(s, claim, *v) for s, claims in sections.items() for claim, v in claims.items()]
    return pl.DataFrame(rows, ["section", "finding", "verdict", "evidence"], orient="row")


def _lacking(points: pl.DataFrame, data: str, otherwise: str) -> str:
    return data if points.is_empty() else otherwise


def _count(cases: Iterable[bool], sentence: str, needs: str, needed: float = _USUALLY) -> Verdict:
    outcomes = list(cases)
    if not outcomes:
        return Verdict(UNKNOWN, f"It needs {needs}.")
    share = sum(outcomes) / len(outcomes)
    verdict = HOLDS if share >= needed else PARTLY if share > 1 / 3 else FAILS
    return Verdict(verdict, sentence.format(f"{sum(outcomes):,} of {len(outcomes):,}"))


def _trend(points: pl.DataFrame, direction: str, needs: str) -> Verdict:
    lines = (
        points.group_by("detector", "dataset")
        .agg(slope=pl.cov("x", "y"), models=pl.len(), varies=_X.n_unique() > 1)
        .filter("varies")
    )
    slopes = lines["slope"] * (1 if direction == "rise" else -1)
    return _count(
        slopes > 1e-9,  # a flat line has a slope of rounding errors
        f"Trend lines that {direction}: {{}}, over {lines['models'].max()!r} models.",
        _lacking(points, needs, _MODELS),
    )


def _exceptions(points: pl.DataFrame, kind: str, needs: str) -> dict[str, Verdict]:
    return {
        f"With GradNorm, more accurate models accept more {kind} images.": _trend(
            points.filter(_IS_GRADNORM), "rise", _lacking(points, needs, "the detector gradnorm")
        ),
        f"Some model accepts more {kind} images than a less accurate one, as their robust "
        "ResNet did.": _odd_model(points, needs),
    }


def _odd_model(points: pl.DataFrame, needs: str) -> Verdict:
    pairs = (
        points.join(points, on="detector", suffix="_weaker", maintain_order="left")
        .filter(pl.col("x_weaker") < _X)
        .group_by("model", "model_weaker", maintain_order=True)
        .agg(worse=(pl.col("y_weaker") < _Y).mean())
    )
    if pairs.is_empty():
        return Verdict(UNKNOWN, f"It needs {_lacking(points, needs, _MODELS)}.")
    odd = pairs.filter(pl.col("worse") >= _USUALLY)["model"].unique(maintain_order=True)
    if odd.is_empty():
        return Verdict(FAILS, "None does with two thirds of the detectors.")
    return Verdict(HOLDS, f"With two thirds of the detectors or more: {some_of(odd, 3)}.")


def _msp_wins(points: pl.DataFrame, merit: pl.Expr) -> Sequence[bool]:
    """Whether msp is at least level with the best, in each contest that is not a tie of all."""
    contests = points.group_by("model", "dataset").agg(
        msp=merit.filter(_IS_MSP).max(), rival=merit.filter(~_IS_MSP).max(), worst=merit.min()
    )
    decided = contests.drop_nulls().filter(pl.max_horizontal("msp", "rival") > pl.col("worst"))
    return (decided["msp"] >= decided["rival"] - 1e-9).to_list()


def _msp_leads(
    points: pl.DataFrame, merit: pl.Expr, cases: str, needs: str, needed: float = _USUALLY
) -> Verdict:
    verdict, evidence = _count(
        _msp_wins(points, merit),
        f"It is first, alone or tied, for {{}} {cases}.",
        _lacking(points, needs, _RIVALS),
        needed,
    )
    papers = points.filter(pl.col("name").is_in(_PAPERS_FIVE))
    if papers.height < points.height and (wins := _msp_wins(papers, merit)):
        evidence += f" Among the paper's own detectors, for {sum(wins)} of {len(wins)}."
    return Verdict(verdict, evidence)


def _no_winner(points: pl.DataFrame) -> Verdict:
    contests = points.filter(pl.len().over("model") > 1)
    n_models = contests["model"].n_unique()
    if n_models < 2:
        needs = _lacking(points, _NOVEL, "two models with two detectors each")
        return Verdict(UNKNOWN, f"It needs {needs}.")
    best = contests.filter(_Y.min().over("model") == _Y)
    wins = best.group_by("detector", maintain_order=True).len().sort("len", maintain_order=True)
    detector, most = wins.row(-1)
    return Verdict(
        FAILS if most == n_models else HOLDS,
        f"The commonest winner, {detector}, has the lowest FPR for {most} of {n_models} models.",
    )
