"""Training with outliers: one loop, and losses that also serve a loop of your own.

Names load on first use, so that a recipe is checked before torch is imported.
"""

from importlib import import_module
from typing import Any

from oodlake.errors import needs_extra

_HOMES = {
    "train": "training",
    "plain_loss": "losses",
    "oe_loss": "losses",
    "background_loss": "losses",
    "shared_loss": "losses",
    "discriminator_loss": "losses",
    "energy_loss": "losses",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'oodlake.train' has no attribute {name!r}")
    with needs_extra("extract", "Training"):
        return getattr(import_module(f"oodlake.train.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
