"""What a model's detectors are asked to tell apart on each set."""

from typing import NamedTuple

from oodlake.measuring.layout import Layout, Parts
from oodlake.protocols import Sides
from oodlake.tables.lookup import (
    MISCLASSIFIED,
    NOVEL,
    NOVEL_FROM_ID,
    SHIFTED,
    SHIFTED_FROM_ID,
    Lookup,
    Task,
)

_ROLES = {"id": "ID", "covariate": "C-OOD", "semantic": "S-OOD"}
_SIGNS = {"+": "+", "-": "−", "": ""}


class Contest(NamedTuple):
    task: Task
    dataset: str
    sides: Sides


def contests_of(layout: Layout, lookup: Lookup) -> list[Contest]:
    """One for each set: under ms-ood where the labels allow, and else against the whole ID set."""
    cells = {(cell.protocol, cell.dataset): cell for cell in layout.cells}
    found: dict[str, Contest] = {}
    for task in (MISCLASSIFIED, SHIFTED, SHIFTED_FROM_ID, NOVEL, NOVEL_FROM_ID):
        for dataset in lookup.sets(task.role):
            if cell := cells.get((task.protocol, dataset)):
                found.setdefault(dataset, Contest(task, dataset, cell.members[0]))
    return list(found.values())


def has_both_sides(contest: Contest, layout: Layout) -> bool:
    return bool(layout.size(contest.sides.accept) and layout.size(contest.sides.reject))


def group_name(parts: Parts, lookup: Lookup) -> str:
    """Averly and Chao's name for some rows of one set, such as "C-OOD+"."""
    [part] = parts
    role = next(s.role for s in lookup.info.datasets if s.name == part.dataset)
    return _ROLES[role] + _SIGNS[part.sign]
