"""Networks for 32-pixel images, with the parameter names of the published checkpoints.

A study names one as `python:oodlake.extract.architectures:NAME`. `num_classes` is the number of
outputs, so it counts the extra column of a `background` or `shared` head.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, relu

from oodlake.errors import ModelError

__all__ = ["densenet", "resnet18_32x32", "wide_resnet"]


def wide_resnet(
    num_classes: int, depth: int = 40, width: int = 2, dropout: float = 0.3
) -> nn.Module:
    """The Wide ResNet (Zagoruyko and Komodakis, 2016) of Outlier Exposure and Bitterwolf et al."""
    stages, channels = {}, 16
    for stage in range(3):
        blocks = []
        for block in range(_blocks_per_stage(depth)):
            stride, outputs = 2 if stage and not block else 1, 16 * width * 2**stage
            blocks.append(_WideBlock(channels, outputs, stride, dropout))
            channels = outputs
        stages[f"block{stage + 1}"] = _stage(blocks)
    return _classifier(
        channels,
        num_classes,
        conv1=_conv(3, 16, 3),
        **stages,
        bn1=nn.BatchNorm2d(channels),
        relu=nn.ReLU(),
    )


def densenet(
    num_classes: int,
    depth: int = 100,
    growth: int = 12,
    mean: Sequence[float] = (125.3 / 255, 123.0 / 255, 113.9 / 255),
    std: Sequence[float] = (63.0 / 255, 62.1 / 255, 66.7 / 255),
) -> nn.Module:
    """The DenseNet-BC (Huang et al., 2017) of NTOM and ATOM (Chen et al., 2021).

    As in their code, it takes pixels in [0, 1] and normalises them itself, by CIFAR's statistics.
    """
    count = _blocks_per_stage(depth)
    stages: dict[str, nn.Module] = {}
    channels = 2 * growth
    for stage in (1, 2, 3):
        blocks = [_DenseLayer(channels + block * growth, growth) for block in range(count)]
        stages[f"block{stage}"] = _stage(blocks)
        channels += count * growth
        if stage < 3:
            stages[f"trans{stage}"] = _Transition(channels, channels // 2)
            channels //= 2
    return _classifier(
        channels,
        num_classes,
        normalise=_Normalise(mean, std),
        conv1=_conv(3, 2 * growth, 3),
        **stages,
        bn1=nn.BatchNorm2d(channels),
        relu=nn.ReLU(),
    )


def resnet18_32x32(num_classes: int) -> nn.Module:
    """OpenOOD's ResNet-18 for CIFAR: a 3×3 stem, and no pooling after it."""
    stages, channels = {}, 64
    for stage, outputs in enumerate((64, 128, 256, 512), 1):
        first = _BasicBlock(channels, outputs, stride=1 if stage == 1 else 2)
        stages[f"layer{stage}"] = nn.Sequential(first, _BasicBlock(outputs, outputs, stride=1))
        channels = outputs
    stem = {"conv1": _conv(3, 64, 3), "bn1": nn.BatchNorm2d(64), "relu": nn.ReLU()}
    return _classifier(channels, num_classes, **stem, **stages)


def _blocks_per_stage(depth: int) -> int:
    if depth < 10 or (depth - 4) % 6:
        raise ModelError(f"`depth` must be 6n + 4, such as 10, 40 or 100, not {depth}.")
    return (depth - 4) // 6


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv


def _stage(blocks: Iterable[nn.Module]) -> nn.Module:
    return nn.Sequential(OrderedDict(layer=nn.Sequential(*blocks)))


def _classifier(channels: int, num_classes: int, **body: nn.Module) -> nn.Module:
    fc = nn.Linear(channels, num_classes)
    nn.init.zeros_(fc.bias)
    head = {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "fc": fc}
    return nn.Sequential(OrderedDict(body | head))


class _Normalise(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


class _WideBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, dropout: float) -> None:
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), _conv(inputs, outputs, 3, stride)
        self.bn2, self.conv2 = nn.BatchNorm2d(outputs), _conv(outputs, outputs, 3)
        self.dropout = nn.Dropout(dropout)
        self.convShortcut = _conv(inputs, outputs, 1, stride) if inputs != outputs else None

    def forward(self, x: Tensor) -> Tensor:
        activated = relu(self.bn1(x))
        shortcut = x if self.convShortcut is None else self.convShortcut(activated)
        return self.conv2(self.dropout(relu(self.bn2(self.conv1(activated))))) + shortcut


class _DenseLayer(nn.Module):
    def __init__(self, inputs: int, growth: int) -> None:
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), _conv(inputs, 4 * growth, 1)
        self.bn2, self.conv2 = nn.BatchNorm2d(4 * growth), _conv(4 * growth, growth, 3)

    def forward(self, x: Tensor) -> Tensor:
        narrow = self.conv1(relu(self.bn1(x)))
        return torch.cat([x, self.conv2(relu(self.bn2(narrow)))], dim=1)


class _Transition(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), _conv(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        return avg_pool2d(self.conv1(relu(self.bn1(x))), 2)


class _BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = _conv(outputs, outputs, 3), nn.BatchNorm2d(outputs)
        self.shortcut = nn.Sequential()
        if stride > 1:
            self.shortcut.extend([_conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)])

    def forward(self, x: Tensor) -> Tensor:
        shortcut = self.shortcut(x)
        return relu(self.bn2(self.conv2(relu(self.bn1(self.conv1(x))))) + shortcut)
