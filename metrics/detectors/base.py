"""The base class of every detector, and the running of several together."""

from collections.abc import Collection, Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from oodlake.errors import DetectorError
from oodlake.metrics.detectors import arguments
from oodlake.metrics.detectors.fitting import FitSet, State, Steps
from oodlake.metrics.detectors.parameters import conform, parameters_of
from oodlake.metrics.detectors.rows import Head, Memo, Rows
from oodlake.metrics.kernels import parallel_map

_MISSING = {
    "logits": "logits",
    "features": "features",
    "labels": "labels",
    "odin": "ODIN's perturbed logits, which the model's `odin` key makes extraction store",
    "layer.*": "inner layers, which the model's `layers` key makes extraction store",
}
_HINTS = {"score": "a ready-made score", "layer": "the inner layer"}


class Detector:
    """A dataclass of parameters that scores rows. A higher score means "accept".

    A subclass declares what it reads and defines `compute`. One that is fitted also defines either
    `learn`, or `steps` to share statistics and passes with other detectors.
    """

    name: ClassVar[str]
    version: ClassVar[int] = 1  # raise it when scores change: it keys the cache
    paper: ClassVar[str] = ""
    #: Arrays of the scored rows; also `weight` for the last layer, `in_odds` for an outlier head.
    needs: ClassVar[tuple[str, ...]] = ("logits",)
    #: Arrays of the fit set; also `outliers` for a semantic tune set, `held_out` for any tune sets.
    fit_needs: ClassVar[tuple[str, ...]] = ()
    grid: ClassVar[Mapping[str, tuple[Any, ...]]] = {}

    _state: State | None = None
    _head: Head | None = None
    _widths: Mapping[str, int] = {}

    def compute(self, rows: Rows) -> np.ndarray:
        """One score a row. Several threads call it at once, each with other rows."""
        raise NotImplementedError

    def learn(self, data: FitSet) -> State:
        """The fitted state, as named arrays."""
        (outcome,) = data.run([self.steps(data)])
        if isinstance(outcome, DetectorError):
            raise outcome
        return outcome

    def steps(self, data: FitSet) -> Steps[State]:
        """The fit as a generator of needs: see `fitting`."""
        yield ()
        return {}

    def __post_init__(self) -> None:
        for name, parameter in parameters_of(type(self)).items():
            value = getattr(self, parameter.attribute)
            try:
                vars(self)[parameter.attribute] = conform(value, parameter.annotation)
            except ValueError as error:
                raise DetectorError(
                    f"{self.name}: {name} must be {error}, not {value!r}."
                ) from None

    def parameters(self) -> dict[str, Any]:
        values = {name: getattr(self, p.attribute) for name, p in parameters_of(type(self)).items()}
        return {name: list(v) if isinstance(v, tuple) else v for name, v in values.items()}

    def inputs(self) -> tuple[str, ...]:
        """`needs`, as these parameters make them."""
        return self.needs

    def fit_inputs(self) -> tuple[str, ...]:
        """`fit_needs`, as these parameters make them."""
        return self.fit_needs

    def companions(self) -> tuple[str, ...]:
        """The other models whose rows it reads through `rows.others`."""
        return ()

    @property
    def reads_fit_set(self) -> bool:
        return bool(set(self.fit_inputs()) - {"outliers", "held_out"})

    @property
    def reads_held_out(self) -> bool:
        return bool(set(self.fit_inputs()) & {"outliers", "held_out"})

    def lacks(
        self,
        head: Head,
        names: Collection[str],
        fit_names: Collection[str] | None,
        held_out_roles: Collection[str],
    ) -> str | None:
        """Why it cannot serve a model with these arrays, or None. No `fit_names`: no fit set."""
        for need in self.inputs():
            if reason := _lacks(need, head, names):
                return f"needs {reason}"
        if self.reads_fit_set and fit_names is None:
            return "needs a fit set"
        for need in self.fit_inputs():
            if need == "outliers" and "semantic" not in held_out_roles:
                return "needs outliers: a semantic tune set"
            if need == "held_out" and not held_out_roles:
                return "needs tune sets"
            if need not in ("outliers", "held_out") and (
                why := _lacks(need, head, fit_names or ())
            ):
                return f"needs, for the fit set, {why}"
        return None

    @property
    def state(self) -> State:
        if self._state is None and self.fit_inputs():
            raise DetectorError(f"{self.name} is not fitted. Call its `fit` first.")
        return self._state or {}

    @cached_property
    def memo(self) -> Memo:
        """For what is derived from the state once and used on many blocks."""
        return Memo()

    def with_state(self, state: Mapping[str, np.ndarray]) -> Self:
        """A fitted copy."""
        return copy(self)._adopt(state)

    def _adopt(self, state: Mapping[str, np.ndarray], **attributes: Any) -> Self:
        arrays = {name: np.asarray(value) for name, value in state.items()}
        vars(self).update(_state=arrays, memo=Memo(), **attributes)  # frozen or not
        return self

    def fit(self, **arrays: Any) -> Self:
        """Fits this detector to `logits`, `features`, `labels`, `weight` and `bias`, as it needs.

        Also takes `head` (its kind), `layers` (a dict) and `tune`, which holds a dict of such
        arrays, or a list of them, for each of the roles `id`, `covariate` and `semantic`.
        """
        head = arguments.head_from(arrays, None)
        data = arguments.fit_set_from(arrays, head, self.fit_inputs())
        state: State = {}
        if self.fit_inputs():  # else even the head may come later, with the rows to score
            self._require(self.lacks(head, _Everything(), data.names, data.held_out))
            state = self.learn(data)
        widths = {name: data.width(name) for name in data.names if name != "labels"}
        return self._adopt(state, _head=head, _widths=widths)

    def score(self, **arrays: Any) -> np.ndarray:
        """One score for each row of `logits` and `features`, or whichever of them it needs.

        Also takes `weight`, `bias` and `head` if `fit` was not given them, `odin`, `layers` and
        `scores` (dicts), `others` (for each other model, a dict of such arguments) and `model`
        (this one's name, where the parameters name it among the others).
        """
        head = arguments.head_from(arrays, self._head)
        rows = arguments.rows_from(arrays, head, self.inputs(), self._widths, self.companions())
        self._require(self.lacks(head, rows.arrays, _Everything(), _Everything()))
        self.state  # noqa: B018 (refuses an unfitted detector, even for no rows)
        return _score_chunks([self], rows, (None,), arguments.require_finite)[0][0]

    def _require(self, reason: str | None) -> None:
        if reason:
            raise DetectorError(f"{self.name} {reason}.")


