"""The report: what to use, the tables and the figures, as one page or for a notebook."""

from oodlake.report.contents import Report
from oodlake.report.figure import Figure
from oodlake.report.page import write_report

__all__ = ["Figure", "Report", "write_report"]
