"""Judge out-of-distribution detectors from one stored pass of each network.

Names load on first use, so that `import oodlake` costs nothing and needs no torch.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "OodlakeError": "errors",
    "Store": "store",
    "Dataset": "data_manifests.description",
    "Detector": "metrics.detectors",
    "create_detector": "metrics.detectors",
    "list_detectors": "metrics.detectors",
    "evaluate": "evaluation",
    "run": "running",
    "Results": "results",
    "load_results": "results",
    "check": "gate",
    "assert_no_regression": "gate",
    "compare": "comparison",
    "export_guard": "exporting",
    "load_guard": "guard",
    "BayesOracle": "metrics.bayes",
    "GaussianMixture": "metrics.bayes",
    "FiniteTable": "metrics.bayes",
    "add_oracle": "oracle",
    "regret": "oracle",
}
_SUBPACKAGES = ("metrics", "data_manifests", "extract", "train", "report", "tables", "errors")

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"oodlake.{name}")
    if name in _HOMES:
        return getattr(import_module(f"oodlake.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'oodlake' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBPACKAGES]
