"""`transformers:NAME`, on the Hugging Face Hub or in a folder. A repository's code is never run."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from timm.data import ImageNetInfo
from torch import nn
from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageClassification

from oodlake.errors import ModelError, some_of
from oodlake.extract.checkpoints import load_weights
from oodlake.extract.preprocessing import framing_of
from oodlake.extract.sources.base import Defaults, Request, imagenet_wnids
from oodlake.models import Preprocess


def build(request: Request) -> tuple[nn.Module, Defaults]:
    files = request.local_files(request.name)
    name = str(files[0].parent) if files else request.name
    fetching = {"trust_remote_code": False, "revision": request.args.get("revision", "main")}
    if request.checkpoint:
        config = AutoConfig.from_pretrained(name, **request.sized_args("num_labels") | fetching)
        module = AutoModelForImageClassification.from_config(
            config, trust_remote_code=False, dtype=torch.float32
        )
        load_weights(module, request.checkpoint)
        return module, Defaults(files=files)
    module, loading = AutoModelForImageClassification.from_pretrained(
        name, **request.args | fetching, dtype=torch.float32, output_loading_info=True
    )
    if loading["missing_keys"]:
        raise ModelError(
            f"{request.name} lacks the weights {some_of(sorted(loading['missing_keys']))}. "
            "Choose a model that was trained to classify images."
        )
    try:
        preprocess = _preprocess(AutoImageProcessor.from_pretrained(name, **fetching))
    except OSError:  # it was saved without its processor, so the study must give `preprocess`
        preprocess = None
    return module, Defaults(preprocess, _class_names(module.config), files=files)


def _class_names(config: Any) -> tuple[str, ...] | None:
    names = tuple(config.id2label[index] for index in range(config.num_labels))
    if names[0] == "LABEL_0":
        return None
    if len(names) != len(wnids := imagenet_wnids()):
        return names
    # Model cards spell a few of ImageNet's names in their own ways.
    pairs = zip(names, ImageNetInfo().label_descriptions(), strict=True)
    same = sum(ours.split(",")[0].lower() == theirs.split(",")[0].lower() for ours, theirs in pairs)
    return wnids if same >= 0.98 * len(wnids) else names


def _preprocess(processor: Any) -> Preprocess | None:
    """The processor as a table, if the table gives its pixels. Processors have many variants."""
    settings = processor.to_dict()
    resize = _size(settings.get("size")) if settings.get("do_resize") else None
    crop = _size(settings.get("crop_size")) if settings.get("do_center_crop") else None
    options = [(resize, crop)]
    if isinstance(resize, int):  # ConvNeXt's and ResNet's processor
        options += [(int(resize / settings.get("crop_pct", 1)), resize), ((resize, resize), None)]
    normalised = settings.get("do_normalize")
    for resize, crop in options:
        table = Preprocess(
            resize=resize or False,
            crop=crop or False,
            interpolation={0: "nearest", 1: "lanczos", 3: "bicubic"}.get(  # type: ignore[arg-type]
                settings.get("resample"), "bilinear"
            ),
            rounding="down",
            mean=settings["image_mean"] if normalised else 0.0,
            std=settings["image_std"] if normalised else 1.0,
        )
        if _gives_the_same_pixels(table, processor):
            return table
    return None


def _size(size: dict[str, int] | None) -> int | tuple[int, int] | None:
    size = size or {}
    return (size["height"], size["width"]) if size.get("height") else size.get("shortest_edge")


def _gives_the_same_pixels(table: Preprocess, processor: Any) -> bool:
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (301, 407, 3), np.uint8))
    theirs = processor(images=picture, return_tensors="pt")["pixel_values"][0].numpy()
    theirs = 255 * (np.moveaxis(theirs, 0, -1) * table.std + table.mean)
    try:
        ours = framing_of(table)(picture)
    except ModelError:
        return False
    # Its resize is torch's, which rounds a few pixels otherwise than Pillow's.
    return ours.shape == theirs.shape and bool(np.abs(ours - theirs).mean() < 0.5)
