"""Finds, by trial, which output of a module is its logits and which layer makes them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from oodlake.errors import ModelError

_SQUASHES = {
    "probabilities": lambda z: z.softmax(1) if z.shape[1] > 1 else z.sigmoid(),
    "log-probabilities": lambda z: z.log_softmax(1) if z.shape[1] > 1 else z.sigmoid().log(),
    "sigmoids": torch.sigmoid,
}


@dataclass(frozen=True)
class Readout:
    """The logits are `weight` times the joined inputs of the layers `heads`, plus `bias`."""

    #: The key or index of the logits in what the module returns; None if it returns them bare.
    pick: str | int | None
    heads: tuple[str, ...] = ()
    weight: Tensor | None = None
    bias: Tensor | None = None
    #: What the module returns in place of the logits, if it does.
    squashed: str | None = None


def agree(found: Tensor, expected: Tensor, tolerance: float = 1e-4) -> bool:
    """Whether the largest difference is small beside the largest expected value."""
    if found.shape != expected.shape:
        return False
    return bool((found - expected).abs().max() <= tolerance * expected.abs().max())


def picked(output: Any, pick: str | int | None, rows: int) -> Tensor:
    """A float32 matrix, even from a module that squeezes its output."""
    return (output if pick is None else output[pick]).reshape(rows, -1).float()


def pooled(x: Tensor, channels_last: bool) -> Tensor:
    """A float32 copy of (rows, channels): the mean over positions or tokens."""
    x = torch.atleast_2d(x).movedim(-1 if channels_last else 1, 1)
    if x.ndim > 2:
        return x.float().mean(tuple(range(2, x.ndim)))
    return x.to(torch.float32, copy=True)  # the module may yet change `x` in place


def find_readout(module: nn.Module, probe: Tensor, outputs: int | None) -> Readout:
    """Runs `module` on `probe`. `outputs` is the expected number of logits, if one is known."""
    calls: list[tuple[str, Tensor]] = []

    def record(name: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs and inputs[0].ndim > 1 and len(inputs[0]) == len(probe):
            calls.append((name, pooled(inputs[0], isinstance(layer, nn.Linear))))

    hooks = [
        layer.register_forward_pre_hook(lambda layer, x, name=name: record(name, layer, x))
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Linear)
        or (isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1) and layer.groups == 1)
    ]
    try:
        with torch.no_grad():
            output = module(probe.clone())
    finally:
        for hook in hooks:
            hook.remove()

    candidates = _candidates(output, len(probe), outputs)
    readouts = [_explain(module, calls, pick, logits) for pick, logits in candidates.items()]
    if len(readouts) > 1:
        headed = [readout for readout in readouts if readout.heads]
        readouts = [readout for readout in headed if not readout.squashed] or headed
    if len(readouts) != 1:
        raise ModelError(
            "it returns several tensors that could be the logits. Have it return the logits "
            'alone, or a dict with the key "logits".'
        )
    return readouts[0]


def _candidates(output: Any, rows: int, outputs: int | None) -> dict[Any, Tensor]:
    parts: dict[Any, Any] = {None: output}
    if isinstance(output, Mapping):
        parts = {"logits": output["logits"]} if "logits" in output else dict(output)
    elif isinstance(output, tuple | list):
        parts = dict(enumerate(output))
    matrices = {
        pick: picked(output, pick, rows)
        for pick, part in parts.items()
        if isinstance(part, Tensor)
        and part.is_floating_point()
        and part.shape[:1] == (rows,)
        and part.shape[2:].numel() == 1
    }
    if not matrices:
        found = [tuple(p.shape) if isinstance(p, Tensor) else type(p) for p in parts.values()]
        raise ModelError(
            f"for {rows} images it returns {', '.join(map(str, found))}, not one row of logits "
            "an image."
        )
    return {pick: z for pick, z in matrices.items() if z.shape[1] == outputs} or matrices


@torch.no_grad()
def _explain(
    module: nn.Module, calls: list[tuple[str, Tensor]], pick: str | int | None, output: Tensor
) -> Readout:
    """Tries the last layer of the right width, an earlier one, and the last two or three summed."""
    if not output.isfinite().all():
        raise ModelError("its outputs hold NaN or infinity. Check its weights and `preprocess`.")
    layers: dict[str, Any] = {name: module.get_submodule(name) for name, _ in calls}
    inputs = dict(calls)
    fitting = [name for name in inputs if _matrix(layers[name]).shape[0] == output.shape[1]]
    options = [[name] for name in fitting[:-4:-1]]
    options += [fitting[-count:] for count in (2, 3) if len(fitting) >= count]
    for heads in options:
        weight = torch.cat([_matrix(layers[name]) for name in heads], 1)
        bias = weight.new_zeros(len(weight))
        bias += sum(layers[name].bias for name in heads if layers[name].bias is not None)
        features = torch.cat([inputs[name] for name in heads], 1)
        if features.shape[1] != weight.shape[1]:
            continue
        logits = linear(features, weight, bias)
        # A distilled model averages its heads, and a calibrated one divides by a temperature.
        fitted = float(f"{(logits * output).sum() / logits.square().sum():.6g}")
        for scale in (1 / len(heads), fitted):
            if scale > 0 and agree(scale * logits, output):
                return Readout(pick, tuple(heads), scale * weight, scale * bias)
        for name, squash in _SQUASHES.items():
            if agree(squash(logits), output):
                return Readout(pick, tuple(heads), weight, bias, name)
    _refuse_probabilities(output)
    return Readout(pick)


def _matrix(layer: Any) -> Tensor:
    return layer.weight.detach().flatten(1).float()


def _refuse_probabilities(output: Tensor) -> None:
    ones = torch.ones_like(output[:, 0])
    if (output.min() >= 0 and agree(output.sum(1), ones)) or agree(output.exp().sum(1), ones):
        raise ModelError(
            "it returns probabilities or their logarithms, and no linear layer gives the logits "
            "behind them. Remove its last softmax."
        )
