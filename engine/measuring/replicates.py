"""The protocols' rows in bootstrap resamples of the images."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from oodlake.measuring.layout import Answers, Layout, Question
from oodlake.metrics.kernels import parallel_map
from oodlake.metrics.resampling import Ranking, Resampled, resample
from oodlake.results import ScoredSet

#: So many jobs share each draw. All of them at once would hold too many sorted copies.
_JOBS_AT_ONCE = 8


class Job(NamedTuple):
    """`numbering` gives each data set's rows the numbers of their images, which pairs the jobs."""

    layout: Layout
    detector: str
    questions: Sequence[Question]
    numbering: Mapping[str, np.ndarray]


def number_images(sets: Iterable[ScoredSet]) -> dict[str, np.ndarray]:
    """Numbers the images of these sets in turn, as `resample` does with its strata."""
    numbering, start = {}, 0
    for scored in sets:
        numbering[scored.dataset] = np.arange(start, start + scored.rows.height, dtype=np.uint32)
        start += scored.rows.height
    return numbering


def replicate(jobs: Sequence[Job], resamples: int, seed: int) -> Iterator[np.ndarray]:
    """For each job in turn, its values in the same resamples: shape (questions, resamples).

    The strata are whole data sets. Were they a set's right and wrong rows, its accuracy could not
    vary, and the intervals of precision and F1 would be too narrow.
    """
    strata = {name: numbers.size for name, numbers in jobs[0].numbering.items()}

    def draw(some: Sequence[Job]) -> list[np.ndarray]:
        each = parallel_map(_prepare, some)
        values = resample(lambda c: np.concatenate([f(c) for f in each]), strata, resamples, seed)
        return np.split(values, np.cumsum([len(job.questions) for job in some])[:-1])

    for start in range(0, len(jobs), _JOBS_AT_ONCE):
        yield from draw(jobs[start : start + _JOBS_AT_ONCE])


def _prepare(job: Job) -> Callable[[np.ndarray], np.ndarray]:
    """Sorts once, and returns the function from a block of counts to the job's values."""
    layout, detector, questions, numbering = job

    @cache
    def images(scored: ScoredSet) -> np.ndarray:
        if scored.classes is None:
            return numbering[scored.dataset]
        whole = layout.whole[scored.dataset].rows["row"].to_numpy()
        order = np.argsort(whole, kind="stable")
        at = order[np.searchsorted(whole, scored.rows["row"].to_numpy(), sorter=order)]
        return numbering[scored.dataset][at]

    rankings = {
        parts: Ranking.of(layout.scores(parts, detector), layout.gather(parts, images))
        for parts in set().union(*(question.pools() for question in questions))
    }

    def values(counts: np.ndarray) -> np.ndarray:
        answers = Answers(lambda parts: Resampled(rankings[parts], counts))
        return np.array([answers(question).value for question in questions])

    return values
