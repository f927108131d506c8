"""The network that training starts from: built, with a head that fits the objective."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from oodlake.data_manifests.locations import Location, locate
from oodlake.errors import ModelError
from oodlake.extract.checkpoints import Record, read_record, save_checkpoint
from oodlake.extract.digests import weights_digest
from oodlake.extract.network import blaming
from oodlake.extract.preprocessing import framing_of, settle
from oodlake.extract.readout import Readout, find_readout, picked
from oodlake.extract.sources import build_module
from oodlake.extract.sources.base import RANDOM_WEIGHTS, Defaults
from oodlake.models import HeadKind, Model, Preprocess, output_count

Names = tuple[str, ...] | None
# A checkpoint's class names and head give its width, so these are not recorded.
_WIDTH_ARGS = ("num_classes", "num_labels")
# Sources whose weights come with a head and its class names.
_PUBLISHED = ("timm:", "torchvision:", "transformers:")


@dataclass(frozen=True)
class Start:
    """A module to train, and what its checkpoints will record."""

    module: nn.Module
    source: str
    args: dict[str, Any]
    head: HeadKind
    class_names: Names
    preprocess: Preprocess
    #: The (height, width, channels) of its inputs.
    shape: tuple[int, int, int]
    pick: str | int | None
    #: Digests of the weights and code that it came with.
    origin: dict[str, str | None]

    @property
    def layout(self) -> torch.memory_format:
        """Channels-last is faster, but breaks the `x.view(n, -1)` of many hand-written networks."""
        is_users = self.source.startswith("python:") and self.origin["code"] is not None
        return torch.contiguous_format if is_users else torch.channels_last

    def logits(self, output: Any, rows: int) -> Tensor:
        # Inception and GoogLeNet add auxiliary logits, but only while they train.
        is_first = self.pick is None and isinstance(output, tuple)
        return picked(output, 0 if is_first else self.pick, rows)

    def save(self, where: Location, training: dict[str, Any] | None = None) -> None:
        save_checkpoint(
            where,
            self.module,
            source=self.source,
            args=self.args,
            head=self.head,
            class_names=self.class_names,
            preprocess=self.preprocess,
            training=training,
        )


def build_start(model: Model, head: HeadKind, names: Names, base: Path) -> Start:
    """Builds `model` for a head of the kind `head`. Random weights come from torch's generator."""
    with blaming(model.name):
        module, defaults = build_module(_as_it_starts(model, head, names), base)
        module = module.float().eval()
        preprocess = _preprocess(model, defaults)
        shape, readout, width = _probe(module, preprocess)
        args = defaults.args or {}
        start = Start(
            module,
            defaults.source,
            {key: value for key, value in args.items() if key not in _WIDTH_ARGS},
            head,
            names,
            preprocess,
            shape,
            readout.pick,
            # The seed stands for random weights, whose last bits depend on the processor.
            origin={
                "weights": None if RANDOM_WEIGHTS in defaults.notes else weights_digest(module),
                "code": defaults.code_digest,
            },
        )
        columns = output_count(head, len(names or ()))
        need = f"the objective needs {columns} outputs" + (
            f" for {len(names)} classes and a {head} head" if names else ""
        )
        for key in _WIDTH_ARGS:
            if model.checkpoint is None and args.get(key, columns) != columns:
                raise ModelError(f"`args` has {key} = {args[key]}, but {need}. Remove that key.")
        if width != columns and not readout.heads:
            raise ModelError(f"{need}, not {width}, and it ends in no linear layer to resize.")
        kept = _kept_rows(defaults, width, head, names)
        if width != columns or kept != {row: row for row in range(columns)}:
            for name in readout.heads:
                _replace_head(module.get_submodule(name), columns, kept)
        _check_reloads(start, base, need)
        return start


