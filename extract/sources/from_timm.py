"""`timm:NAME`"""

import math
from typing import Any

import timm
from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_model_data_config
from torch import nn

from oodlake.errors import ModelError, suggest
from oodlake.extract.checkpoints import load_weights
from oodlake.extract.sources.base import RANDOM_WEIGHTS, Defaults, Request
from oodlake.models import Preprocess


def build(request: Request) -> tuple[nn.Module, Defaults]:
    name, checkpoint = request.name, request.checkpoint
    _check_name(name)
    files = request.local_files(name.removeprefix("local-dir:")) if "local-dir:" in name else ()
    if files:
        name = f"local-dir:{files[0].parent}"
    pretrained = checkpoint is None and request.args.get("pretrained", True)
    args = request.args if pretrained else request.sized_args("num_classes")
    args = args | {"pretrained": pretrained}
    module = timm.create_model(name, **args)
    preprocess = _preprocess(module, args)
    if checkpoint:
        load_weights(module, checkpoint)
        return module, Defaults(hint=preprocess, files=files)
    config: Any = module.pretrained_cfg
    if not module.num_classes:
        raise ModelError(
            f"{name} has no classifier. Choose weights that were trained with one or, to train "
            "one, give `args` a `num_classes`."
        )
    same_head = module.num_classes == config.get("num_classes", 0) - config.get("label_offset", 0)
    same_head |= module.num_classes == config.get("num_classes")
    return module, Defaults(
        preprocess,
        _class_names(name, config, module) if same_head else None,
        files=files,
        notes=() if pretrained and same_head else (RANDOM_WEIGHTS,),
    )


def _check_name(name: str) -> None:
    if ":" in name:  # hf-hub: and local-dir:
        return
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        raise ModelError(f"timm has no model {name!r}. {suggest(name, timm.list_models())}")
    if tag and name not in (tagged := timm.list_pretrained(f"{architecture}.*")):
        try:
            timm.models.get_pretrained_cfg(name)
        except RuntimeError:
            raise ModelError(f"timm has no weights {name!r}. {suggest(name, tagged)}") from None


def _preprocess(module: nn.Module, args: dict[str, Any]) -> Preprocess:
    """What `timm.data.create_transform` does for evaluation, at the size of training."""
    # torchvision trained its V2 weights at 176 pixels in order to use them at 224.
    tag = getattr(module, "pretrained_cfg", {}).get("tag")
    config = resolve_model_data_config(module, use_test_size=tag == "tv2_in1k")
    size = args.get("img_size") or config["input_size"][1:]
    crop = (size, size) if isinstance(size, int) else tuple(size)
    height, width = (math.floor(side / config["crop_pct"]) for side in crop)
    fit = {"squash": None, "border": "contain"}.get(config["crop_mode"], "cover")
    by_short_side = fit == "cover" and height == width
    mean, std = config["mean"], config["std"]
    if args.get("in_chans") == 1:
        mean, std = (sum(mean) / len(mean),), (sum(std) / len(std),)
    return Preprocess(
        resize=height if by_short_side else (height, width),
        fit=None if by_short_side else fit,  # type: ignore[arg-type]
        crop=crop[0] if crop[0] == crop[1] else crop,
        interpolation=config["interpolation"],
        mean=mean,
        std=std,
    )


def _class_names(name: str, config: dict[str, Any], module: nn.Module) -> tuple[str, ...] | None:
    if names := config.get("label_names"):
        return tuple(map(str, names))
    # timm infers the label set from its size, which is safe only for timm's own weights.
    own = ":" not in name or name.partition(":")[2].startswith("timm/")
    subset = infer_imagenet_subset(module) if own else None
    return tuple(ImageNetInfo(subset).label_names()) if subset else None
