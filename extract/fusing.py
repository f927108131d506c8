"""Faster equivalents of a module's layers. `Network` checks them against the untouched module.

Batch norm folds into the convolution before it. On a CPU, oneDNN then does that convolution, a
residual sum and a ReLU in one pass, and also the linear layers: torch sends those to MKL, which
runs at half speed on AMD processors.
"""

import inspect
import operator
import threading
from collections import OrderedDict
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.overrides import TorchFunctionMode

_ONEDNN = torch.ops.mkldnn
_TRACING = threading.Lock()  # tracing patches nn.Module for the whole process
_SMALLEST_ONEDNN_WEIGHT = 1 << 14


class OneDnnLinear(TorchFunctionMode):
    """Within this, one thread's float32 linear layers run in oneDNN. It gives no gradients."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is functional.linear and not kwargs:
            x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
            plain = x.dtype == weight.dtype == torch.float32 and x.ndim >= weight.ndim == 2
            if plain and weight.numel() >= _SMALLEST_ONEDNN_WEIGHT:
                return _ONEDNN._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")
        return func(*args, **(kwargs or {}))


def fuse(module: nn.Module, onednn: bool) -> None:
    """Rewires, in place, every part of an evaluating module that can be traced."""
    if not any(type(part) is nn.Conv2d for part in module.modules()):
        return
    _split_norms_from_activations(module)
    graph = _trace(module)
    if graph is None:
        untraced = list(module.children())
    else:
        for node in list(graph.nodes):
            _fuse_at(node, module, graph, onednn)
        # Only `forward` changes hands, so the module keeps its attributes and its hooks.
        module.forward = MethodType(type(fx.GraphModule(module, graph)).forward, module)
        called = {node.target for node in graph.nodes if node.op == "call_module"}
        untraced = [module.get_submodule(name) for name in called]
    for part in untraced:
        if next(part.children(), None) is not None:
            fuse(part, onednn)


class _FusedConv(nn.Module):
    """A convolution, its batch norm, and optionally a sum and a ReLU."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, conv: Any, norm: Any, relu: bool, onednn: bool) -> None:
        super().__init__()
        weight, bias = conv.weight, conv.bias
        if norm is not None:
            statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            weight, bias = fuse_conv_bn_weights(weight, bias, *statistics)
        self.register_buffer("weight", weight.detach())
        self.register_buffer("bias", None if bias is None else bias.detach())
        self.layout = list(conv.padding), list(conv.stride), list(conv.dilation), conv.groups
        self.relu, self.packed = relu, _PackedWeight() if onednn else None

    def forward(self, x: Tensor, other: Any = None) -> Tensor:
        if self.packed is None:
            padding, stride, dilation, groups = self.layout
            y = functional.conv2d(x, self.weight, self.bias, stride, padding, dilation, groups)
        else:
            x = x.contiguous(memory_format=torch.channels_last)
            operands = self.packed.of(self, x), self.bias, *self.layout
            if other is None:
                return _ONEDNN._convolution_pointwise(
                    x, *operands, "relu" if self.relu else "none", [], ""
                )
            if self._can_add(x, other):
                other = other.contiguous(memory_format=torch.channels_last)
                return _ONEDNN._convolution_pointwise.binary(
                    x, other, *operands, "add", None, "relu" if self.relu else None, [], None
                )
            y = _ONEDNN._convolution_pointwise(x, *operands, "none", [], "")
        y = y if other is None else y + other
        return y.relu_() if self.relu else y

    def _can_add(self, x: Tensor, other: Any) -> bool:
        """oneDNN adds only a tensor of the result's own shape."""
        sides = zip(x.shape[2:], self.weight.shape[2:], *self.layout[:3], strict=True)
        size = [(n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, pad, step, gap in sides]
        return isinstance(other, Tensor) and other.shape == (len(x), len(self.weight), *size)


class _PackedWeight:
    """A weight in the order that oneDNN prefers for the first input, shared by all replicas."""

    def __init__(self) -> None:
        self._weight: Tensor | None = None

    def __deepcopy__(self, memo: object) -> "_PackedWeight":
        return self

    def of(self, conv: _FusedConv, x: Tensor) -> Tensor:
        if self._weight is None:
            self._weight = _ONEDNN._reorder_convolution_weight(conv.weight, *conv.layout, x.shape)
        return self._weight


def _is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _split_norms_from_activations(module: nn.Module) -> None:
    """timm's BatchNormAct2d becomes the two layers that it stands for."""
    for parent in list(module.modules()):
        for name, child in list(parent.named_children()):
            if type(child).__name__ == "BatchNormAct2d" and not any(
                map(_is_hooked, child.modules())
            ):
                norm = nn.BatchNorm2d(child.num_features, child.eps).eval()  # type: ignore[arg-type]
                norm._parameters, norm._buffers = child._parameters, child._buffers
                parts: Any = OrderedDict(norm=norm, act=child.act)
                setattr(parent, name, nn.Sequential(parts).eval())


class _Tracer(fx.Tracer):
    """Stops at hooked modules, and lets other threads' modules run as usual meanwhile."""

    def __init__(self) -> None:
        super().__init__()
        self._thread = threading.get_ident()

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return _is_hooked(m) or super().is_leaf_module(m, module_qualified_name)

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:
            return forward(*args, **kwargs)
        if type(m) is nn.Identity and not _is_hooked(m):
            return args[0]
        return super().call_module(m, forward, args, kwargs)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: Any) -> Any:
        if threading.get_ident() != self._thread:
            return attr_val
        return super().getattr(attr, attr_val, parameter_proxy_cache)


