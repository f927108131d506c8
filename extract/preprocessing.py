"""A model's preprocessing, settled from the study, the weights' own record and the data set."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from oodlake.data_manifests.description import Geometry
from oodlake.errors import ModelError, OodlakeError
from oodlake.extract.framing import Framing
from oodlake.models import Preprocess

EXAMPLE = Preprocess(
    resize=256,
    crop=224,
    interpolation="bilinear",
    mean=(0.485, 0.456, 0.406),
    std=(0.229, 0.224, 0.225),
)


def override(preprocess: Preprocess | None, changes: Geometry | None) -> Preprocess:
    """`preprocess` with the keys that `changes` sets."""
    keys = changes.model_dump(exclude_none=True) if changes else {}
    if "resize" in keys:  # `fit` belongs to the resize that it came with
        keys.setdefault("fit", None)
    return (preprocess or Preprocess()).model_copy(update=keys)


def settle(
    written: Preprocess | str | None, recorded: Preprocess | str | None, hint: Preprocess | None
) -> Preprocess | str:
    """What the study says, over what the weights record. Nothing that matters is guessed."""
    if isinstance(chosen := written or recorded, str):
        return chosen
    settled = override(None if isinstance(recorded, str) else recorded, written)  # type: ignore[arg-type]
    missing = [f"`{key}`" for key in ("mean", "std") if getattr(settled, key) is None]
    if settled.resize is None and settled.crop is None:
        missing.insert(0, "`resize` or `crop`")
    if missing:
        raise ModelError(
            f"its weights do not record their preprocessing, so `preprocess` must give "
            f"{', '.join(missing)}, as in training. For example: {as_toml(hint or EXAMPLE)}"
        )
    counts = {np.size(settled.mean), np.size(settled.std)}  # type: ignore[arg-type]
    if not counts <= {1, 3}:
        raise ModelError("`mean` and `std` in `preprocess` must each hold one number or three.")
    return settled


def as_toml(preprocess: Preprocess) -> str:
    keys = preprocess.model_dump(mode="json", exclude_none=True)
    pairs = ", ".join(f"{key} = {value!r}" for key, value in keys.items())
    return f"preprocess = {{{pairs}}}".replace("'", '"').replace("False", "false")


def framing_of(preprocess: Preprocess, grey: bool = False) -> Framing:
    """The resize and crop that `preprocess` describes."""
    resize, crop = preprocess.resize or None, _pair(preprocess.crop)
    fit, fill = preprocess.fit or "stretch", np.zeros(3)
    if fit in ("contain", "letterbox"):
        fill += preprocess.mean if fit == "contain" and preprocess.mean else 0
        fit, resize = "contain", _pair(resize)
        crop = crop or resize
    elif resize and crop and np.greater(crop, resize).any():
        raise ModelError(
            f"`preprocess` resizes to {resize} and then crops {preprocess.crop}, which is larger. "
            "Set both `resize` and `crop`."
        )
    colour = tuple(round(255 * value) for value in fill.tolist())
    interpolation = preprocess.interpolation or "bilinear"
    return Framing(resize, crop, interpolation, fit, colour, grey, preprocess.rounding == "down")


def _pair(size: int | tuple[int, int] | None) -> tuple[int, int] | None:
    if not size:
        return None
    return (size, size) if isinstance(size, int) else size


@dataclass(frozen=True)
class UserReader:
    """A user's function from a picture to a network's input, after the data set's own framing."""

    function: Callable[[Image.Image], Any]
    framing: Framing

    def __call__(self, picture: Image.Image) -> np.ndarray:
        # The framing also makes a copy, so that a function that draws on it harms no other model.
        framed = Image.fromarray(self.framing(picture))
        try:
            result = self.function(framed)
            if isinstance(result, Image.Image):
                raise TypeError("it must return a tensor, not a picture")
            return np.asarray(result).astype(np.float32, copy=False)
        except OodlakeError:
            raise
        except Exception as error:
            raise ModelError(f"`preprocess` raised {type(error).__name__}: {error}") from error
