"""Scores from a row's nearest fit rows, found exactly. ĥ is the features scaled to length 1."""

from dataclasses import dataclass

import numpy as np

from oodlake.errors import DetectorError
from oodlake.metrics.detectors.banks import Bank, BankDetector, Largest, scan
from oodlake.metrics.detectors.fitting import FitSet, Need, PerRow, State, Steps
from oodlake.metrics.detectors.numeric.products import product, product_type, unpack
from oodlake.metrics.detectors.numeric.vectors import squared_norms
from oodlake.metrics.detectors.parameters import Count, Positive
from oodlake.metrics.detectors.rows import Rows
from oodlake.metrics.kernels import kernel

_CLOSE = 0.02  # below this share of the squared lengths, a distance from products loses digits
_LEAST_RELATION = 0.03


def _unit(rows: Rows) -> np.ndarray:
    return rows.unit_features


def _unit_length(rows: Rows) -> np.ndarray:
    """‖ĥ‖: 1, or 0 for features that are all zero."""
    return np.sign(rows.feature_norms[1])


def _energy(rows: Rows) -> np.ndarray:
    return rows.softmax().log_sum_exp


def _probabilities(rows: Rows) -> np.ndarray:
    return rows.softmax().probabilities(product_type(rows.logits.shape[1]))


def _unit_bank(data: FitSet, name: str, k: int = 1) -> Need:
    if k > data.n_rows:
        raise DetectorError(f"{name}: k = {k} exceeds the {data.n_rows:,} fit rows. Lower k.")
    return Bank, _unit, data.n_rows, "features"


class Nearest(Largest):
    """The k nearest bank vectors, where each vector is a direction times a length."""

    def __init__(self, k: int, lengths: np.ndarray, state: State) -> None:
        super().__init__(k, 2 * lengths, state["lengths"], state["negated_squares"])
        self._lengths, self._state = lengths, state

    @staticmethod
    def state_of(bank: np.ndarray, lengths: np.ndarray) -> State:
        return {"bank": bank, "lengths": lengths, "negated_squares": -(lengths**2)}

    def squared_distance(self, directions: np.ndarray) -> np.ndarray:
        """To the kth nearest."""
        entries, own = self.entries[:, 0], self._lengths
        theirs = self._state["lengths"][entries]
        squares = own**2 - self.values[:, 0]
        close = np.flatnonzero(squares < _CLOSE * (own**2 + theirs**2))
        if len(close):
            neighbours = unpack(self._state["bank"], entries[close]) * theirs[close, None]
            squares[close] = squared_norms(directions[close] * own[close, None] - neighbours)
        return squares


@dataclass(frozen=True)
class NearestNeighbours(BankDetector):
    """Minus the distance from ĥ to its kth nearest ĥ_i."""

    name = "knn"
    paper = "Sun et al. 2022"
    needs = ("features",)
    fit_needs = ("features",)
    grid = {"k": (50, 100, 200, 500, 1000)}
    k: Count = 50

    def steps(self, data: FitSet) -> Steps[State]:
        needs = [_unit_bank(data, self.name, self.k), (PerRow, _unit_length, "features")]
        return Nearest.state_of(*(yield needs))

    def reader(self, rows: Rows) -> Nearest:
        return Nearest(self.k, _unit_length(rows), self.state)

    def compute(self, rows: Rows) -> np.ndarray:
        return -np.sqrt(self.scanned(rows).squared_distance(rows.unit_features))


@dataclass(frozen=True)
class NeighbourGuidance(BankDetector):
    """lse z times the mean of the k largest lse(z_i)·ĥ_iᵀĥ."""

    name = "nnguide"
    paper = "Park et al. 2023"
    needs = ("logits", "features")
    fit_needs = ("logits", "features")
    k: Count = 10

    def steps(self, data: FitSet) -> Steps[State]:
        bank, energies = yield [_unit_bank(data, self.name, self.k), (PerRow, _energy, "logits")]
        return {"bank": bank, "energies": energies}

    def reader(self, rows: Rows) -> Largest:
        energies = self.state["energies"]
        offsets = self.memo("offsets", lambda: np.zeros(len(energies)))
        return Largest(self.k, np.ones(len(rows)), energies, offsets)

    def compute(self, rows: Rows) -> np.ndarray:
        return _energy(rows) * self.scanned(rows).values.mean(axis=1)


class _Relations:
    def __init__(self, probabilities: np.ndarray, bank: np.ndarray, power: float) -> None:
        self._probabilities, self._bank, self._power = probabilities, bank, power
        self.totals = np.zeros(len(probabilities))

    def see(self, panels: slice, products: np.ndarray) -> None:
        agreement = product(self._probabilities, self._bank[panels])
        _add_relations(products, agreement, self._power, self.totals)


@dataclass(frozen=True)
class Relation(BankDetector):
    """Σ r_i^power over the r_i above 0.03, where r_i = max(ĥᵀĥ_i, 0)·pᵀp_i."""

    name = "relation"
    paper = "Kim et al. 2023"
    needs = ("logits", "features")
    fit_needs = ("logits", "features")
    grid = {"power": (1.0, 2.0, 4.0, 6.0, 8.0)}
    power: Positive = 1.0

    def steps(self, data: FitSet) -> Steps[State]:
        needs = [_unit_bank(data, self.name), (Bank, _probabilities, data.n_rows, "logits")]
        return dict(zip(("bank", "probabilities"), (yield needs), strict=True))

    def reader(self, rows: Rows) -> _Relations:
        bank, probabilities = self.state["probabilities"], _probabilities(rows)
        if rows.classes is not None:
            probabilities, cut = np.zeros((len(rows), bank.shape[1]), bank.dtype), probabilities
            probabilities[:, rows.classes] = cut
        return _Relations(probabilities, bank, self.power)

    def compute(self, rows: Rows) -> np.ndarray:
        if rows.classes is None:
            return self.scanned(rows).totals
        reader = self.reader(rows)  # the shared scan is of the whole classifier
        scan(rows, self.state["bank"], [reader])
        return reader.totals


@kernel()
def _add_relations(
    cosines: np.ndarray, agreement: np.ndarray, power: float, totals: np.ndarray
) -> None:
    for i in range(len(cosines)):
        for j in range(cosines.shape[1]):
            relation = np.float64(cosines[i, j]) * agreement[i, j]
            if relation > _LEAST_RELATION:
                totals[i] += relation if power == 1 else relation**power
