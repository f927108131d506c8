"""The protocols, as data, and the rows that they give for one model's sets."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from oodlake.metrics.formulas import metrics_over
from oodlake.run_info import SetInfo

EVERY_ROW = metrics_over("accept", "reject", "pairs")
LABELLED_SET = (*EVERY_ROW, *metrics_over("set"))


@dataclass(frozen=True)
class Rule:
    """A row for each set of the role `each`, or the one row "all".

    `accept` and `reject` list groups of rows: a role for all its sets, or "set" for the row's own.
    A final + or - keeps the correctly or the wrongly classified rows.
    """

    each: str
    accept: tuple[str, ...]
    reject: tuple[str, ...]
    metrics: tuple[str, ...] = EVERY_ROW


@dataclass(frozen=True)
class Protocol:
    """`needs` are roles that must have a set. A protocol that `pools` ignores class subsets."""

    reference: tuple[str, ...]
    rules: tuple[Rule, ...]
    needs: tuple[str, ...] = ()
    pools: bool = False


PROTOCOLS = {
    "conventional": Protocol(("id",), (Rule("semantic", ("id",), ("set",)),)),
    "g-odin": Protocol(
        ("id",), (Rule("covariate", ("id",), ("set",)), Rule("semantic", ("id",), ("set",)))
    ),
    "sem": Protocol(
        ("id", "covariate"),
        (Rule("semantic", ("id", "covariate"), ("set",)),),
        needs=("covariate", "semantic"),
        pools=True,
    ),
    "scod": Protocol(("id+",), (Rule("all", ("id+",), ("id-", "semantic")),), needs=("semantic",)),
    "ms-ood": Protocol(
        ("id+",),
        (
            Rule("id", ("set+",), ("set-",), LABELLED_SET),
            Rule("covariate", ("set+",), ("set-",), LABELLED_SET),
            Rule("semantic", ("id+",), ("set",), (*EVERY_ROW, "oscr")),
            Rule("all", ("id+", "covariate+"), ("id-", "covariate-", "semantic")),
        ),
    ),
}


class Part(NamedTuple):
    """Rows of a scored set: those whose group ends in `sign`, or all of them for ""."""

    dataset: str
    classes: str | None
    sign: str


class Sides(NamedTuple):
    accept: tuple[Part, ...]
    reject: tuple[Part, ...]
    reference: tuple[Part, ...]


class Cell(NamedTuple):
    """A protocol's row for one data set. A mean has the sides of each member, any other its own."""

    protocol: str
    dataset: str
    metrics: tuple[str, ...]
    members: tuple[Sides, ...]

    def datasets(self) -> list[str]:
        """The sorted names of the sets that it reads."""
        return sorted({part.dataset for sides in self.members for side in sides for part in side})


def plan_cells(sets: Sequence[SetInfo], labelled: Collection[str]) -> tuple[list[Cell], list[str]]:
    """The rows that these sets allow, and a note on each thing left out.

    `labelled` names the sets whose rows are known to be right or wrong.
    """
    cells: list[Cell] = []
    notes = []
    for name, protocol in PROTOCOLS.items():
        if lack := _lack(protocol, sets, labelled):
            notes.append(f"The protocol {name} was not computed: it lacks {lack}.")
            continue
        own: dict[str, Cell] = {}
        for rule in protocol.rules:
            for info in [None] if rule.each == "all" else [s for s in sets if s.role == rule.each]:
                if info and "set+" in rule.accept and info.name not in labelled:
                    notes.append(f"The protocol {name} leaves out {info.name!r}: it has no labels.")
                    continue
                dataset = info.name if info else "all"
                classes = dataset if info and info.restricted and not protocol.pools else None
                parts = (
                    tuple(_parts(groups, sets, labelled, info, classes))
                    for groups in (rule.accept, rule.reject, protocol.reference)
                )
                own[dataset] = Cell(name, dataset, rule.metrics, (Sides(*parts),))
        cells += [*own.values(), *_means(name, own, sets)]
    return cells, notes


def mean_members(sets: Sequence[SetInfo]) -> dict[str, list[str]]:
    """The sets behind `mean` and each `mean:SUITE`."""
    members = {"mean": [s.name for s in sets if s.role == "semantic" and s.in_mean]}
    for info in sets:
        if info.suite:
            members.setdefault(f"mean:{info.suite}", []).append(info.name)
    return members


def _lack(protocol: Protocol, sets: Sequence[SetInfo], labelled: Collection[str]) -> str:
    roles = {info.role for info in sets}
    lacks = [f"a {role} set" for role in protocol.needs if role not in roles]
    wanted = [rule.each for rule in protocol.rules]
    if not lacks and not {*roles, "all"} & set(wanted):
        lacks.append(f"a {' or '.join(wanted)} set")
    if "id+" in protocol.reference and not any(s.name in labelled for s in sets if s.role == "id"):
        lacks.append("labels and class logits for the ID set")
    return ", and ".join(lacks)


def _parts(
    groups: Sequence[str],
    sets: Sequence[SetInfo],
    labelled: Collection[str],
    own: SetInfo | None,
    classes: str | None,
) -> Iterator[Part]:
    for group in groups:
        role = group.rstrip("+-")
        sign = group[len(role) :]
        for info in sets:
            if (info is own if role == "set" else info.role == role) and (
                not sign or info.name in labelled
            ):
                yield Part(info.name, classes, sign)


def _means(protocol: str, own: dict[str, Cell], sets: Sequence[SetInfo]) -> Iterator[Cell]:
    for dataset, names in mean_members(sets).items():
        if cells := [own[name] for name in names if name in own]:
            shared = tuple(m for m in cells[0].metrics if all(m in c.metrics for c in cells))
            yield Cell(protocol, dataset, shared, tuple(cell.members[0] for cell in cells))
