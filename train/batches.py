"""The batch of each step, as a function of the seed and the step alone.

So a run resumes at any step with no generator's state, and workers change nothing.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from oodlake.train.recipe import Recipe

_PURPOSES = ("weights", "inliers", "outliers", "mining", "augment", "network")


def generator(recipe: Recipe, purpose: str, number: int = 0) -> np.random.Generator:
    """An independent stream for each purpose and each step or epoch."""
    key = (_PURPOSES.index(purpose), number)
    return np.random.default_rng(np.random.SeedSequence(recipe.seed, spawn_key=key))


def torch_seed(random: np.random.Generator) -> int:
    return int(random.integers(2**63))


class TrainingData(NamedTuple):
    """uint8 images of shape (rows, height, width, channels), which may be maps of files."""

    inliers: np.ndarray
    labels: np.ndarray
    outliers: np.ndarray | None


class Batches(Dataset[tuple[Tensor, Tensor]]):
    """For each step, the pixels of inliers and then of outliers, and the inliers' labels."""

    def __init__(self, recipe: Recipe, data: TrainingData) -> None:
        self.recipe, self.data = recipe, data
        self.size = min(recipe.batch_size, len(data.inliers))
        self.outlier_size = recipe.outlier_batch_size or 2 * self.size
        # A short last batch would upset batch norm. Other images are left over in each epoch.
        self.steps_per_epoch = len(data.inliers) // self.size
        #: The outliers that mining chose for this epoch; None for all.
        self.mined: np.ndarray | None = None
        self._orders: dict[str, tuple[int, np.ndarray]] = {}

    def load(self, steps: range, workers: int, pin: bool) -> Iterable[tuple[Tensor, Tensor]]:
        return DataLoader(
            self,
            batch_size=None,
            sampler=steps,
            num_workers=workers,
            pin_memory=pin,
            # Any other way to start a worker would copy the mapped images into it.
            multiprocessing_context="fork" if workers else None,
        )

    def __getitem__(self, step: int) -> tuple[Tensor, Tensor]:
        epoch, within = divmod(step, self.steps_per_epoch)
        order = self._order("inliers", epoch, len(self.data.inliers))
        rows = order[within * self.size : (within + 1) * self.size]
        pixels = self.data.inliers[rows]
        if self.data.outliers is not None:
            outlier_rows = self._outlier_rows(step, len(self.data.outliers))
            pixels = np.concatenate([pixels, self.data.outliers[outlier_rows]])
        pixels = self._augmented(pixels, generator(self.recipe, "augment", step))
        return torch.from_numpy(pixels), torch.from_numpy(self.data.labels[rows])

    def _outlier_rows(self, step: int, n_outliers: int) -> np.ndarray:
        """Outliers come in shuffled passes of their own, which run on across epochs."""
        count = n_outliers if self.mined is None else len(self.mined)
        start = step * self.outlier_size
        passes, places = np.divmod(np.arange(start, start + self.outlier_size), count)
        rows = np.concatenate(
            [
                self._order("outliers", number, count)[places[passes == number]]
                for number in range(passes[0], passes[-1] + 1)
            ]
        )
        return rows if self.mined is None else self.mined[rows]

    def _order(self, purpose: str, number: int, count: int) -> np.ndarray:
        if purpose not in self._orders or self._orders[purpose][0] != number:
            order = generator(self.recipe, purpose, number).permutation(count)
            self._orders[purpose] = number, order
        return self._orders[purpose][1]

    def _augmented(self, pixels: np.ndarray, random: np.random.Generator) -> np.ndarray:
        augment = self.recipe.augment
        if augment.flip:
            flipped = random.random(len(pixels)) < 0.5
            pixels[flipped] = torch.from_numpy(pixels[flipped]).flip(2).numpy()
        if augment.pad:
            pixels = _shifted(pixels, augment.pad, random)
        if augment.autoaugment:
            pixels = _autoaugmented(pixels, augment.autoaugment, random)
        return pixels


def _shifted(pixels: np.ndarray, pad: int, random: np.random.Generator) -> np.ndarray:
    n, height, width, channels = pixels.shape
    padded = np.zeros((n, height + 2 * pad, width + 2 * pad, channels), np.uint8)
    padded[:, pad:-pad, pad:-pad] = pixels
    top, left = random.integers(2 * pad + 1, size=(2, n))
    windows = sliding_window_view(padded, (1, height, width, channels))
    return windows[np.arange(n), top, left, 0, 0]


def _autoaugmented(pixels: np.ndarray, policy: str, random: np.random.Generator) -> np.ndarray:
    from torchvision.transforms import AutoAugment, AutoAugmentPolicy

    transform = AutoAugment(AutoAugmentPolicy(policy), fill=128)
    torch.default_generator.manual_seed(torch_seed(random))  # torchvision draws from it
    images = pixels[..., 0] if pixels.shape[-1] == 1 else pixels
    return np.array([transform(Image.fromarray(image)) for image in images]).reshape(pixels.shape)
