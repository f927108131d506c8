"""`python:MODULE:FACTORY`"""

import inspect
from collections.abc import Mapping

from torch import nn

from oodlake.data_manifests.user_code import code_digest, load_object, source_files
from oodlake.errors import ModelError
from oodlake.extract import architectures
from oodlake.extract.checkpoints import load_weights
from oodlake.extract.digests import settings_digest, unwrapped
from oodlake.extract.sources.base import RANDOM_WEIGHTS, Defaults, Request
from oodlake.models import Preprocess


def build(request: Request) -> tuple[nn.Module, Defaults]:
    factory = load_object(request.name, request.base)
    if isinstance(factory, nn.Module) or not callable(factory):
        raise ModelError(f"{request.name} must be a function or class that makes an nn.Module.")
    size = inspect.signature(factory).parameters.get("num_classes")
    # A factory's own default stands, unless a checkpoint is there to expose a wrong count.
    sized = size is not None and (request.checkpoint is not None or size.default is size.empty)
    args = request.sized_args("num_classes") if sized else request.args
    if size is not None and size.default is size.empty and "num_classes" not in args:
        raise ModelError("its weights do not record their classes. Give `class_names`.")
    made = factory(**args)
    if not isinstance(made, nn.Module):
        raise ModelError(f"{request.name} returned {type(made).__name__}, not an nn.Module.")
    module = unwrapped(made).cpu().eval()
    if request.checkpoint:
        load_weights(module, request.checkpoint)
    if getattr(factory, "__module__", None) == architectures.__name__:
        # Ours, so its code is no part of the key: an upgrade must not void a store.
        return module, Defaults(notes=() if request.checkpoint else (RANDOM_WEIGHTS,))
    table, names = getattr(module, "preprocess", None), getattr(module, "class_names", None)
    where = f"The attribute `preprocess` from {request.name}"
    return module, Defaults(
        preprocess=Preprocess.parse(table, where) if isinstance(table, Mapping) else None,
        class_names=None if names is None else tuple(map(str, names)),
        files=tuple(source_files(factory, request.base)),
        code_digest=f"{code_digest(factory, request.base)}:{settings_digest(module)}",
    )
