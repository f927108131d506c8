"""The images on which each recommended detector is most confidently wrong."""

import base64
import io
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from oodlake.data_manifests.decoding import decode
from oodlake.data_manifests.description import Dataset
from oodlake.data_manifests.digests import image_digest
from oodlake.data_manifests.images import is_present, open_images
from oodlake.errors import OodlakeError, UnreadableImageError
from oodlake.measuring.layout import Layout, Parts
from oodlake.metrics.kernels import parallel_map
from oodlake.metrics.thresholds import threshold_at_tpr
from oodlake.report.contests import Contest
from oodlake.run_info import RunInfo
from oodlake.tables.lookup import SHIFTED, Lookup

_IN_A_GALLERY = 8
_SIDE = 128  # pixels


class Mistake(NamedTuple):
    dataset: str
    key: str
    digest: bytes | None
    label: str | None
    prediction: str | None
    score: float


class Gallery(NamedTuple):
    model: str
    detector: str
    title: str
    mistakes: list[Mistake]


def worst_mistakes(
    layout: Layout, contests: Sequence[Contest], leaders: Mapping[str, str], lookup: Lookup
) -> Iterator[Gallery]:
    """For each kind of image in `leaders`, the accepted ones that scored highest, set by set."""
    names = next(m.class_names for m in lookup.info.models if m.name == layout.model)

    def worst(contest: Contest, detector: str, accepted: bool) -> list[Mistake]:
        threshold = threshold_at_tpr(layout.scores(contest.sides.reference, detector), lookup.tpr)
        pool = contest.sides.reject if accepted else contest.sides.accept
        found = _extremes(layout, pool, detector, accepted, names)
        return [m for m in found if threshold is not None and (m.score >= threshold) == accepted]

    for kind, detector in leaders.items():
        own = [contest for contest in contests if contest.task.name == kind]
        each = [worst(contest, detector, True) for contest in own if contest.task is own[0].task]
        in_turn = [mistake for turn in zip_longest(*each) for mistake in turn if mistake]
        what = "Wrong predictions on shifted" if own[0].task is SHIFTED else kind.capitalize()
        title = f"{what} images that were accepted"
        yield Gallery(layout.model, detector, title, in_turn[: max(_IN_A_GALLERY, len(each))])
    if detector := leaders.get("misclassified", ""):
        title = "Right ID predictions that were rejected"
        yield Gallery(layout.model, detector, title, worst(contests[0], detector, False))


def _extremes(
    layout: Layout, pool: Parts, detector: str, highest: bool, names: Sequence[str] | None
) -> Iterator[Mistake]:
    [part] = pool
    scores = layout.scores(pool, detector)
    positions = layout.gather(pool, lambda scored: np.arange(scored.rows.height))
    for at in np.argsort(-scores if highest else scores, kind="stable")[:_IN_A_GALLERY]:
        row = layout.sets[part.dataset, part.classes].rows.row(int(positions[at]), named=True)
        index = row["prediction"]
        prediction = None if index is None else names[index] if names else f"class {index}"
        yield Mistake(
            part.dataset, row["key"], row["digest"], row["category"], prediction, float(scores[at])
        )


def thumbnails(galleries: Sequence[Gallery], info: RunInfo) -> tuple[dict[bytes, str], list[str]]:
    """Data URLs by digest, and a note on each set whose images cannot all be shown."""
    found: dict[bytes, str] = {}
    notes = []
    mistakes = [mistake for gallery in galleries for mistake in gallery.mistakes]
    for dataset in info.datasets:
        wanted = {(m.key, m.digest) for m in mistakes if m.dataset == dataset.name}
        if not wanted or dataset.images is None:
            continue
        try:
            pictures = _pictures(Dataset.model_validate(dataset.images), wanted)
        except (OodlakeError, OSError, ValueError):
            pictures = None  # a report is wanted on machines that cannot reach the images, too
        if pictures is None:
            notes.append(f"The images of {dataset.name} are not at hand.")
        elif lost := sum(digest not in pictures for _, digest in wanted):
            notes.append(f"Left out of {dataset.name}, as changed or gone since the run: {lost}.")
        found |= pictures or {}
    return found, notes


def _pictures(
    dataset: Dataset, wanted: Collection[tuple[str, bytes | None]]
) -> dict[bytes, str] | None:
    if not is_present(dataset):
        return None
    images = open_images(dataset)
    rows = images.listing["key"].is_in([key for key, _ in wanted]).arg_true().to_list()
    digests = {digest for _, digest in wanted}
    unchanged = {
        digest: image
        for image in images.read(rows)
        if not isinstance(image, UnreadableImageError)
        and (digest := image_digest(image)) in digests
    }
    urls = parallel_map(lambda image: _data_url(image, dataset.exif), unchanged.values())
    return dict(zip(unchanged, urls, strict=True))


def _data_url(image: bytes | np.ndarray, exif: bool) -> str:
    picture = decode(image, exif)
    picture.thumbnail((_SIDE, _SIDE))
    picture.info.clear()  # a camera's comments and place stay out of a page that gets passed on
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=80 if max(picture.size) == _SIDE else 95)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
