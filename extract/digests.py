"""Digests of what a module computes with, equal on every machine and device."""

import inspect
import logging
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from types import ModuleType

import numpy as np
import torch
import xxhash
from torch import nn

_DEEPEST = 5  # levels of containers in a setting


def weights_digest(module: nn.Module) -> str:
    """The digest of a module's state dict, whatever parallel or compiled wrappers it is in."""
    return _digest(sorted(unwrapped(module).state_dict().items()))


def settings_digest(module: nn.Module) -> str:
    """The digest of the settings that a module keeps outside its state dict.

    A factory may have read them from anywhere: a temperature, say, or a kind of pooling.
    """
    return _digest(_settings(module))


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside DataParallel, DistributedDataParallel or torch.compile."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    inner = module._modules.get("_orig_mod")
    return module if inner is None else unwrapped(inner)


def _settings(module: nn.Module) -> Iterator[tuple[str, object]]:
    torchs_own = vars(nn.Module())
    for prefix, part in module.named_modules():
        own = {name: value for name, value in vars(part).items() if name not in torchs_own}
        own |= {name: part._buffers.get(name) for name in part._non_persistent_buffers_set}
        yield prefix, type(part).__name__
        yield from _values("", own, _DEEPEST)


def _values(name: str, value: object, depth: int) -> Iterator[tuple[str, object]]:
    """The plain values in a setting, which may be a container or an object that holds some."""
    if isinstance(value, str | int | float | Enum | np.generic | np.ndarray | torch.Tensor):
        yield name, value
    elif inspect.isroutine(value) or inspect.isclass(value):
        yield name, value.__name__
    elif isinstance(value, set | frozenset):
        yield name, sorted(item for item in map(str, value) if " at 0x" not in item)
    elif depth and not isinstance(value, nn.Module | logging.Logger | ModuleType):
        if isinstance(value, list | tuple):
            value = dict(enumerate(value))
        items = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        for key in sorted((k for k in items if isinstance(k, str | int)), key=str):
            yield from _values(f"{name}.{key}", items[key], depth - 1)


def _digest(named: Iterable[tuple[str, object]]) -> str:
    digest = xxhash.xxh3_128()
    for name, value in named:
        if isinstance(value, torch.Tensor):
            tensor = value.detach().cpu()
            tensor = (tensor.dequantize() if tensor.is_quantized else tensor).to_dense()
            digest.update(f"{name}:{tensor.dtype}:{tuple(tensor.shape)}".encode())
            flat = tensor.contiguous().view(-1)
            digest.update(flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data)
        else:
            plain = value.tolist() if isinstance(value, np.ndarray | np.number) else value
            digest.update(f"{name}={plain!r}".encode())
    return digest.hexdigest()
