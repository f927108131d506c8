"""From stored outputs to results: finding them, fitting, tuning and scoring."""

from oodlake.evaluation.arguments import evaluate
from oodlake.evaluation.studies import evaluate_study

__all__ = ["evaluate", "evaluate_study"]
