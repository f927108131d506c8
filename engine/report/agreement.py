"""Whether scores rank images alike, within a model and across models (Bitterwolf et al.)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from oodlake.measuring.layout import Layout
from oodlake.metrics.thresholds import threshold_at_tpr
from oodlake.report.outlines import PARTS
from oodlake.tables.lookup import Lookup

#: Every pair of scores is compared, so larger studies are sampled.
MOST_IMAGES = 20_000


class Sampled(NamedTuple):
    """One model's sample. The matrices have a row a detector and a column an image."""

    model: str
    detectors: Sequence[str]
    images: pl.DataFrame
    ranks: np.ndarray  # centred, and of unit length
    accepted: np.ndarray


def sample_scores(layout: Layout, lookup: Lookup) -> Sampled:
    """The images whose keys hash lowest, which are the same for every model that saw the same."""
    sets = list(layout.whole.values())
    images = (
        pl.concat(s.rows.select("key", "digest", dataset=pl.lit(s.dataset)) for s in sets)
        .with_row_index()
        .with_columns(luck=pl.concat_str("dataset", "key").hash())
        .bottom_k(MOST_IMAGES, by=["luck", "dataset"])
        .sort("luck", "dataset", "index")
    )
    at = images["index"].to_numpy()
    scores = [np.concatenate([s.scores[name] for s in sets])[at] for name in layout.detectors]
    reference = layout.whole[lookup.id_set].scores
    thresholds = [threshold_at_tpr(reference[name], lookup.tpr) for name in layout.detectors]
    ranks = pl.DataFrame(scores, orient="col").select(pl.all().rank()).to_numpy().T
    ranks = ranks - ranks.mean(axis=1, keepdims=True)
    with np.errstate(invalid="ignore"):  # a constant score has no rank correlation
        ranks /= np.linalg.norm(ranks, axis=1, keepdims=True)
    accepted = np.array(scores) >= np.array(thresholds)[:, None]
    names = images.select("dataset", "key", "digest")
    return Sampled(layout.model, layout.detectors, names, ranks.astype(np.float32), accepted)


def agreement(samples: Sequence[Sampled]) -> pl.DataFrame:
    """A row for each score and each model, with lists over that model's detectors.

    `spearman` is the rank correlation, and `differ` the share of images that one score accepts and
    the other rejects at its ID threshold. Models that saw other images have no row.
    """
    frames = []
    for first in samples:
        ours = first.accepted.astype(np.float32)
        for second in samples:
            if not _same_images(first.images, second.images):
                continue
            theirs = second.accepted.astype(np.float32)
            differ = ours.sum(axis=1)[:, None] + theirs.sum(axis=1) - 2 * ours @ theirs.T
            frames.append(
                pl.DataFrame({"detector": first.detectors}).with_columns(
                    model=pl.lit(first.model),
                    other_model=pl.lit(second.model),
                    spearman=_whole(first.ranks @ second.ranks.T),
                    differ=_whole(differ / ours.shape[1]),
                )
            )
    return pl.concat(frames)


def _whole(matrix: np.ndarray) -> pl.Series:
    return pl.Series(np.rint(matrix * PARTS)).cast(pl.List(pl.Int64), strict=False)


def _same_images(first: pl.DataFrame, second: pl.DataFrame) -> bool:
    """Imported outputs have no digests, so for them the keys must do."""
    return first.drop("digest").equals(second.drop("digest")) and bool(
        (first["digest"] == second["digest"]).all()
    )
