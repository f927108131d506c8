"""Where modules come from. A new source is a module here with `build`, and an entry below."""

from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from torch import nn

from oodlake.data_manifests.text_files import read_list
from oodlake.errors import ModelError, needs_extra, suggest
from oodlake.extract import architectures
from oodlake.extract.checkpoints import Record, read_checkpoint
from oodlake.extract.digests import unwrapped
from oodlake.extract.sources.base import Builder, Defaults, Request
from oodlake.models import Model, output_count, refuse_reordering

#: The prefix of `source`: its module here, and the extra that installs what that imports.
SOURCES = {
    "timm": ("from_timm", "extract"),
    "torchvision": ("from_torchvision", "extract"),
    "open_clip": ("from_open_clip", "clip"),
    "transformers": ("from_transformers", "transformers"),
    "python": ("from_python", "extract"),
}
_OWN_FACTORIES = {f"python:{architectures.__name__}:{name}" for name in architectures.__all__}
# Constructor arguments that load other weights or code, which only a study may pass.
_LOADING = ("pretrained", "weights", "checkpoint", "remote", "cache_dir", "attn_implementation")


def build_module(model: Model, base: Path) -> tuple[nn.Module, Defaults]:
    """The module with its weights, and what the source and the checkpoint know of it.

    In the answer, `head` and `class_names` are settled, the study's own included. `preprocess` is
    what the weights record; `preprocessing.settle` lays the study's keys over it.
    """
    checkpoint = read_checkpoint(model.checkpoint) if model.checkpoint else None
    record = checkpoint.record if checkpoint else Record()
    source = model.source or _recorded_source(record)
    args = (harmless_args(record.args) if source == record.source else {}) | model.args
    if model.head and record.head and model.head != record.head:
        raise ModelError(f"its checkpoint has a {record.head} head. Remove the key `head`.")
    head = model.head or record.head or "plain"
    names = record.class_names if model.class_names is None else read_list(model.class_names)
    templates = None if model.templates is None else read_list(model.templates)
    outputs = output_count(head, len(names or ())) if names or head == "discriminator" else None

    kind, _, name = source.partition(":")
    if templates is not None and kind != "open_clip":
        raise ModelError("`templates` serves only an open_clip source. Remove it.")
    module, defaults = _builder(kind, name)(
        Request(name, args, base, checkpoint, outputs, names, templates)
    )
    if isinstance(record.preprocess, str) and not isinstance(model.preprocess, str):
        raise ModelError(_needs_consent("preprocess", record.preprocess))
    if names is not None and kind != "open_clip":  # whose head is built from the names
        refuse_reordering(names, record.class_names or defaults.class_names)
    names = defaults.class_names if names is None else names
    return unwrapped(module), replace(
        defaults,
        source=source,
        args=args,
        head=head,
        class_names=None if names is None or head == "discriminator" else tuple(names),
        preprocess=record.preprocess or defaults.preprocess,
    )


def runs_no_foreign_code(source: str) -> bool:
    """Whether a source that a file names, and not the user, is safe to build."""
    kind, _, name = source.partition(":")
    return source in _OWN_FACTORIES or (kind in SOURCES and kind != "python" and ":" not in name)


def harmless_args(args: dict[str, Any]) -> dict[str, Any]:
    """The arguments that a file may pass to a constructor."""
    return {key: value for key, value in args.items() if not any(w in key for w in _LOADING)}


def _recorded_source(record: Record) -> str:
    if record.source is None:
        raise ModelError(
            'its checkpoint does not record an architecture. Add one, as source = "timm:resnet18".'
        )
    if not runs_no_foreign_code(record.source):
        raise ModelError(_needs_consent("source", record.source))
    return record.source


def _needs_consent(key: str, reference: str) -> str:
    return (
        "its checkpoint names code, which is run only if the study names it too. "
        f"If you trust that code, add {key} = {reference!r}."
    )


def _builder(kind: str, name: str) -> Builder:
    if kind not in SOURCES or not name:
        remedy = "" if kind in SOURCES else suggest(kind, SOURCES)
        raise ModelError(f'`source` must be KIND:NAME, such as "timm:resnet18.tv_in1k". {remedy}')
    module, extra = SOURCES[kind]
    with needs_extra(extra, f"The source {kind}"):
        return import_module(f"{__name__}.{module}").build
