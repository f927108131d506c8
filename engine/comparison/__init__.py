"""Two detectors, models or runs on the same images: do they agree, and does one do better?"""

from oodlake.comparison.differences import paired_differences
from oodlake.comparison.pair import Comparison, compare

__all__ = ["Comparison", "compare", "paired_differences"]
