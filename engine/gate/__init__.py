"""The gate: fails a build whose results are worse than a baseline, a limit or an earlier run."""

from oodlake.gate.checking import assert_no_regression, check
from oodlake.gate.updating import update_baseline
from oodlake.gate.verdict import Verdict

__all__ = ["Verdict", "assert_no_regression", "check", "update_baseline"]
