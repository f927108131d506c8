"""A module with hooks that hand back every array that the store keeps."""

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear

from oodlake.errors import ModelError, suggest
from oodlake.extract.readout import Readout, picked, pooled

M = TypeVar("M", bound=nn.Module)

HALF_TYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


class Tapped(nn.Module):
    """Maps normalised inputs to `logits`, `features` and `layer.NAME`. One thread at a time."""

    weight: Tensor | None
    bias: Tensor | None

    def __init__(self, module: nn.Module, readout: Readout, layers: Sequence[str]) -> None:
        super().__init__()
        known = dict(module.named_modules())
        for name in layers:
            if name not in known:
                raise ModelError(f"it has no layer {name!r}. {suggest(name, filter(None, known))}")
        self.module, self.layers = module, tuple(layers)
        self.pick, self.heads, self.squashed = readout.pick, readout.heads, readout.squashed
        self.register_buffer("weight", readout.weight)
        self.register_buffer("bias", readout.bias)
        # These families keep their maps as (rows, height, width, channels).
        self.maps_channels_last = getattr(module, "output_fmt", None) == "NHWC"
        self.seen: dict[str, Tensor] = {}
        self.hooks = [
            *(known[n].register_forward_pre_hook(_InputTap(self.seen, n)) for n in self.heads),
            *(known[n].register_forward_hook(_OutputTap(self, f"layer.{n}")) for n in layers),
        ]

    def forward(self, x: Tensor, precision: str = "float32") -> dict[str, Tensor]:
        with _autocast(x.device, precision):
            arrays = {"logits": picked(self.module(x), self.pick, len(x))}
        if self.weight is not None:
            arrays["features"] = torch.cat([self.seen[name] for name in self.heads], 1)
            # In half precision the head runs again in float32: rounded logits would tie.
            if self.squashed or precision in HALF_TYPES:
                arrays["logits"] = linear(arrays["features"], self.weight, self.bias)
        for name in self.layers:
            if f"layer.{name}" not in self.seen:
                raise ModelError(f"its forward pass never calls the layer {name!r}.")
            arrays[f"layer.{name}"] = self.seen[f"layer.{name}"]
        self.seen.clear()
        return arrays

    def odin_direction(self, x: Tensor, precision: str, temperature: float, classes: int) -> Tensor:
        """The sign of the input gradient that raises the tempered top class probability."""
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            logits = self(x.clone(), precision)["logits"][:, :classes]
            loss = cross_entropy(logits / temperature, logits.argmax(1), reduction="sum")
            # Scaling changes no sign, and keeps a half-precision gradient from underflowing.
            (gradient,) = torch.autograd.grad(loss * temperature, x)
        return -gradient.sign()

    def unhook(self) -> None:
        for hook in self.hooks:
            hook.remove()


def replicate(module: M) -> M:
    """A copy that shares the weights' memory and nothing else, so it can be moved or rewired."""
    memo: dict[int, Any] = {}
    for part in module.modules():
        for value in (*part._buffers.values(), *vars(part).values()):
            if isinstance(value, Tensor):
                memo[id(value)] = value.detach()
    for parameter in module.parameters():
        memo[id(parameter)] = nn.Parameter(parameter.detach(), requires_grad=False)
    return copy.deepcopy(module, memo)


def device_of(module: nn.Module) -> torch.device:
    return next(chain(module.parameters(), module.buffers()), torch.empty(0)).device


def move(module: M, device: torch.device) -> M:
    """`module.to(device)`, with the tensors that are plain attributes, such as traced constants."""
    home = device_of(module)
    for part in module.modules():
        for name, value in list(vars(part).items()):
            if isinstance(value, Tensor) and value.device == home:
                setattr(part, name, value.to(device))
    return module.to(device)


def _autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    if precision in HALF_TYPES:
        return torch.autocast(device.type, HALF_TYPES[precision])
    return nullcontext()


# The taps are objects and not closures, so that those of a replica write to that replica.
class _InputTap:
    def __init__(self, seen: dict[str, Tensor], key: str) -> None:
        self.seen, self.key = seen, key

    def __call__(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self.seen[self.key] = pooled(inputs[0], isinstance(layer, nn.Linear))


class _OutputTap:
    def __init__(self, owner: Tapped, key: str) -> None:
        self.seen, self.key, self.maps_channels_last = owner.seen, key, owner.maps_channels_last

    def __call__(self, layer: nn.Module, inputs: object, output: Any) -> None:
        x = output if isinstance(output, Tensor) else output[0]
        last = x.ndim == 3 or self.maps_channels_last or isinstance(layer, nn.Linear)
        self.seen[self.key] = pooled(x, last)
