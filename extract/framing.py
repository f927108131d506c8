"""Resizes and crops a picture to the very pixels that torchvision's Pillow pipeline gives."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image

from oodlake.data_manifests.decoding import check_size
from oodlake.errors import UnreadableImageError


@dataclass(frozen=True)
class Framing:
    """A resize and then a centre crop. Sizes are (height, width), and None skips the step.

    One number for `resize` is the short side. A pair is met by `fit`: "stretch" squashes the
    picture, "cover" scales it to cover that box, and "contain" scales it to lie within the box and
    pads it with `fill`.
    """

    resize: int | tuple[int, int] | None = None
    crop: tuple[int, int] | None = None
    interpolation: str = "bilinear"
    fit: str = "stretch"
    fill: tuple[int, ...] = (0, 0, 0)
    grey: bool = False
    round_down: bool = False

    @cached_property
    def size(self) -> tuple[int, int] | None:
        """The size of every result, if they all have the same."""
        stretched = isinstance(self.resize, tuple) and self.fit == "stretch"
        return self.crop or (self.resize if stretched else None)  # type: ignore[return-value]

    def __call__(self, picture: Image.Image) -> np.ndarray:
        """uint8 pixels of shape (height, width, channels)."""
        if self.grey:
            picture = picture.convert("L")
        height, width = self.resized(picture.height, picture.width)
        if picture.size != (width, height):
            picture = picture.resize((width, height), Image.Resampling[self.interpolation.upper()])
        if self.crop and self.crop != (height, width):
            picture = self._cropped(picture, self.crop)
        return np.asarray(picture).reshape(picture.height, picture.width, -1)

    def keeps(self, pixels: np.ndarray) -> bool:
        """Whether an array is its own result, so that it need not pass through Pillow."""
        size = pixels.shape[:2]
        return (
            pixels.shape[2:] == (() if self.grey else (3,))
            and pixels.dtype == np.uint8
            and pixels.size > 0
            and self.crop in (None, size)
            and self.resized(*size) == size
        )

    def resized(self, height: int, width: int) -> tuple[int, int]:
        """The size after the resize, rounded as torchvision and timm round it."""
        if self.resize is None:
            return height, width
        if isinstance(self.resize, int):
            long = int(self.resize * max(height, width) / min(height, width))
            size = (long, self.resize) if width <= height else (self.resize, long)
        elif self.fit == "stretch":
            size = self.resize
        else:
            ratios = height / self.resize[0], width / self.resize[1]
            ratio = max(ratios) if self.fit == "contain" else min(ratios)
            size = max(1, round(height / ratio)), max(1, round(width / ratio))
        check_size(*size, "once resized, ")
        return size

    def corner(self, height: int, width: int) -> tuple[int, int]:
        """The crop's top and left in a resized picture: negative where the picture is padded."""
        crop = self.crop or (height, width)
        spare = height - crop[0], width - crop[1]
        if min(spare) < 0 and self.fit != "contain":
            raise UnreadableImageError(
                f"its {width}×{height} pixels do not fill the {crop[1]}×{crop[0]} crop; "
                "give `preprocess` a `resize`"
            )
        top, left = (int(n / 2) if n < 0 or self.round_down else round(n / 2) for n in spare)
        return top, left

    def _cropped(self, picture: Image.Image, crop: tuple[int, int]) -> Image.Image:
        top, left = self.corner(picture.height, picture.width)
        if self.fit != "contain":
            return picture.crop((left, top, left + crop[1], top + crop[0]))
        canvas = Image.new(picture.mode, crop[::-1], self.fill[0] if self.grey else self.fill)
        canvas.paste(picture, (-left, -top))
        return canvas
