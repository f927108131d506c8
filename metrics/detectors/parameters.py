"""The values that a detector's parameters may take, read from their annotations."""

import math
from collections.abc import Callable
from dataclasses import MISSING, dataclass, fields, is_dataclass
from functools import cache
from numbers import Real
from types import NoneType, UnionType
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    Literal,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

import numpy as np


@dataclass(frozen=True)
class Rule:
    words: str
    holds: Callable[[Any], bool]


Positive = Annotated[float, Rule("a number above 0", lambda value: value > 0)]
NonNegative = Annotated[float, Rule("a number of 0 or more", lambda value: value >= 0)]
Fraction = Annotated[float, Rule("a fraction from 0 to 1, such as 0.9", lambda v: 0 <= v <= 1)]
Share = Annotated[float, Rule("a fraction above 0, up to 1", lambda value: 0 < value <= 1)]
Count = Annotated[int, Rule("a whole number above 0", lambda value: value > 0)]

_WORDS = {float: "a number", int: "a whole number", bool: "true or false", str: "text"}


@dataclass(frozen=True)
class Parameter:
    attribute: str
    annotation: Any
    default: Any  # MISSING if it must be given


def parameters_of(cls: Any) -> dict[str, Parameter]:
    """A detector class's parameters, by the names that users write."""
    if not is_dataclass(cls):
        return {}
    try:
        hints = get_type_hints(cls, include_extras=True)
    except NameError:  # a user's annotation names something that exists only for type checkers
        hints = {}
    return {
        field.metadata.get("parameter", field.name): Parameter(
            field.name,
            hints.get(field.name, Any),
            field.default if field.default_factory is MISSING else field.default_factory(),
        )
        for field in fields(cls)
        if field.init
    }


if not TYPE_CHECKING:  # mypy takes a class for unhashable
    parameters_of = cache(parameters_of)


def conform(value: Any, annotation: Any) -> Any:
    """The value as the annotated type. The ValueError for one that does not fit says what would."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if isinstance(value, np.generic):
        value = value.item()
    if origin in (Union, UnionType):
        kinds = [kind for kind in arguments if kind is not NoneType]
        if value is None and NoneType in arguments:
            return None
        return conform(value, kinds[0]) if len(kinds) == 1 else value
    if origin is Annotated:
        rule = next((note for note in arguments if isinstance(note, Rule)), None)
        try:
            value = conform(value, arguments[0])
        except ValueError:
            if rule is None:
                raise
            raise ValueError(rule.words) from None
        if rule and not rule.holds(value):
            raise ValueError(rule.words)
        return value
    if origin is Literal:
        if not isinstance(value, str | int) or value not in arguments:
            raise ValueError(" or ".join(map(repr, arguments)))
        return value
    if origin is tuple:
        if not isinstance(value, list | tuple):
            raise ValueError("a list")
        try:
            return tuple(conform(item, arguments[0]) for item in value)
        except ValueError as error:
            raise ValueError(f"a list in which each item is {error}") from None
    if annotation not in _WORDS:
        return value
    if not _is_a(value, annotation):
        raise ValueError(_WORDS[annotation])
    return annotation(value)


def _is_a(value: Any, kind: type) -> bool:
    if kind in (bool, str):
        return isinstance(value, kind)
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    return is_number and abs(value) < 1e300 and (kind is float or value == math.floor(value))
