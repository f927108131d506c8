"""Checks the arrays that a caller hands to a detector's `fit` or `score`."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Final

import numpy as np

from oodlake.errors import ArrayError, DetectorError, suggest
from oodlake.metrics.detectors.fitting import Batch, FitSet
from oodlake.metrics.detectors.numeric.vectors import all_finite
from oodlake.metrics.detectors.rows import HEAD_KINDS, Head, Rows

TUNE_ROLES: Final = ("id", "covariate", "semantic")
_GROUPS = {"layers": "layer.", "scores": "score."}
_KEYWORDS = (
    *("logits", "features", "labels", "weight", "bias", "head", "odin", "tune", "others", "model"),
    *_GROUPS,
)


def head_from(given: Mapping[str, Any], earlier: Head | None) -> Head:
    """The head that the arguments describe. What they leave out comes from the `earlier` one."""
    for key in given:
        if key not in _KEYWORDS and not key.startswith(tuple(_GROUPS.values())):
            raise DetectorError(f"Unknown argument {key!r}. {suggest(key, _KEYWORDS)}")
    kind, weight, bias = given.get("head"), given.get("weight"), given.get("bias")
    if isinstance(kind, Head):
        return kind
    earlier = earlier or Head()
    if kind is None and weight is None and bias is None:
        return earlier
    if kind is not None and kind not in HEAD_KINDS:
        raise DetectorError(f"Unknown head {kind!r}. {suggest(str(kind), HEAD_KINDS)}")
    weight = earlier.weight if weight is None else _finite(_numbers(weight, "weight", 2), "weight")
    if bias is not None:
        bias = _finite(_numbers(bias, "bias", 1), "bias")
    elif earlier.weight is not None and weight is not None and weight.shape == earlier.weight.shape:
        bias = earlier.bias
    if weight is not None and bias is not None and len(bias) != len(weight):
        raise ArrayError(
            f"bias has {len(bias)} entries but weight has {len(weight)} rows. "
            "Give weight as (outputs, width)."
        )
    return Head(kind or earlier.kind, weight, bias, earlier.odin_temperature)


def rows_from(
    given: Mapping[str, Any],
    head: Head,
    needs: Collection[str],
    fitted_widths: Mapping[str, int],
    companions: Sequence[str] = (),
) -> Rows:
    """The needed arrays, with their shapes checked. `require_finite` checks their values."""
    patterns = ["logits" if need == "in_odds" else need for need in needs]
    arrays = {
        name: _array(value, name)
        for name, value in _flattened(given)
        if any(name == p or (p == "layer.*" and fnmatchcase(name, p)) for p in patterns)
    }
    widths = dict(fitted_widths)
    if head.weight is not None:
        widths |= dict(zip(("logits", "features"), head.weight.shape, strict=True))
    for name, array in arrays.items():
        if array.ndim == 2 and array.shape[1] != widths.get(name, array.shape[1]):
            raise ArrayError(
                f"{name} has {array.shape[1]} columns, but the fit set or the weight, which is "
                f"(outputs, width), calls for {widths[name]}."
            )
    if "logits" in arrays:
        _check_outputs(head, arrays["logits"].shape[1])
    others, model = {}, given.get("model")
    for name in (name for name in companions if name != model):
        if not isinstance(other := (given.get("others") or {}).get(name), Mapping):
            raise DetectorError(
                f"Give the model {name!r} as others={{{name!r}: {{'logits': ...}}}}."
            )
        others[name] = rows_from(other, head_from(other, None), ["logits"], {})
        if "logits" not in others[name].arrays:
            raise DetectorError(f"The model {name!r} in `others` lacks its logits.")
    counts = {name: len(rows) for name, rows in (arrays | others).items()}
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{name} has {count:,}" for name, count in counts.items())
        raise ArrayError(f"The arrays must have the same rows, but {listed}.")
    return Rows(arrays, head, others=others, model=model)


def fit_set_from(given: Mapping[str, Any], head: Head, needs: Collection[str]) -> FitSet:
    rows = rows_from(given, head, needs, {})
    if rows.arrays and not len(rows):
        raise ArrayError("The fit set has no rows.")
    if "labels" in rows.arrays:
        _check_labels(rows)
    if rows.arrays:
        Batch(rows, rows.arrays).map(lambda chunk: require_finite(chunk.part(0, len(chunk))))
    tune = given.get("tune") if {"outliers", "held_out"} & set(needs) else None
    held_out = {role: _tune_sets(role, sets, head) for role, sets in (tune or {}).items()}
    n_rows = len(rows) if rows.arrays else 0
    return FitSet(lambda: [rows], n_rows, head, names=list(rows.arrays), held_out=held_out)


def _tune_sets(role: str, sets: Any, head: Head) -> list[FitSet]:
    if role not in TUNE_ROLES:
        raise DetectorError(f"tune has an unknown key {role!r}. {suggest(role, TUNE_ROLES)}")
    listed = sets if isinstance(sets, list | tuple) else [sets]
    if not all(isinstance(arrays, Mapping) for arrays in listed):
        raise DetectorError(f"Give a tune set as {{{role!r}: {{'logits': ..., 'features': ...}}}}.")
    return [_tune_set(role, arrays, head) for arrays in listed]


def _tune_set(role: str, given: Mapping[str, Any], head: Head) -> FitSet:
    needs = ["logits", "features", *([] if role == "semantic" else ["labels"])]
    (rows,) = fit_set_from(given, head, needs).blocks()
    if not rows.arrays:
        raise DetectorError(f"The {role} tune set has neither logits nor features.")
    arrays = dict(rows.arrays)
    if role == "semantic":
        arrays["correct"] = np.zeros(len(rows), bool)
    elif {"logits", "labels"} <= set(arrays):
        arrays["correct"] = rows.prediction == rows.labels
    return FitSet(lambda: [Rows(arrays, head)], len(rows), head, names=list(arrays))


def require_finite(rows: Rows) -> None:
    for name in rows.arrays:
        if name != "labels":
            _finite(rows[name], name)
    for other in rows.others.values():
        require_finite(other)


def _flattened(given: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in given.items():
        if key in _GROUPS and value is not None:
            if not isinstance(value, Mapping):
                raise ArrayError(f"{key} must be a dict of arrays by name.")
            yield from ((f"{_GROUPS[key]}{name}", array) for name, array in value.items())
        elif value is not None and key not in ("weight", "tune", "model"):
            yield key, value


def _array(value: Any, name: str) -> np.ndarray:
    if name == "labels":
        labels = _numbers(value, name, 1)
        if not (np.abs(labels) < 2**31).all() or (labels != np.floor(labels)).any():
            raise ArrayError("labels must be whole numbers: the class of each row.")
        return labels.astype(np.int64)
    if name.startswith("score.") and np.ndim(value) == 1:
        return _numbers(value, name, 1)[:, None]
    return _numbers(value, name, 2)


def _numbers(value: Any, name: str, ndim: int) -> np.ndarray:
    try:
        # A torch tensor, such as a layer's weight, may carry gradients or lie on a device.
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (TypeError, ValueError) as error:
        raise ArrayError(f"{name} must be an array of numbers: {error}") from None
    if array.dtype.kind not in "fiu":
        raise ArrayError(f"{name} must hold real numbers, not {array.dtype}.")
    if array.ndim != ndim or 0 in array.shape[1:]:
        form = "(rows, columns), also for one row" if ndim == 2 else "one dimension"
        raise ArrayError(f"{name} has the shape {array.shape}. It must have {form}.")
    return array if array.dtype in (np.float16, np.float32) else array.astype(float, copy=False)


def _finite(array: np.ndarray, name: str) -> np.ndarray:
    if not all_finite(array):
        raise ArrayError(f"{name} holds NaN or infinite values. Leave out or recompute those rows.")
    return array


def _check_outputs(head: Head, outputs: int) -> None:
    if head.kind != "plain" and (outputs == 1) != (head.kind == "discriminator"):
        count = "one output" if head.kind == "discriminator" else "the classes and one more output"
        raise ArrayError(f"A {head.kind} head has {count}, but logits has {outputs} columns.")


def _check_labels(rows: Rows) -> None:
    head, labels = rows.head, rows.labels
    outputs = rows.widest(["logits"]) if "logits" in rows.arrays else None
    outputs = outputs if head.weight is None else len(head.weight)
    limit = np.inf if outputs is None else head.n_classes(outputs)
    if (wrong := labels[(labels < 0) | (labels >= limit)]).size:
        raise ArrayError(f"The label {wrong[0]} is no class of the model. Leave such rows out.")
