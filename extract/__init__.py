"""Runs networks over images. Names load on first use, so importing this package needs no torch."""

from importlib import import_module
from typing import Any

from oodlake.errors import needs_extra

_HOMES = {
    "Network": "network",
    "load_network": "network",
    "forward": "pipeline",
    "Item": "records",
    "Batch": "records",
    "Unreadable": "records",
    "add_module": "live",
    "GuardedModel": "guarded",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needs_extra("extract", "Running a network"):
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
