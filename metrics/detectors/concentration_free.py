"""CFOOD: how large the fit rows' neighbourhoods must be before enough of them take a row in."""

import math
from dataclasses import dataclass

import numpy as np

from oodlake.errors import DetectorError
from oodlake.metrics.detectors.banks import Bank
from oodlake.metrics.detectors.base import Detector
from oodlake.metrics.detectors.fitting import FitSet, PerRow, State, Steps
from oodlake.metrics.detectors.numeric.products import product, unpack
from oodlake.metrics.detectors.numeric.vectors import for_kernel, squared_norms
from oodlake.metrics.detectors.parameters import Share
from oodlake.metrics.detectors.rows import Rows
from oodlake.metrics.kernels import kernel, parallel_map

_KAPPAS = np.concatenate(
    [np.linspace(0.001, 0.1, 100), np.linspace(0.105, 0.5, 81), np.linspace(0.51, 0.99, 49)]
)
_ROWS = 96  # compared with the whole bank at a time


def _lot(rows: Rows) -> np.ndarray:
    """A hash of each row, so that the sample does not depend on the order or the shards."""
    words = for_kernel(rows.features.astype(np.float32, copy=False).view(np.uint32))
    return rows.whole_memo("lot", lambda: _hash_rows(words))


def _distances(directions: np.ndarray, bank: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Squared, from unit or zero vectors to the bank's."""
    distances = product(directions, bank)[:, : len(lengths)] * -2
    distances += lengths
    distances += np.sign(squared_norms(directions)).astype(distances.dtype)[:, None]
    return distances


@dataclass(frozen=True)
class ConcentrationFree(Detector):
    """Minus the least κ at which a share rho of the n bank rows have ĥ within the radius of their
    κn nearest. The bank is that `fraction` of the fit set."""

    name = "cfood"
    needs = ("features",)
    fit_needs = ("features",)
    grid = {"rho": (0.001, 0.005, 0.01, 0.05)}
    rho: Share = 0.01
    fraction: Share = 0.1

    def steps(self, data: FitSet) -> Steps[State]:
        size = math.floor(round(self.fraction * data.n_rows, 6))
        if size < 2:
            raise DetectorError(
                f"cfood: a fraction {self.fraction:g} of {data.n_rows:,} fit rows leaves no "
                "neighbours. Raise `fraction`, or fit on more rows."
            )
        (lots,) = yield [(PerRow, _lot, "features")]
        last = np.partition(lots, size - 1)[size - 1]
        size = int((lots <= last).sum())  # copies of a row are drawn together

        def drawn(rows: Rows) -> np.ndarray:
            return rows.unit_features[_lot(rows) <= last]

        (bank,) = yield [(Bank, data.memo(("drawn", size), lambda: drawn), size, "features")]
        return data.memo(("radii", size), lambda: _with_radii(data, bank, size))

    def compute(self, rows: Rows) -> np.ndarray:
        state = self.state
        enough = max(math.ceil(round(self.rho * len(state["lengths"]), 6)), 1)
        radii, kappas = for_kernel(state["radii"]), np.append(state["kappas"], 1.0)

        def measure() -> np.ndarray:
            parts = np.split(rows.unit_features, range(_ROWS, len(rows), _ROWS))
            distances = (_distances(part, state["bank"], state["lengths"]) for part in parts)
            return -kappas[np.concatenate([_first_step(d, radii, enough) for d in distances])]

        return rows.whole_memo(("cfood", id(self)), measure)


def _with_radii(data: FitSet, bank: np.ndarray, size: int) -> State:
    # A row is its own nearest, at rank 0.
    ranks, steps = np.unique(np.maximum((_KAPPAS * size).astype(np.int64), 1), return_index=True)
    parts = np.split(np.arange(size), range(_ROWS, size, _ROWS))
    squares = np.concatenate([squared_norms(unpack(bank, part)) for part in parts])
    lengths = np.sign(squares).astype(bank.dtype)
    radii = data.scratch((len(ranks), size), bank.dtype)

    def fill(part: np.ndarray) -> None:
        distances = _distances(unpack(bank, part), bank, lengths)
        distances.sort(axis=1)
        radii[:, part] = distances[:, ranks].T

    parallel_map(fill, parts)
    return {"bank": bank, "lengths": lengths, "radii": radii, "kappas": _KAPPAS[steps]}


@kernel()
def _first_step(distances: np.ndarray, radii: np.ndarray, enough: int) -> np.ndarray:
    """For each row, the first step of the grid at which enough radii reach it, by bisection."""
    out = np.empty(len(distances), np.int64)
    for i in range(len(distances)):
        low, high = 0, len(radii)
        while low < high:
            step, reached = (low + high) // 2, 0
            for j in range(radii.shape[1]):
                reached += radii[step, j] >= distances[i, j]
            low, high = (low, step) if reached >= enough else (step + 1, high)
        out[i] = low
    return out


@kernel()
def _hash_rows(words: np.ndarray) -> np.ndarray:
    out = np.empty(len(words), np.uint64)
    for i in range(len(words)):
        total = np.uint64(0)
        for j in range(words.shape[1]):  # SplitMix64's finaliser, of each value with its place
            mixed = np.uint64(words[i, j]) | (np.uint64(j + 1) << np.uint64(32))
            mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
            mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
            total += mixed ^ (mixed >> np.uint64(31))
        out[i] = total
    return out
