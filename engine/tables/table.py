"""A table as columns of values, before any format is chosen."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import polars as pl

MISSING = "–"


@dataclass(frozen=True)
class Column:
    """Values under `name`. Neighbours with the same `group` share a heading above their names."""

    name: str
    values: Sequence[Any]
    group: str = ""
    decimals: int = 4
    #: Standard deviations, shown after the values.
    spread: Sequence[float | None] | None = None
    #: Where the direction is known, the best values are set in bold.
    higher_is_better: bool | None = None

    @property
    def heading(self) -> str:
        return f"{self.group} {self.name}".strip()

    @cached_property
    def is_numeric(self) -> bool:
        return not any(isinstance(value, str | bool) for value in self.values)

    @cached_property
    def texts(self) -> list[str]:
        spread = self.spread or [None] * len(self.values)
        return [
            self._text(value) + ("" if deviation is None else f" ± {self._text(deviation)}")
            for value, deviation in zip(self.values, spread, strict=True)
        ]

    def best_rows(self) -> set[int]:
        """The rows that hold the best value as printed; none where all rows tie."""
        if self.higher_is_better is None:
            return set()
        shown = {i: round(v, self.decimals) for i, v in enumerate(self.values) if v is not None}
        if len(set(shown.values())) < 2:
            return set()
        best = (max if self.higher_is_better else min)(shown.values())
        return {row for row, value in shown.items() if value == best}

    def _text(self, value: object) -> str:
        if value is None:
            return MISSING if self.is_numeric else ""
        if isinstance(value, float):
            too_small = 0 < abs(value) < 0.5 * 10**-self.decimals and self.higher_is_better is None
            return f"{value:.1e}" if too_small else f"{value:.{self.decimals}f}"
        return f"{value:,}" if type(value) is int else str(value)


@dataclass(frozen=True)
class Table:
    """`keys` name the rows, and are repeated where a wide table is folded."""

    keys: Sequence[Column]
    figures: Sequence[Column] = ()
    title: str | None = None
    notes: Sequence[str] = ()

    @property
    def columns(self) -> list[Column]:
        return [*self.keys, *self.figures]

    @classmethod
    def of(cls, frame: pl.DataFrame, title: str | None = None) -> "Table":
        return cls([Column(series.name, series.to_list()) for series in frame], title=title)
