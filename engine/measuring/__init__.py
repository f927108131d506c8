"""From scored rows to the metrics of every protocol."""

from oodlake.measuring.table import measure

__all__ = ["measure"]
