"""`torchvision:NAME/WEIGHTS`"""

from typing import Any

import torchvision.models
from torch import nn

from oodlake.errors import ModelError, suggest
from oodlake.extract.checkpoints import load_weights
from oodlake.extract.sources.base import RANDOM_WEIGHTS, Defaults, Request, imagenet_wnids
from oodlake.models import Preprocess


def build(request: Request) -> tuple[nn.Module, Defaults]:
    name, _, tag = request.name.partition("/")
    if name not in (known := torchvision.models.list_models(torchvision.models)):
        raise ModelError(f"torchvision has no classifier {name!r}. {suggest(name, known)}")
    releases = {weights.name: weights for weights in torchvision.models.get_model_weights(name)}
    pretrained = request.checkpoint is None and request.args.get("pretrained", True)
    # DEFAULT is refused: it moves between releases, and is not what most papers used.
    if tag not in releases and (tag or pretrained):
        pinned = [f"{name}/{release}" for release in releases]
        raise ModelError(f"`source` must name its weights. Use one of: {', '.join(pinned)}.")
    weights = releases.get(tag) or next(iter(releases.values()))
    args = dict(request.args if pretrained else request.sized_args("num_classes"))
    args.pop("pretrained", None)
    module = torchvision.models.get_model(name, weights=weights if pretrained else None, **args)
    preprocess = _preprocess(weights.transforms())
    if request.checkpoint:
        load_weights(module, request.checkpoint)
        return module, Defaults(hint=preprocess)
    if not pretrained:
        return module, Defaults(preprocess, notes=(RANDOM_WEIGHTS,))
    return module, Defaults(preprocess, imagenet_wnids() if "IMAGENET1K" in tag else None)


def _preprocess(preset: Any) -> Preprocess:
    return Preprocess(
        resize=preset.resize_size[0],
        crop=preset.crop_size[0],
        interpolation=preset.interpolation.value,
        mean=preset.mean,
        std=preset.std,
    )
