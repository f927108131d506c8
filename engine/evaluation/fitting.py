"""Fits detectors from stored outputs, or finds the fits in the cache."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from oodlake.errors import DetectorError, StoreError
from oodlake.evaluation.choices import Candidate
from oodlake.metrics.detectors import Detector, FitSet, Head, Rows, fit_all
from oodlake.store.cache import Cache, State
from oodlake.store.files import fingerprint
from oodlake.store.outputs import Block, Placement, read_ahead


@dataclass(frozen=True)
class Examples:
    """Stored rows to fit on, with `labels` or `correct` for each where they are known."""

    placement: Placement
    known: Mapping[str, np.ndarray]
    #: Stored arrays that a fit must not come to rely on, since a reported set lacks them.
    hidden: Sequence[str] = ()

    @cached_property
    def digest(self) -> str:
        return fingerprint(self.placement.digest, dict(self.known), self.hidden)

    @property
    def names(self) -> list[str]:
        return [name for name in (*self.placement.widths, *self.known) if name not in self.hidden]

    def blocks(self, head: Head) -> Iterator[Rows]:
        blocks = (
            Block(self.placement.take(rows), {name: v[rows] for name, v in self.known.items()})
            for rows in self.placement.blocks()
        )
        return (Rows(block, head) for block in read_ahead(blocks))


@dataclass(frozen=True)
class Fit:
    """A fitted detector. Its state is in the cache's `entry`, or here if that cannot be written."""

    candidate: Candidate
    key: str
    entry: str | None
    state: State | None = None

    def load(self, cache: Cache, loaded: State) -> Detector:
        state = self.state if self.entry is None else cache.state(self.entry, loaded)
        if state is None:
            raise StoreError(f"The fit {cache.folder / str(self.entry)} is gone. Evaluate again.")
        return self.candidate.build().with_state(state)


@dataclass(frozen=True)
class FitTask:
    """Detectors that are fitted on one set, and so share their passes over it."""

    cache: Cache
    head: Head
    head_key: str
    #: The stored set under which the fits are cached.
    home: str
    candidates: Sequence[Candidate]
    examples: Examples | None
    held_out: Mapping[str, Sequence[Examples]] = field(default_factory=dict)

    def run(self) -> list[Fit | DetectorError]:
        detectors = [candidate.build() for candidate in self.candidates]
        keys = [self._key(c, d) for c, d in zip(self.candidates, detectors, strict=True)]
        fits: dict[int, Fit | DetectorError] = {}
        loaded: State = {}
        for index, (candidate, key) in enumerate(zip(self.candidates, keys, strict=True)):
            if not detectors[index].fit_inputs():
                fits[index] = Fit(candidate, key, None, {})
            elif self.cache.state(f"{self.home}/{key}", loaded) is not None:
                fits[index] = Fit(candidate, key, f"{self.home}/{key}")
        missing = [index for index in range(len(keys)) if index not in fits]
        states = fit_all([detectors[index] for index in missing], self._fit_set())
        written: dict[int, str] = {}
        for index, state in zip(missing, states, strict=True):
            candidate, key = self.candidates[index], keys[index]
            entry = f"{self.home}/{key}"
            if isinstance(state, DetectorError):
                fits[index] = state
            elif self.cache.keep_state(entry, state, written):
                fits[index] = Fit(candidate, key, entry)
            else:
                fits[index] = Fit(candidate, key, None, state)
        return [fits[index] for index in range(len(keys))]

    def _key(self, candidate: Candidate, detector: Detector) -> str:
        examples = detector.reads_fit_set and self.examples and self.examples.digest
        held_out = detector.reads_held_out and {
            role: [part.digest for part in parts] for role, parts in self.held_out.items()
        }
        return fingerprint(candidate.key, self.head_key, examples, held_out)

    def _fit_set(self) -> FitSet:
        held_out = {role: [self._stream(e) for e in parts] for role, parts in self.held_out.items()}
        return self._stream(self.examples, held_out)

    def _stream(
        self, examples: Examples | None, held_out: Mapping[str, Sequence[FitSet]] | None = None
    ) -> FitSet:
        return FitSet(
            lambda: examples.blocks(self.head) if examples else (),
            len(examples.placement) if examples else 0,
            self.head,
            names=examples.names if examples else (),
            scratch=self.cache.scratch,
            held_out=held_out,
            widths=examples.placement.widths if examples else None,
        )
