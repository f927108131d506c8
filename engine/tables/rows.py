"""The rows of a table of results: each model's detectors, then each family's."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from statistics import fmean, pstdev

from oodlake.metrics.formulas import FORMULAS
from oodlake.tables.lookup import Lookup, Pair, percent
from oodlake.tables.table import Column, Table


class Rows:
    """Builds columns, in percent, over some pairs and over the families of their models."""

    def __init__(self, lookup: Lookup, pairs: Sequence[Pair] | None = None) -> None:
        self.lookup = lookup
        pairs = lookup.pairs if pairs is None else pairs
        families = {model.name: model.family for model in lookup.info.models}
        seeds: dict[tuple[str | None, str], list[Pair]] = {}
        for model, detector in pairs:
            seeds.setdefault((families[model], detector), []).append((model, detector))
        seeds = {key: members for key, members in seeds.items() if key[0] and len(members) > 1}
        self._has_families = bool(seeds)
        self.members = [[pair] for pair in pairs] + list(seeds.values())
        names = [f"{family} ({len(members)} models)" for (family, _), members in seeds.items()]
        self.keys = [
            Column("model", [model for model, _ in pairs] + names),
            Column("detector", [members[0][1] for members in self.members]),
        ]

    def column(
        self, group: str, name: str, metric: str, figure: Callable[[Pair], float | None]
    ) -> Column:
        means: list[float | None] = []
        spread: list[float | None] = []
        for members in self.members:
            values = [100 * value for value in map(figure, members) if value is not None]
            is_whole = len(values) == len(members)
            means.append(fmean(values) if is_whole else None)
            spread.append(pstdev(values) if is_whole and len(values) > 1 else None)
        return Column(
            name,
            means,
            group,
            decimals=2,
            spread=spread if self._has_families else None,
            higher_is_better=FORMULAS[metric].higher_is_better,
        )

    def cell(self, group: str, name: str, protocol: str, dataset: str, metric: str) -> Column:
        """A column of one row of the metrics."""
        figure = partial(self.lookup.value, protocol=protocol, dataset=dataset, metric=metric)
        return self.column(group, name, metric, figure)

    def accuracy(self, group: str = "", dataset: str | None = None) -> Column:
        return self.cell(group, "Acc.", "ms-ood", dataset or self.lookup.id_set, "accuracy")

    def table(self, title: str, columns: Iterable[Column], *notes: str) -> Table:
        """Leaves out the columns that hold nothing."""
        filled = [c for c in columns if any(value is not None for value in c.values)]
        if self._has_families:
            notes += ("± is the standard deviation over a family's n models, with divisor n.",)
        return Table(self.keys, filled, title, [note for note in notes if note])


def metric_name(metric: str, lookup: Lookup) -> str:
    """Such as "AUROC" or "FPR@95"."""
    formula = FORMULAS[metric]
    return f"{formula.title}@{percent(lookup.tpr)}" if formula.at_threshold else formula.title
