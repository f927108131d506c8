"""Which rows of a set are images that other sets hold too."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import polars as pl

from oodlake.store.batches import output_digests
from oodlake.store.cache import Cache
from oodlake.store.files import fingerprint
from oodlake.store.outputs import Outputs


def are_among(cache: Cache, sets: Sequence[Outputs], other: Outputs) -> list[np.ndarray]:
    """For each set, which of its rows `other` holds too.

    Sets with the same arrays are looked up together, since each look-up indexes all of `other`.
    """
    alike: dict[frozenset[str], list[int]] = defaultdict(list)
    for number, outputs in enumerate(sets):
        alike[frozenset(outputs.placement.widths)].append(number)
    masks = [np.zeros(len(outputs.rows), bool) for outputs in sets]
    for names, numbers in alike.items():
        compared = [other, *(sets[number] for number in numbers)]
        if other.from_images or names == set(other.placement.widths):
            theirs, *ours = (outputs.rows["digest"] for outputs in compared)
        elif common := sorted(names & set(other.placement.widths)):
            # An import's stored digest is of all its arrays.
            theirs, *ours = (_digests_of(cache, outputs, common) for outputs in compared)
        else:
            continue
        found = pl.concat(ours).is_in(theirs.implode()).to_numpy()
        ends = np.cumsum([len(digests) for digests in ours])
        for number, mask in zip(numbers, np.split(found, ends[:-1]), strict=True):
            masks[number] = mask
    return masks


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