def _as_it_starts(model: Model, head: HeadKind, names: Names) -> Model:
    """The recipe's class names are those to learn. Weights that name their own keep them."""
    if model.checkpoint is None:
        if model.head not in (None, head):
            raise ModelError(f"the objective trains a {head} head. Remove the key `head`.")
        is_published = str(model.source).startswith(_PUBLISHED)
        if is_published and model.args.get("pretrained", True):
            return model.model_copy(update={"head": None, "class_names": None})
        return model.model_copy(update={"head": head, "class_names": names})
    # `build_module` names a checkpoint that is missing.
    record = read_record(model.checkpoint) if locate(model.checkpoint).stat() else Record()
    is_recorded = record.class_names is not None or record.head == "discriminator"
    return model.model_copy(update={"class_names": None if is_recorded else names})


def _preprocess(model: Model, defaults: Defaults) -> Preprocess:
    preprocess = settle(model.preprocess, defaults.preprocess, defaults.hint)
    if isinstance(preprocess, str):
        raise ModelError("training needs `preprocess` as a table, not as a function.")
    if framing_of(preprocess).size is None:
        raise ModelError("training needs images of one size. Give `preprocess` a `crop`.")
    return preprocess


def _probe(module: nn.Module, preprocess: Preprocess) -> tuple[tuple[int, int, int], Readout, int]:
    """The shape that the module takes, where its logits come from, and their number."""
    height, width = framing_of(preprocess).size or (0, 0)
    may_be_grey = np.size(preprocess.mean) == np.size(preprocess.std) == 1  # type: ignore[arg-type]
    failures = []
    for channels in (3, 1) if may_be_grey else (3,):
        probe = torch.rand(2, channels, height, width)
        try:
            with torch.no_grad():
                output = module(probe.clone())
        except (RuntimeError, AssertionError, ValueError) as error:
            failures.append(error)
            continue
        readout = find_readout(module, probe, None)
        if readout.squashed:
            raise ModelError(f"it returns {readout.squashed}. Training needs its raw logits.")
        return (height, width, channels), readout, picked(output, readout.pick, 2).shape[1]
    raise ModelError(f"it fails on {height}×{width} images. Check `preprocess`. {failures[0]}")


def _kept_rows(defaults: Defaults, width: int, head: HeadKind, names: Names) -> dict[int, int]:
    """For rows of the new head, the rows of the old one that they start from."""
    old_names: Sequence[str] = defaults.class_names or ()
    if width != output_count(defaults.head, len(old_names)):  # a head for other, unnamed classes
        return {}
    old_rows = {name: row for row, name in enumerate(old_names)}
    kept = {row: old_rows[name] for row, name in enumerate(names or ()) if name in old_rows}
    if len(names or ()) == len(old_names) and (not kept or names == old_names):
        kept = {row: row for row in range(len(old_names))}
    if head == defaults.head != "plain":
        kept[len(names or ())] = width - 1
    return kept


@torch.no_grad()
def _replace_head(layer: Any, columns: int, kept: dict[int, int]) -> None:
    old = dict(layer.named_parameters())
    for name, parameter in old.items():
        setattr(layer, name, nn.Parameter(parameter.new_empty(columns, *parameter.shape[1:])))
    setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", columns)
    layer.reset_parameters()
    for name, parameter in old.items():
        getattr(layer, name)[list(kept)] = parameter[list(kept.values())]


def _check_reloads(start: Start, base: Path, need: str) -> None:
    """Finds out now, and not after days of training, whether a study gets this network back."""
    with tempfile.TemporaryDirectory() as folder:
        start.save(locate(file := f"{folder}/start.safetensors"))
        try:
            reloaded, _ = build_module(
                Model(source=start.source, checkpoint=file, args=start.args), base
            )
        except ModelError as error:
            raise ModelError(
                f"{need}, which its source does not build. A factory must take that number as "
                "its argument `num_classes`."
            ) from error
    probe = torch.rand(2, *start.shape).permute(0, 3, 1, 2).contiguous()

    def logits(module: nn.Module) -> Tensor:
        with torch.random.fork_rng([]), torch.no_grad():  # some keep dropout on, by design
            return start.logits(module.float().eval()(probe.clone()), len(probe))

    if not torch.allclose(logits(start.module), logits(reloaded), 1e-3, 1e-4, equal_nan=True):
        raise ModelError(
            "rebuilt from its checkpoint, it gives other logits. Keep its tensors in parameters or "
            "persistent buffers, and put any setting that came with its weights in `args`."
        )
