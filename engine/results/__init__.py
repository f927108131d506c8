"""The results of a run: its metrics, and the per-image scores that they can be rebuilt from."""

from oodlake.results.folder import load_results
from oodlake.results.results import Results
from oodlake.results.scored import GROUP, METRICS, ScoredSet

__all__ = ["GROUP", "METRICS", "Results", "ScoredSet", "load_results"]
