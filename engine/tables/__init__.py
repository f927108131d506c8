"""Results as tables: the summary that a run prints, and the layouts of the papers."""

from oodlake.tables.escaping import visible
from oodlake.tables.formats import FORMATS, Format, render

__all__ = ["FORMATS", "Format", "render", "visible"]
