"""Reads and writes weights, never running code from the file."""

import io
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple

import safetensors.torch
import torch
from torch import nn

from oodlake.data_manifests.locations import Location, locate
from oodlake.data_manifests.schema import Description
from oodlake.errors import ModelError, some_of
from oodlake.extract.torch_files import load_saved
from oodlake.models import HeadKind, Preprocess

_METADATA_KEY = "oodlake"
_WRAPPERS = ("state_dict", "model_state_dict", "model_state", "model", "net", "module", "weights")


class Record(Description):
    """What a checkpoint says of its model."""

    source: str | None = None
    args: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)
    head: HeadKind | None = None
    class_names: tuple[str, ...] | None = None
    preprocess: Preprocess | str | None = None
    #: How `oodlake train` made it.
    training: dict[str, Any] | None = None


class Checkpoint(NamedTuple):
    path: str
    state: dict[str, torch.Tensor]
    record: Record


def save_checkpoint(
    path: str | os.PathLike[str] | Location,
    module: nn.Module,
    *,
    source: str,
    args: Mapping[str, Any],
    head: HeadKind,
    class_names: Sequence[str] | None,
    preprocess: Preprocess | Mapping[str, Any] | str,
    training: Mapping[str, Any] | None = None,
) -> None:
    """Writes a safetensors file that records what a study would otherwise have to say."""
    names = None if class_names is None else tuple(class_names)
    table = {"source": source, "args": dict(args), "head": head, "class_names": names}
    record = Record.parse(
        {**table, "preprocess": preprocess, "training": training}, f"The checkpoint {path}"
    )
    state = {  # copies, since safetensors refuses tied weights
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in module.state_dict().items()
    }
    metadata = {_METADATA_KEY: record.model_dump_json(exclude_none=True)}
    locate(path).write(safetensors.torch.save(state, metadata))


def read_checkpoint(path: str) -> Checkpoint:
    """Reads a safetensors file, or the tensors in a file from `torch.save`."""
    if locate(path).stat() is None:
        raise ModelError(f"the checkpoint {path} is not a file. Check its path.")
    content = locate(path).read()
    with _readable(path):
        if _is_safetensors(content):
            state = safetensors.torch.load(content)
        else:
            state = _unwrap(load_saved(path, content), path)
    return Checkpoint(path, state, _record(io.BytesIO(content), path))


def read_record(path: str | os.PathLike[str] | Location) -> Record:
    """What a checkpoint says of its model, from its header alone. Empty if it says nothing."""
    with locate(path).open() as file:
        return _record(file, str(path))


def _is_safetensors(start: bytes) -> bool:
    return start[8:9] == b"{"


def _record(file: BinaryIO, path: str) -> Record:
    if not _is_safetensors(start := file.read(9)):
        return Record()
    with _readable(path):
        header = json.loads(b"{" + file.read(int.from_bytes(start[:8], "little") - 1))
        table = json.loads(header.get("__metadata__", {}).get(_METADATA_KEY, "{}"))
    return Record.parse(table, f"The record in {path}")


@contextmanager
def _readable(path: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(
            f"{path} is damaged, or is neither a safetensors file nor tensors "
            f"from torch.save ({type(error).__name__}). Save or copy it again."
        ) from error


def _unwrap(saved: object, path: str) -> dict[str, torch.Tensor]:
    while isinstance(saved, Mapping):
        inner = [saved[key] for key in _WRAPPERS if isinstance(saved.get(key), Mapping)]
        if not inner:
            break
        saved = inner[0]
    if isinstance(saved, Mapping) and any(isinstance(v, torch.Tensor) for v in saved.values()):
        return dict(saved)
    raise ModelError(
        f"the checkpoint {path} holds no state dict, at its top or under {', '.join(_WRAPPERS)}. "
        "Save it with torch.save(model.state_dict(), path)."
    )


def load_weights(module: nn.Module, checkpoint: Checkpoint) -> None:
    """Loads every weight, or fails: none may be missing, left over or of another shape."""
    expected = module.state_dict()
    state = _renamed(checkpoint.state, set(expected))
    problems = [
        f"{name} is {tuple(state[name].shape)} there and {tuple(tensor.shape)} here"
        for name, tensor in expected.items()
        if isinstance(state.get(name), torch.Tensor)
        and not nn.parameter.is_lazy(tensor)
        and state[name].shape != tensor.shape
    ]
    if not problems:
        missing, unexpected = module.load_state_dict(state, strict=False)
        problems = [f"it lacks {some_of(missing, 3)}"] if missing else []
        problems += [f"it also holds {some_of(unexpected, 3)}"] if unexpected else []
    if problems:
        raise ModelError(
            f"the checkpoint {checkpoint.path} does not fit the network: {some_of(problems, 3)}. "
            "Check `source`, `args`, `head` and the number of `class_names`."
        )


def _renamed(state: dict[str, torch.Tensor], expected: set[str]) -> dict[str, torch.Tensor]:
    """Drops the prefixes of torch.compile, DataParallel and Lightning, where that fits better."""
    options = [state, {name.replace("_orig_mod.", ""): value for name, value in state.items()}]
    while prefix := next(
        (p for p in ("module.", "model.", "net.") if all(n.startswith(p) for n in options[-1])), ""
    ):
        options.append({name.removeprefix(prefix): value for name, value in options[-1].items()})
    return max(options, key=lambda option: len(expected & option.keys()))
