"""Whether scores rank images alike, within a model and across models (Bitterwolf et al.)."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import polars as pl

from oodlake.measuring.layout import Layout
from oodlake.metrics.kernels import parallel_map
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

    def sample(detector: str) -> tuple[np.ndarray, np.ndarray]:
        scores = np.concatenate([scored.scores[detector] for scored in sets])[at]
        threshold = threshold_at_tpr(layout.whole[lookup.id_set].scores[detector], lookup.tpr)
        ranks = pl.Series(scores).rank().to_numpy() - (scores.size + 1) / 2
        with np.errstate(invalid="ignore"):  # a constant score has no rank correlation
            return (ranks / np.sqrt(np.square(ranks).sum())).astype(np.float32), scores >= threshold

    ranks, accepted = map(np.array, zip(*parallel_map(sample, layout.detectors), strict=True))
    names = images.select("dataset", "key", "digest")
    return Sampled(layout.model, layout.detectors, names, ranks, accepted)


def agreement(samples: Sequence[Sampled]) -> pl.DataFrame:
    """A row for each score and each model, with lists over that model's detectors.

    `spearman` is the rank correlation, and `differ` the share of images that one score accepts and
    the other rejects at its ID threshold. Models that saw other images have no row.
    """
    frames = []
    for alike in _by_images(samples):
        ranks = np.concatenate([sample.ranks for sample in alike])
        signs = 2 * np.concatenate([sample.accepted for sample in alike], dtype=np.float32) - 1
        spearman, differ = ranks @ ranks.T, (1 - signs @ signs.T / signs.shape[1]) / 2
        ends = np.cumsum([len(sample.detectors) for sample in alike])
        spans = [slice(end - len(s.detectors), end) for s, end in zip(alike, ends, strict=True)]
        for (ours, rows), (theirs, columns) in product(zip(alike, spans, strict=True), repeat=2):
            frames.append(
                pl.DataFrame({"detector": ours.detectors}).with_columns(
                    model=pl.lit(ours.model),
                    other_model=pl.lit(theirs.model),
                    spearman=_whole(spearman[rows, columns]),
                    differ=_whole(differ[rows, columns]),
                )
            )
    return pl.concat(frames)


def _whole(matrix: np.ndarray) -> pl.Series:
    return pl.Series(np.rint(matrix * PARTS)).cast(pl.List(pl.Int64), strict=False)


def _by_images(samples: Sequence[Sampled]) -> list[list[Sampled]]:
    groups: list[list[Sampled]] = []
    for sample in samples:
        alike = (g for g in groups if all(_same_images(sample.images, s.images) for s in g))
        if group := next(alike, None):
            group.append(sample)
        else:
            groups.append([sample])
    return groups


def _same_images(first: pl.DataFrame, second: pl.DataFrame) -> bool:
    """Imported outputs have no digests, so for them the keys must do."""
    return first.drop("digest").equals(second.drop("digest")) and bool(
        (first["digest"] == second["digest"]).all()
    )
