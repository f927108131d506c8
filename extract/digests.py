"""Digests of what a module computes with, equal on every machine and device."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
import xxhash
from torch import nn


def weights_digest(module: nn.Module) -> str:
    """The digest of a module's state dict, whatever parallel or compiled wrappers it is in."""
    return _digest(sorted(unwrapped(module).state_dict().items()))


def settings_digest(module: nn.Module) -> str:
    """The digest of the numbers that a module keeps outside its state dict.

    A factory may have read them from anywhere: a temperature, say, or a normaliser's statistics.
    """
    return _digest(_settings(module))


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside DataParallel, DistributedDataParallel or torch.compile."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    inner = module._modules.get("_orig_mod")
    return module if inner is None else unwrapped(inner)


def _settings(module: nn.Module) -> Iterator[tuple[str, object]]:
    for prefix, part in module.named_modules():
        public = {name: value for name, value in vars(part).items() if name[0] != "_"}
        public |= {name: part._buffers.get(name) for name in part._non_persistent_buffers_set}
        yield prefix, type(part).__name__
        for name, value in sorted(public.items()):
            values = value if isinstance(value, list | tuple) else [value]
            for index, number in enumerate(values):
                if isinstance(number, int | float | np.number | np.ndarray | torch.Tensor):
                    yield f"{name}.{index}", number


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
