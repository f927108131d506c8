"""Makes a guard from a study's results and the fit that its store holds."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from oodlake.data_manifests.locations import locate
from oodlake.data_manifests.user_code import load_object
from oodlake.errors import ResultsError, some_of, suggest
from oodlake.evaluation.sources import load_head
from oodlake.guard import Guard, rebuilt
from oodlake.metrics import guaranteed_threshold, threshold_at_tpr
from oodlake.results import Results, load_results
from oodlake.store.layout import Layout
from oodlake.store.records import ModelRecord

REFERENCES = ("id", "id+")


def export_guard(
    results: Results | str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    detector: str | None = None,
    model: str | None = None,
    tpr: float | None = None,
    reference: str = "id",
    confidence: float | None = None,
    store: str | os.PathLike[str] | None = None,
    code: Any = None,
) -> Guard:
    """Writes a guard that accepts a share `tpr` of the ID images, or of the right ones ("id+").

    With `confidence`, the share holds for future images with that probability. `store` says where
    the store is now, if it has moved. `code` is the class of your own detector, or its
    "python:MODULE:CLASS".
    """
    results = load_results(results)
    model = _chosen("model", model, list(results.detectors()))
    alias = _chosen("detector", detector, results.detectors()[model])
    origin = results.info.origin["models"][model]
    record, fit = ModelRecord(**origin["record"]), origin["fits"][alias]
    layout = Layout(locate(store or results.info.origin["store"]))
    if not layout.root.children():
        raise ResultsError(
            f"There is no store at {layout.root}. Say where it is now, with --store."
        )
    state = {} if fit["is_stateless"] else fit["entry"] and layout.cache.state(fit["entry"], {})
    if state is None:
        raise ResultsError(
            f"The store {layout.root} does not hold the fit of {alias!r}. Evaluate again where the "
            "store can be written, and then export."
        )
    if isinstance(code, str):
        code = load_object(code.removeprefix("python:"), Path(fit["detector"]["base"]))
    build, tpr = record.build or {}, results.info.tpr[0] if tpr is None else tpr
    described = {
        "name": model,
        "alias": alias,
        "detector": fit["detector"],
        "companions": fit["companions"],
        "geometry": origin["geometry"],
        "widths": origin["widths"],
        "head": record.head,
        "odin_temperature": record.odin_temperature,
        "class_names": record.class_names,
        "weights_digest": record.weights_digest,
        "identity": build.get("identity"),
        "model": build.get("description"),
        "base": build.get("base"),
        **_calibration(results, model, alias, tpr, reference, confidence),
    }
    guard = Guard(
        rebuilt(fit["detector"], code).with_state(state), load_head(layout, record), described
    )
    guard.save(path)
    return guard


def _chosen(kind: str, name: str | None, known: Sequence[str]) -> str:
    if name is None and len(known) > 1:
        raise ResultsError(f"Say which {kind} to export: {some_of(known, 20)}.")
    if name is not None and name not in known:
        raise ResultsError(f"The results have no {kind} {name!r}. {suggest(name, known)}")
    return name or known[0]


def _calibration(
    results: Results, model: str, alias: str, tpr: float, reference: str, confidence: float | None
) -> dict[str, Any]:
    if reference not in REFERENCES:
        raise ResultsError(f"The reference is id or id+, not {reference!r}.")
    id_name = results.info.id_set
    sets = results.scored_sets(model, [alias])
    id_set = next(s for s in sets if s.dataset == id_name and s.classes is None)
    scores, rows = id_set.scores[alias], id_set.rows
    if reference == "id+":
        rows = rows.filter(pl.col("group") == "id+")
        if rows.is_empty():
            raise ResultsError(f"No image of {id_name!r} is known to be classified right. Use id.")
    if confidence is None:
        threshold = threshold_at_tpr(scores[rows["row"].to_numpy()], tpr)
    else:  # the bound holds only for rows that the fit never saw
        seen = results.info.origin["models"][model]["fit_overlap"]
        rows = rows.filter(~pl.col("row").is_in(seen))
        threshold = guaranteed_threshold(scores[rows["row"].to_numpy()], tpr, confidence)
    if threshold is None or not np.isfinite(threshold):
        raise ResultsError(
            f"{len(rows):,} {reference} images are too few to guarantee a TPR of {tpr:g} with "
            f"confidence {confidence}. Add ID images, or ask for less."
        )
    return {
        "threshold": float(threshold),
        "tpr": float(tpr),
        "reference": reference,
        "confidence": confidence,
        "n_reference": len(rows),
        "id_rejected": float(np.mean(scores < threshold)),
    }
