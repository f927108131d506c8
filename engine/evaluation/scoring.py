"""Scores stored outputs. All detectors share one read of each shard, and scores are cached."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from oodlake.cluster import Cluster
from oodlake.evaluation.fitting import Fit
from oodlake.evaluation.sources import StoredModel
from oodlake.metrics.detectors import Head, Rows, score_all
from oodlake.store.cache import Cache, State
from oodlake.store.files import fingerprint
from oodlake.store.outputs import Block, Outputs, Placement, read_ahead

#: In place of a fit, this asks for the classifier's own predictions.
PREDICTION = None
Subset = np.ndarray | None


@dataclass
class Request:
    """A set to score under some class subsets. `columns[subset][fit]` is filled in."""

    outputs: Outputs
    subsets: Sequence[Subset]
    others: Mapping[str, tuple[StoredModel, Outputs]]
    columns: list[list[np.ndarray]] = field(default_factory=list)


@dataclass(frozen=True)
class _Piece:
    """One block of a request, and the numbers of the fits that it lacks."""

    own: Placement
    others: Mapping[str, Placement]
    subsets: Sequence[Subset]
    wanted: Sequence[int]


@dataclass(frozen=True)
class _Scorer:
    """Scores pieces, here or on a worker."""

    cache: Cache
    model: str
    heads: Mapping[str, Head]
    fits: Sequence[Fit | None]

    def __call__(self, pieces: Sequence[_Piece]) -> list[list[list[np.ndarray]]]:
        return list(self.stream(pieces))

    def stream(self, pieces: Sequence[_Piece]) -> Iterator[list[list[np.ndarray]]]:
        loaded: State = {}
        needed = {index for piece in pieces for index in piece.wanted}
        detectors = {i: fit.load(self.cache, loaded) for i in needed if (fit := self.fits[i])}
        for piece, block in zip(pieces, read_ahead(Block(p.own) for p in pieces), strict=True):
            others = {n: Rows(Block(p), self.heads[n], model=n) for n, p in piece.others.items()}
            rows = Rows(block, self.heads[self.model], others=others, model=self.model)
            chosen = [detectors[index] for index in piece.wanted if index in detectors]
            scores = (
                score_all(chosen, rows, piece.subsets) if chosen else [[] for _ in piece.subsets]
            )
            for subset, columns in zip(piece.subsets, scores, strict=True):
                if len(chosen) < len(piece.wanted):  # the prediction, which comes last
                    columns.append(rows.restricted(subset).prediction)
            yield scores


def score(
    cache: Cache,
    model: StoredModel,
    fits: Sequence[Fit | None],
    requests: Sequence[Request],
    cluster: Cluster | None,
) -> None:
    """Fills each request's columns, one for each of `fits`. PREDICTION may be the last of them."""
    companions = [fit.candidate.build().companions() if fit else () for fit in fits]
    pieces: list[_Piece] = []
    targets: list[tuple[Request, np.ndarray]] = []
    fresh: dict[str, np.ndarray] = {}
    for request in requests:
        wanted = []
        request.columns = [[] for _ in request.subsets]
        for index, fit in enumerate(fits):
            names = [_entry(model, fit, companions[index], request, s) for s in request.subsets]
            found = [scores for name in names if (scores := cache.scores(name)) is not None]
            if len(found) < len(names):
                wanted.append(index)
                size, dtype = len(request.outputs.rows), np.float64 if fit else np.int64
                found = [np.empty(size, dtype) for _ in names]
                fresh.update(zip(names, found, strict=True))
            for columns, scores in zip(request.columns, found, strict=True):
                columns.append(scores)
        for rows in request.outputs.placement.blocks() if wanted else ():
            others = {name: o.placement.take(rows) for name, (_, o) in request.others.items()}
            pieces.append(
                _Piece(request.outputs.placement.take(rows), others, request.subsets, wanted)
            )
            targets.append((request, rows))

    models = [*(other for r in requests for other, _ in r.others.values()), model]
    heads = {each.name: each.head for each in models}
    scorer = _Scorer(cache, model.name, heads, fits)
    outcomes = _run(scorer, pieces, cluster)
    for piece, (request, rows), outcome in zip(pieces, targets, outcomes, strict=True):
        for columns, computed in zip(request.columns, outcome, strict=True):
            for index, values in zip(piece.wanted, computed, strict=True):
                columns[index][rows] = values
    for name, values in fresh.items():
        cache.keep_scores(name, values)


def _run(
    scorer: _Scorer, pieces: Sequence[_Piece], cluster: Cluster | None
) -> Iterator[list[list[np.ndarray]]]:
    if cluster is None:
        return scorer.stream(pieces)
    size = len(pieces) // (4 * cluster.n_workers()) + 1  # each task loads the fits anew
    tasks = [pieces[start : start + size] for start in range(0, len(pieces), size)]
    return (scores for task in cluster.map(scorer, tasks) for scores in task)


def _entry(
    model: StoredModel, fit: Fit | None, companions: Sequence[str], request: Request, subset: Subset
) -> str:
    others = [
        (request.others[name][0].record.head_key, request.others[name][1].placement.digest)
        for name in companions
    ]
    made_by = fit.key if fit else ("prediction", model.head.kind)
    key = fingerprint(made_by, request.outputs.placement.digest, others, subset)
    return f"{request.outputs.home}/{key}"
