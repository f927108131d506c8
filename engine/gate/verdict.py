"""What the gate found, as text, Markdown and JUnit XML."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal
from xml.etree import ElementTree

import polars as pl

from oodlake.gate.rows import NAMES
from oodlake.tables import visible
from oodlake.tables.formats import write
from oodlake.tables.table import Column, Table

_PASSING = ["ok", "improved", "within noise"]
#: Keeps a pull request's comment within its size limit. JUnit and `Verdict.rows` have them all.
_ROWS_SHOWN = 100


@dataclass(frozen=True, eq=False, repr=False)
class Verdict:
    """True if the gate passes.

    `rows` has model, detector, protocol, dataset, metric, at_tpr, test, expected, value,
    tolerance, outcome and detail.
    """

    rows: pl.DataFrame
    notes: tuple[str, ...] = ()

    @property
    def failures(self) -> pl.DataFrame:
        return self.rows.filter(~pl.col("outcome").is_in(_PASSING))

    @property
    def passed(self) -> bool:
        return self.failures.is_empty()

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return self.render()

    def render(self, format: Literal["text", "markdown"] = "text") -> str:
        """The counts, then the failing rows with the worst first, then the notes."""
        counts = Counter(self.rows["outcome"].to_list()).most_common()
        title = "Passed: " if self.passed else "Failed: "
        title += ", ".join(f"{count:,} {outcome}" for outcome, count in counts) + "."
        change = (pl.col("value") - pl.col("expected")).abs()
        failures = self.failures.sort(change, descending=True, maintain_order=True)
        more = failures.height - _ROWS_SHOWN
        notes = [f"{more:,} more failing rows are not shown."] * (more > 0) + list(self.notes)
        shown = failures.head(_ROWS_SHOWN).select(
            pl.concat_str(NAMES, separator=":").alias("row"),
            *("at_tpr", "expected", "value", "outcome", "detail"),
        )
        columns = [Column(s.name, s.to_list()) for s in shown if s.null_count() < s.len()]
        return write([Table(columns, title=title, notes=notes)], format)

    def junit(self) -> str:
        """One test case for each row."""
        counts = {"tests": str(self.rows.height), "failures": str(self.failures.height)}
        suites = ElementTree.Element("testsuites", counts)
        suite = ElementTree.SubElement(suites, "testsuite", counts, name="oodlake", errors="0")
        for row in self.rows.iter_rows(named=True):
            at = "" if row["at_tpr"] is None else f" at TPR {row['at_tpr']}"
            case = ElementTree.SubElement(
                suite,
                "testcase",
                classname=visible("{model}.{detector}".format_map(row)),
                name=visible("{test}: {protocol} {dataset} {metric}".format_map(row) + at),
            )
            if row["outcome"] not in _PASSING:
                figures = (
                    f"{name} {row[name]:.6g}"
                    for name in ("value", "expected", "tolerance")
                    if row[name] is not None
                )
                message = ", ".join(filter(None, [row["outcome"], *figures, row["detail"]]))
                failure = ElementTree.SubElement(case, "failure", type=row["outcome"])
                failure.text = failure.attrib["message"] = message
        return ElementTree.tostring(suites, encoding="unicode")
