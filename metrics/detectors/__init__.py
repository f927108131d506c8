"""Detectors: arrays in, one score a row out. A higher score means "accept"."""

from oodlake.metrics.detectors.base import Detector, fit_all, score_all
from oodlake.metrics.detectors.fitting import FitSet
from oodlake.metrics.detectors.registry import (
    configure,
    create_detector,
    detector_class,
    list_detectors,
)
from oodlake.metrics.detectors.rows import Head, Rows

__all__ = [
    "Detector",
    "FitSet",
    "Head",
    "Rows",
    "configure",
    "create_detector",
    "detector_class",
    "fit_all",
    "list_detectors",
    "score_all",
]
