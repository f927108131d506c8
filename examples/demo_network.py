"""The demo's classifier, small enough to train on a CPU in seconds."""

from torch import nn


def small_cnn(num_classes: int) -> nn.Module:
    """For 28×28 images. `oodlake train` passes the number of outputs that its objective needs."""

    def block(inputs: int, outputs: int, size: int) -> list[nn.Module]:
        halve = nn.Conv2d(inputs, outputs, size, stride=2, padding=size // 2, bias=False)
        return [halve, nn.BatchNorm2d(outputs), nn.ReLU()]

    return nn.Sequential(
        *block(3, 16, 5),
        *block(16, 32, 3),
        *block(32, 64, 3),
        nn.Flatten(),
        nn.Linear(64 * 4 * 4, 64),
        nn.ReLU(),
        nn.Linear(64, num_classes),
    )
