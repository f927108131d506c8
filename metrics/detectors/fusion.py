"""One score for misclassified, shifted and novel images, learned from other detectors' scores."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from oodlake.errors import DetectorError
from oodlake.metrics.detectors.base import Detector, fit_all, score_all
from oodlake.metrics.detectors.fitting import FitSet, State
from oodlake.metrics.detectors.outlier_heads import odds_of_both
from oodlake.metrics.detectors.parameters import Positive
from oodlake.metrics.detectors.registry import create_detector
from oodlake.metrics.detectors.rows import Head, Rows

# None keeps a bank, so that a fused guard stays small.
MEMBERS = (
    *("msp", "max_logit", "energy", "entropy", "margin", "gen", "s1"),
    *("gradnorm", "feature_norm", "lts", "scale", "mcm"),
    *("fdbd", "nci", "cosine", "she", "vim", "mahalanobis_pp", "relative_mahalanobis"),
)
_LINEAR_RANGE = 3.0  # interquartile ranges; beyond them a score counts by its logarithm


@dataclass(frozen=True)
class Fusion(Detector):
    """Log-odds of P(known class) · P(right, given that). Each is a logistic model of the `members`'
    scores, with no negative weight, fitted on the tune sets."""

    name = "fusion"
    fit_needs = ("logits", "features", "labels", "held_out")
    #: By default, those of MEMBERS that can serve the model.
    members: tuple[str, ...] = ()
    penalty: Positive = 0.003

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.name in self.members or len(set(self.members)) < len(self.members):
            raise DetectorError("fusion: members must name other detectors, each of them once.")
        vars(self)["version"] = Fusion.version + sum(m.version for m in self._candidates)

    @cached_property
    def _candidates(self) -> list[Detector]:
        return [create_detector(name) for name in self.members or MEMBERS]

    def _required(self) -> list[Detector]:
        """The members that it cannot do without."""
        if self._state is None:
            return self._candidates if self.members else []
        return self.memo("members", self._fitted_members)

    def _fitted_members(self) -> list[Detector]:
        return [
            member.with_state(_part_of(self.state, member.name))
            for member in (self._candidates[number] for number in self.state["members"])
        ]

    def inputs(self) -> tuple[str, ...]:
        return tuple({"logits", *(need for m in self._required() for need in m.inputs())})

    def fit_inputs(self) -> tuple[str, ...]:
        own = {need for member in self._candidates for need in member.fit_inputs()}
        return tuple({"held_out", *own})

    def lacks(
        self,
        head: Head,
        names: Collection[str],
        fit_names: Collection[str] | None,
        held_out_roles: Collection[str],
    ) -> str | None:
        for member in (create_detector("msp"), *self._required()):
            if reason := member.lacks(head, names, fit_names, held_out_roles):
                return reason
        return None if "id" in held_out_roles else "needs an ID tune set"

    def learn(self, data: FitSet) -> State:
        sets = [(role, part) for role, parts in data.held_out.items() for part in parts]
        numbers, members = self._fit_members(data, [part for _, part in sets])
        columns, is_known, is_right = [], [], []
        for role, part in sets:
            for block in part.blocks():
                columns.append(np.column_stack(score_all(members, block)[0]))
                is_known.append(np.full(len(block), float(role != "semantic")))
                is_judged = role != "semantic" and "correct" in part.names
                is_right.append(1.0 * block["correct"] if is_judged else np.nan * is_known[-1])
        scores = np.concatenate(columns)
        low, centre, high = np.quantile(scores, [0.25, 0.5, 0.75], axis=0)
        spread = np.where(high > low, high - low, scores.std(axis=0) + (np.ptp(scores, 0) == 0))
        signals = _standardised(scores, centre, spread)
        factors = [
            _logistic(signals, outcomes, self.penalty)
            for outcomes in map(np.concatenate, (is_known, is_right))
            if {0, 1} <= set(np.unique(outcomes))
        ]
        if not any(factor[1:].any() for factor in factors):
            raise DetectorError(
                "fusion found nothing in the tune sets that its members tell apart. They need "
                "novel images, or labelled images with right and wrong predictions."
            )
        own = {"members": np.array(numbers), "centre": centre, "spread": spread}
        theirs = {f"{m.name}.{key}": array for m in members for key, array in m.state.items()}
        return own | theirs | {"factors": np.array(factors)}

    def _fit_members(
        self, data: FitSet, tune_sets: Sequence[FitSet]
    ) -> tuple[list[int], list[Detector]]:
        names = set.intersection(*(set(part.names) for part in tune_sets))
        fit_names = data.names if data.n_rows else None
        self._require(self.lacks(data.head, names, fit_names, data.held_out))
        able = {
            number: member
            for number, member in enumerate(self._candidates)
            if not member.lacks(data.head, names, fit_names, data.held_out)
        }
        fitted = {}
        for number, state in zip(able, fit_all(list(able.values()), data), strict=True):
            if not isinstance(state, DetectorError):
                fitted[number] = able[number].with_state(state)
            elif self.members:
                raise state
        return list(fitted), list(fitted.values())

    def compute(self, rows: Rows) -> np.ndarray:
        state = self.state
        scores = np.column_stack([member.compute(rows) for member in self._required()])
        signals = _standardised(scores, state["centre"], state["spread"])
        # Not a matrix product, whose rounding would depend on a row's place in its block.
        odds = [sum(signals.T * factor[1:, None], factor[0]) for factor in state["factors"]]
        return reduce(odds_of_both, odds)


def _part_of(state: State, member: str) -> State:
    parts = ((*key.partition("."), array) for key, array in state.items())
    return {key: array for owner, _, key, array in parts if owner == member}


def _standardised(scores: np.ndarray, centre: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """The tails are drawn in, since some scores are exponentials and one could outvote the rest."""
    return _LINEAR_RANGE * np.arcsinh((scores - centre) / spread / _LINEAR_RANGE)


def _logistic(signals: np.ndarray, outcomes: np.ndarray, penalty: float) -> np.ndarray:
    """The intercept and then the weights, from the rows whose outcome is not NaN.

    Every member says that higher is better, so a negative weight would fit only this kind of shift.
    """
    from scipy.optimize import minimize  # slow to import, and only a fit needs it
    from scipy.special import expit, log_expit

    is_given = ~np.isnan(outcomes)
    x, y = signals[is_given], outcomes[is_given]

    def loss(factor: np.ndarray) -> tuple[float, np.ndarray]:
        weights = factor[1:]
        odds = factor[0] + x @ weights
        errors = (expit(odds) - y) / len(y)
        value = penalty / 2 * weights @ weights - log_expit((2 * y - 1) * odds).mean()
        return value, np.append(errors.sum(), errors @ x + penalty * weights)

    bounds = [(None, None)] + [(0, None)] * x.shape[1]
    options = {"ftol": 1e-14, "gtol": 1e-9}
    return minimize(loss, np.zeros(len(bounds)), jac=True, bounds=bounds, options=options).x
