"""Results as tables: the summary that a run prints, and the layouts of the papers."""

from oodlake.tables.escaping import visible
from oodlake.tables.formats import FORMATS, Format, render
from oodlake.tables.layouts import LAYOUTS, layout
from oodlake.tables.overview import summary

__all__ = ["FORMATS", "LAYOUTS", "Format", "layout", "render", "summary", "visible"]
