"""`open_clip:NAME/PRETRAINED`, as a zero-shot classifier with a linear head."""

import json
import os
import re
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import open_clip
import safetensors.torch
import torch
import xxhash
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn
from torch.nn.functional import normalize

from oodlake.data_manifests.locations import locate
from oodlake.errors import ModelError, suggest
from oodlake.extract.checkpoints import load_weights
from oodlake.extract.digests import weights_digest
from oodlake.extract.fusing import OneDnnLinear
from oodlake.extract.readout import agree
from oodlake.extract.sources.base import Defaults, Request, imagenet_wnids
from oodlake.extract.tf32 import TF32
from oodlake.models import Preprocess

LOGIT_SCALE = 100.0
_PROMPTS_AT_ONCE = 256


def build(request: Request) -> tuple[nn.Module, Defaults]:
    name, tag = _checked_name(request)
    prompts = _prompts(request.class_names or imagenet_wnids(), request.templates)
    fetching = {"weights_only": True, "require_pretrained": not request.checkpoint}
    if request.checkpoint:
        fetching |= {"load_weights": False, "pretrained_text": False}
    clip = open_clip.create_model(
        name, None if request.checkpoint else tag, **request.args | fetching
    ).eval()
    if request.checkpoint:
        load_weights(clip, request.checkpoint)
    made_of = json.dumps([name, request.args, weights_digest(clip), prompts], default=str)
    digest = xxhash.xxh3_128_hexdigest(made_of.encode())
    classes = _cached(digest, lambda: _embed_classes(clip, open_clip.get_tokenizer(name), prompts))
    head = nn.Linear(classes.shape[1], len(classes), bias=False)
    head.weight = nn.Parameter(LOGIT_SCALE * classes)
    module = nn.Sequential(OrderedDict(visual=clip.visual, unit=_UnitLength(), head=head))
    preprocess = _preprocess(clip.visual.preprocess_cfg)
    return module, Defaults(
        None if request.checkpoint else preprocess,
        imagenet_wnids(),
        hint=preprocess,
        weights_digest=digest,
    )


class _UnitLength(nn.Module):
    def forward(self, embedding: Any) -> Tensor:
        return normalize(embedding[0] if isinstance(embedding, tuple) else embedding, dim=-1)


def _checked_name(request: Request) -> tuple[str, str | None]:
    if request.name.startswith("hf-hub:"):
        return request.name, None
    name, _, tag = request.name.partition("/")
    if name not in (known := open_clip.list_models()):
        raise ModelError(f"open_clip has no model {name!r}. {suggest(name, known)}")
    if request.checkpoint and not tag:
        return name, None
    if not (release := open_clip.get_pretrained_cfg(name, tag)):
        tagged = [f"{name}/{tag}" for tag in open_clip.list_pretrained_tags_by_model(name)]
        raise ModelError(f"`source` must name its weights. {suggest(request.name, tagged)}")
    # open_clip itself only warns, and then runs the wrong activation.
    has_quick = request.args.get("force_quick_gelu") or "quickgelu" in name
    if release.get("quick_gelu") and not has_quick:
        raise ModelError(
            f'these weights were trained with QuickGELU. Use "open_clip:{name}-quickgelu/{tag}".'
        )
    return name, tag


def _prompts(names: Sequence[str], templates: Sequence[str] | None) -> list[list[str]]:
    """Each class's prompts. ImageNet-1K's wnids stand for the names that CLIP's authors chose."""
    if templates is None:
        templates = [template("{}") for template in open_clip.OPENAI_IMAGENET_TEMPLATES]
    if not templates or not all("{}" in template for template in templates):
        raise ModelError('each of `templates` must hold {} for the class, as in "a photo of a {}."')
    spoken = dict(zip(imagenet_wnids(), open_clip.IMAGENET_CLASSNAMES, strict=True))
    words = [spoken.get(name, name.replace("_", " ")) for name in names]
    if wnid := next(filter(re.compile(r"n\d{8}").fullmatch, words), None):
        raise ModelError(f"a prompt cannot describe {wnid!r}. Give `class_names` as words.")
    return [[template.replace("{}", word) for template in templates] for word in words]


def _preprocess(config: dict[str, Any]) -> Preprocess:
    size = config["size"]
    height, width = (size, size) if isinstance(size, int) else size
    fit: Any = {"shortest": "cover", "longest": "letterbox"}.get(config["resize_mode"])
    by_short_side = fit == "cover" and height == width
    return Preprocess(
        resize=height if by_short_side else (height, width),
        fit=None if by_short_side else fit,
        crop=(height, width),
        interpolation="bilinear" if config["interpolation"] == "bilinear" else "bicubic",
        mean=config["mean"],
        std=config["std"],
    )


def _cached(digest: str, compute: Callable[[], Tensor]) -> Tensor:
    """ImageNet's 80,000 prompts take minutes on a CPU, so the result lies beside the weights."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    file = locate(folder / "oodlake" / f"clip-head-{digest}.safetensors")
    with suppress(OSError, safetensors.SafetensorError):
        classes = safetensors.torch.load(file.read())["classes"]
        if agree(classes.norm(dim=1), torch.ones(len(classes)), 1e-5):
            return classes
    classes = compute()
    with suppress(OSError):  # a read-only home only costs time
        file.write(safetensors.torch.save({"classes": classes}))
    return classes


@torch.no_grad()
def _embed_classes(clip: Any, tokenizer: Any, prompts: list[list[str]]) -> Tensor:
    """The mean of each class's unit text embeddings, at unit length."""
    tokens = tokenizer([prompt for of_class in prompts for prompt in of_class])
    lengths = (torch.arange(1, tokens.shape[1] + 1) * (tokens != 0)).amax(1)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    onednn = device.type == "cpu" and torch.backends.mkldnn.is_available()
    encoder, console = _TextEncoder(clip).to(device), Console(stderr=True)
    with TF32.on(device, "float32"), OneDnnLinear() if onednn else nullcontext():
        first = tokens[:1].to(device)
        whole = encoder(first)
        can_cut = agree(encoder.without_padding(first, int(lengths[0])), whole)
        sums = torch.zeros(len(prompts), whole.shape[1])
        groups = lengths.argsort(stable=True).split(_PROMPTS_AT_ONCE)
        quiet = not console.is_terminal
        for rows in track(groups, "CLIP prompts", console=console, transient=True, disable=quiet):
            length = int(lengths[rows].max()) if can_cut else tokens.shape[1]
            embeddings = encoder.without_padding(tokens[rows].to(device), length)
            sums.index_add_(0, rows // len(prompts[0]), embeddings.cpu())
    encoder.cpu()
    return normalize(sums, dim=1)


class _TextEncoder(nn.Module):
    def __init__(self, clip: Any) -> None:
        super().__init__()
        self.clip = clip

    def forward(self, tokens: Tensor) -> Tensor:
        return self.clip.encode_text(tokens, normalize=True)

    def without_padding(self, tokens: Tensor, length: int) -> Tensor:
        """Under a causal mask, padding changes nothing, and it is most of a prompt's 77 tokens."""
        if getattr(self.clip, "attn_mask", None) is None:
            return self(tokens)
        cut = {
            "clip.positional_embedding": self.clip.positional_embedding[:length],
            "clip.attn_mask": self.clip.attn_mask[:length, :length],
        }
        return torch.func.functional_call(self, cut, tokens[:, :length])
