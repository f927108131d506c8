"""Uniform and smooth noise, as in Bitterwolf et al. An image depends on the seed and its row."""

from collections.abc import Callable, Iterator

import numpy as np
import polars as pl

from oodlake.data_manifests.description import Dataset
from oodlake.data_manifests.formats import MAX_IMAGE_BYTES, Image, Source, numbered, too_large
from oodlake.errors import DatasetError

Shape = tuple[int, int, int]

DEFAULT_SIZE = 32
MAX_COUNT = 100_000_000


def _uniform(random: np.random.Generator, shape: Shape) -> np.ndarray:
    return random.integers(0, 256, shape, np.uint8)


def _smooth(random: np.random.Generator, shape: Shape) -> np.ndarray:
    """Uniform noise, blurred in each channel with σ ~ U[1, 2.5], then stretched to full range."""
    from scipy.ndimage import gaussian_filter

    sigma = random.uniform(1, 2.5)
    blurred = gaussian_filter(random.random(shape), (sigma, sigma, 0), mode="nearest")
    blurred -= blurred.min()
    return np.rint(blurred * (255 / blurred.max())).astype(np.uint8)


NOISES: dict[str, Callable[[np.random.Generator, Shape], np.ndarray]] = {
    "uniform-noise": _uniform,
    "smooth-noise": _smooth,
}


def open_noise(dataset: Dataset) -> Source:
    """`count` images of `size` pixels, of the kind that `format` names."""
    kind, size = str(dataset.format), dataset.size or DEFAULT_SIZE
    shape = (size, size, 3) if isinstance(size, int) else (*size, 3)
    if dataset.count is None or dataset.count > MAX_COUNT:
        raise DatasetError(f"set `count` to the number of images, at most {MAX_COUNT:,}.")
    if (pixels := shape[0] * shape[1] * 3) > MAX_IMAGE_BYTES:
        raise DatasetError(f"`size` is too large: {too_large(pixels)}.")
    stream = [list(NOISES).index(kind), dataset.seed % 2**64]

    def read(rows: pl.DataFrame) -> Iterator[Image]:
        for row in rows["position"]:
            yield NOISES[kind](np.random.default_rng([row, *stream]), shape)

    # NumPy may change a generator's stream between releases.
    stamp = f"{kind}:{dataset.seed}:{shape[0]}x{shape[1]}:{np.__version__}"
    return Source(numbered(dataset.count, stamp), read)
