"""Which rows of a set are images that other sets hold too."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from oodlake.store.batches import output_digests
from oodlake.store.cache import Cache
from oodlake.store.files import fingerprint
from oodlake.store.outputs import Outputs


def is_among(cache: Cache, ours: Outputs, others: Sequence[Outputs]) -> np.ndarray:
    found = np.zeros(len(ours.rows), bool)
    for theirs in others:
        names = set(ours.placement.widths), set(theirs.placement.widths)
        if ours.from_images or names[0] == names[1]:
            a, b = ours.rows["digest"], theirs.rows["digest"]
        elif common := sorted(names[0] & names[1]):  # an import's digest is of all its arrays
            a, b = (_digests_of(cache, outputs, common) for outputs in (ours, theirs))
        else:
            continue
        found |= a.is_in(b.implode()).to_numpy()
    return found


def _digests_of(cache: Cache, outputs: Outputs, names: Sequence[str]) -> pl.Series:
    placement = outputs.placement
    entry = f"{outputs.home}/{fingerprint('digests', placement.digest, names)}"
    if (digests := cache.scores(entry)) is None:
        digests = np.empty(len(placement), np.uint64)
        for rows in placement.blocks():
            whole = output_digests(map(placement.take(rows).read, names))
            digests[rows] = np.frombuffer(b"".join(whole), np.uint64)[::2]
        cache.keep_scores(entry, digests)
    return pl.Series(digests)
