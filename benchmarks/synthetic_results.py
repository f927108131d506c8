"""Results of any size, measured from made-up scores."""

import numpy as np
import polars as pl

from oodlake.measuring import measure
from oodlake.results import GROUP, Results, ScoredSet
from oodlake.run_info import DetectorInfo, ModelInfo, RunInfo, SetInfo

_DETECTORS = ("msp", "max_logit", "energy", "gradnorm", "vim")
#: An ID set, four covariate and eight semantic sets: each one's role and share of the images.
_SETS = {
    "imagenet": ("id", 0.16),
    **{f"imagenet-{name}": ("covariate", 0.08) for name in ("v2", "sketch", "r", "a")},
    **dict.fromkeys(("svhn", "textures", "places", "inaturalist"), ("semantic", 0.03)),
    **dict.fromkeys(("sun", "imagenet-o", "ssb-easy", "ssb-hard"), ("semantic", 0.1)),
}


def made_up_rows(role: str, right: np.ndarray) -> pl.DataFrame:
    """The rows of a `ScoredSet` whose predictions are `right` or not."""
    names = [role] * 2 if role == "semantic" else [f"{role}-", f"{role}+"]
    return pl.select(row=pl.int_range(right.size)).with_columns(
        key=pl.format("{}.jpg", "row"),
        label=pl.lit(None, pl.Int64),
        prediction=pl.lit(0, pl.Int64),
        group=pl.Series(names, dtype=GROUP).gather(right.view(np.uint8)),
        category=pl.lit(None, pl.String),
        digest=pl.lit(None, pl.Binary),
    )


def synthetic_results(
    models: int, detectors: int, images: int, *, bootstrap: int = 0, decimals: int = 12
) -> Results:
    """Thirteen sets. Later models are more accurate, and a few `decimals` make heavy ties."""
    random = np.random.default_rng(0)
    model_names = [f"network-{i + 1}" for i in range(models)]
    names = [*_DETECTORS, *(f"another_detector_{i + 1}" for i in range(detectors))][:detectors]
    skills = random.uniform(0.6, 1.4, (len(_SETS), detectors))
    sets = []
    for (dataset, (role, share)), skill in zip(_SETS.items(), skills, strict=True):
        n = round(share * images)
        ease = random.normal(-0.8 * (role == "covariate"), size=n)
        for strength, model in zip(np.linspace(0.5, 1, models), model_names, strict=True):
            right = (ease + random.normal(strength, 0.5, n) > 0) & (role != "semantic")
            rows = made_up_rows(role, right)
            noise = random.normal(size=(detectors, n)) * np.linspace(0.6, 1, detectors)[:, None]
            scores = (ease / 2 + 2 * strength * right - skill[:, None] * ~right / 2 + noise).round(
                decimals
            )
            sets.append(
                ScoredSet(model, dataset, None, rows, dict(zip(names, scores, strict=True)))
            )
    info = RunInfo(
        tuple(ModelInfo(name) for name in model_names),
        tuple(SetInfo(name, role) for name, (role, _) in _SETS.items()),
        tuple(DetectorInfo(model, name, name, {}) for model in model_names for name in names),
        tpr=(0.95,),
        bootstrap=bootstrap,
    )
    return measure(sets, info)