def _trace(module: nn.Module) -> fx.Graph | None:
    # An optional argument would be traced as if it were given.
    if "forward" in vars(module) or len(inspect.signature(module.forward).parameters) != 1:
        return None
    try:
        with _TRACING:
            graph = _Tracer().trace(module)
    except Exception:  # its control flow depends on its input
        return None
    # A device that was read off a weight is a constant now, and would be wrong once it moves.
    operands = (value for node in graph.nodes for value in (*node.args, *node.kwargs.values()))
    return None if any(isinstance(value, torch.device) for value in operands) else graph


def _fuse_at(node: fx.Node, root: nn.Module, graph: fx.Graph, onednn: bool) -> None:
    """Replaces a chain of convolution, batch norm, sum and ReLU that starts at `node`."""

    def layer(at: fx.Node | None, kind: type) -> Any:
        if at is None or at.op != "call_module" or len(at.args) != 1 or at.kwargs:
            return None
        found = root.get_submodule(str(at.target))
        return found if type(found) is kind and not _is_hooked(found) else None

    def following() -> fx.Node | None:
        users = chain[-1].users
        return next(iter(users)) if len(users) == 1 else None

    conv = layer(node, nn.Conv2d)
    if conv is None or conv.padding_mode != "zeros" or isinstance(conv.padding, str):
        return
    chain, inputs = [node], list(node.args)
    norm = layer(after := following(), nn.BatchNorm2d)
    if after and norm is not None and norm.running_mean is not None:
        chain.append(after)
    else:
        norm = None
    after = following()
    # The convolution moves down to the sum, so nothing in between may change its input.
    if after and _is_sum(after) and not _may_write(chain[-1], after, root):
        inputs += [operand for operand in after.args if operand is not chain[-1]]
        chain.append(after)
    after = following()
    relu = layer(after, nn.ReLU) is not None
    relu |= after is not None and after.target in (functional.relu, torch.relu)
    place = chain[-1] if len(inputs) > 1 else node
    if after and relu:
        chain.append(after)
    name = f"fused_{node.name}"
    root.add_module(name, _FusedConv(conv, norm, relu, onednn))
    with graph.inserting_before(place):
        chain[-1].replace_all_uses_with(graph.call_module(name, tuple(inputs)))
    for old in reversed(chain):
        graph.erase_node(old)


def _is_sum(node: fx.Node) -> bool:
    adds = node.target in (operator.add, torch.add) and not node.kwargs
    return adds and len(node.args) == 2 and node.args[0] is not node.args[1]


def _may_write(start: fx.Node, end: fx.Node, root: nn.Module) -> bool:
    """Whether anything but convolutions and batch norms runs between two nodes."""
    while (start := start.next) is not end:
        kind = type(root.get_submodule(str(start.target))) if start.op == "call_module" else None
        if kind not in (nn.Conv2d, nn.BatchNorm2d, _FusedConv):
            return True
    return False