def fit_all(detectors: Sequence[Detector], data: FitSet) -> list[State | DetectorError]:
    """Each detector's state, or why it cannot be fitted. They share statistics and passes."""

    def steps(detector: Detector) -> Steps[State]:
        if detector.fit_inputs():
            fit_names = data.names if data.n_rows else None
            detector._require(detector.lacks(data.head, _Everything(), fit_names, data.held_out))
        if type(detector).learn is not Detector.learn:
            return detector.learn(data)
        return (yield from detector.steps(data))

    return data.run([steps(detector) for detector in detectors])


def score_all(
    detectors: Sequence[Detector], rows: Rows, subsets: Sequence[np.ndarray | None] = (None,)
) -> list[list[np.ndarray]]:
    """The scores by class subset, then by detector. A subset of None leaves `rows` as they are."""
    return _score_chunks(detectors, rows, subsets, lambda chunk: None)


def _score_chunks(
    detectors: Sequence[Detector], rows: Rows, subsets: Sequence[np.ndarray | None], check: Any
) -> list[list[np.ndarray]]:
    spans = rows.spans(name for detector in detectors for name in detector.inputs())
    scores = [[np.empty(len(rows)) for _ in detectors] for _ in subsets]

    def fill(span: tuple[int, int]) -> None:
        chunk = rows.part(*span)
        chunk.scored_by = detectors
        check(chunk)
        for classes, columns in zip(subsets, scores, strict=True):
            cut = chunk if classes is None else chunk.restricted(classes)
            for detector, column in zip(detectors, columns, strict=True):
                column[slice(*span)] = _checked(detector, detector.compute(cut), span[1] - span[0])

    parallel_map(fill, spans)
    return scores


def _checked(detector: Detector, scores: Any, n_rows: int) -> np.ndarray:
    scores = np.asarray(scores)
    if scores.shape != (n_rows,) or scores.dtype.kind not in "fiub":
        raise DetectorError(
            f"{detector.name} gave {scores.dtype} values of shape {scores.shape} for {n_rows} "
            "rows. Its `compute` must return one number a row."
        )
    if not np.isfinite(scores).all():
        raise DetectorError(
            f"{detector.name} gave NaN or infinite scores. Check its parameters, and that the "
            "outputs are of an ordinary size."
        )
    return scores


def _lacks(need: str, head: Head, names: Collection[str]) -> str | None:
    if need in ("logits", "weight") and head.kind == "discriminator":
        return "class logits, and a discriminator head has none"
    if need == "weight":
        return "the last layer's `weight`" if head.weight is None else None
    if need == "in_odds":
        if head.kind == "plain":
            return "a background, shared or discriminator head, or another model as `discriminator`"
        need = "logits"
    if need in names or (need == "layer.*" and any(n.startswith("layer.") for n in names)):
        return None
    kind, _, name = need.partition(".")
    return _MISSING.get(need) or f"{_HINTS.get(kind, 'the array')} {name or need!r}"


class _Everything(frozenset[str]):
    def __contains__(self, name: object) -> bool:
        return True

    def __bool__(self) -> bool:
        return True
