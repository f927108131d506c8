"""The computation from a batch of inputs to the stored arrays, on whichever device."""

import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import cached_property
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from oodlake.errors import ModelError
from oodlake.extract.fusing import OneDnnLinear, fuse
from oodlake.extract.readout import agree, find_readout
from oodlake.extract.tapping import HALF_TYPES, Tapped, device_of, move, replicate
from oodlake.extract.tf32 import TF32
from oodlake.models import HeadKind, Model, Preprocess

Arrays = dict[str, Tensor]


class Tuning(NamedTuple):
    """The optimisations that a replica runs with."""

    fused: bool = False
    channels_last: bool = False
    onednn: bool = False


class Replica(NamedTuple):
    """A working copy of a module, for one thread at a time."""

    fast: Tapped
    #: An unfused copy, where ODIN needs gradients.
    plain: Tapped | None
    tuning: Tuning
    mean: Tensor
    std: Tensor


class Program:
    """Probes a module, then makes and runs replicas of it.

    With a `preprocess` table, inputs are uint8 of shape (rows, height, width, channels). Without
    one, they are whatever the module takes.
    """

    def __init__(
        self,
        module: nn.Module,
        model: Model,
        head: HeadKind,
        probe: Tensor,
        outputs: int | None,
        preprocess: Preprocess | None = None,
    ) -> None:
        if model.odin and head == "discriminator":
            raise ModelError("`odin` needs class logits, and a discriminator has none.")
        self.model, self.head = model, head
        #: Where the module itself lives.
        self.home = device_of(module)
        self._probe = probe.to(self.home)
        self.takes_pixels = preprocess is not None
        mean, std = (preprocess.mean, preprocess.std) if preprocess else (0.0, 1.0)
        self._mean, self._std = (
            torch.tensor(values, dtype=torch.float32, device=self.home).view(-1, 1, 1)
            for values in (mean, std)
        )
        #: The most rows that a device was found to hold, by the shape of one input.
        self.row_limits: dict[tuple[int, ...], int] = {}
        self._templates: dict[str, Replica] = {}
        self._lock = threading.Lock()

        x = self._normalised(self._probe, self._mean, self._std, channels_last=False)
        with TF32.on(self.home, "float32"):
            readout = find_readout(module, x, outputs)
        self.tapped = Tapped(module, readout, model.layers)
        try:
            with torch.no_grad(), TF32.on(self.home, "float32"):
                self._expected = self.tapped(x.clone())
                alone = self.tapped(x[:1].clone())
            if not agree(alone["logits"], self._expected["logits"][:1], 1e-3):
                raise ModelError(
                    "its output for an image is random or depends on the rest of the batch, even "
                    "in eval mode. Look for dropout with training=True, or for batch statistics."
                )
        except BaseException:
            self.tapped.unhook()
            raise
        self.widths = {name: array.shape[1] for name, array in self._expected.items()}
        if model.odin:
            self.widths["odin"] = self.widths["logits"]
        self.weight, self.bias = _as_array(readout.weight), _as_array(readout.bias)
        self.notes: tuple[str, ...] = ()
        if not readout.heads:
            self.notes = ("no linear layer gives its logits, so it has no features and no weight",)
        elif readout.squashed:
            self.notes = (f"it returns {readout.squashed}, so the logits behind them are stored",)

    @cached_property
    def can_replicate(self) -> bool:
        """False for a module that cannot be copied, or whose copy reaches back into it."""
        with self._lock:
            return self._tuned(Tuning()) is not None

    def let_go(self) -> None:
        """Works from a copy from now on, if one can be made, and unhooks the module itself."""
        if self.can_replicate:
            borrowed, self.tapped = self.tapped, replicate(self.tapped)
            borrowed.unhook()

    def is_original(self, replica: Replica) -> bool:
        return replica.fast is self.tapped

    @cached_property
    def weight_bytes(self) -> int:
        """An upper bound on a replica's size: a fused one holds its convolutions twice."""
        return 2 * sum(t.nbytes for t in (*self.tapped.parameters(), *self.tapped.buffers()))

    def replica(self, device: torch.device) -> Replica:
        """The fastest variant that passes the probe; the module itself if none can be made."""
        with self._lock:
            if device.type not in self._templates:
                passed = filter(None, map(self._tuned, self._tunings(device)))
                itself = Replica(self.tapped, self.tapped, Tuning(), self._mean, self._std)
                self._templates[device.type] = next(passed, itself)
            template = self._templates[device.type]
        fast = plain = self.tapped
        if not self.is_original(template):
            fast = replicate(template.fast)
            plain = replicate(self.tapped) if self.model.odin else fast
        on_device = self._mean.to(device), self._std.to(device)
        return Replica(move(fast, device), move(plain, device), template.tuning, *on_device)

    def run(self, replica: Replica, inputs: Tensor) -> Arrays:
        """Every array, as float32 on the inputs' device."""
        with TF32.on(inputs.device, self.model.precision):
            return self._run(replica, inputs)

    def _run(self, replica: Replica, inputs: Tensor) -> Arrays:
        precision, odin = self.model.precision, self.model.odin
        call = self._compiled if self.model.compile else _call
        x = self._normalised(inputs, replica.mean, replica.std, replica.tuning.channels_last)
        nudged = None
        if odin and replica.plain is not None:
            classes = self.widths["logits"] - (self.head != "plain")
            direction = replica.plain.odin_direction(x, precision, odin.temperature, classes)
            # ε is in units of pixels scaled to [0, 1], as in the paper.
            nudged = x + odin.epsilon * (
                direction / replica.std if self.takes_pixels else direction
            )
        with torch.no_grad(), OneDnnLinear() if replica.tuning.onednn else nullcontext():
            arrays = call(replica.fast, x, precision)
            if nudged is not None:
                arrays["odin"] = call(replica.fast, nudged, precision)["logits"]
        return arrays

    @cached_property
    def _compiled(self) -> Callable[[Tapped, Tensor, str], Arrays]:
        # torch stops compiling one code object after eight variants, so each model gets its own.
        return torch.compile(FunctionType(_call.__code__.replace(), globals()))

    def _normalised(self, inputs: Tensor, mean: Tensor, std: Tensor, channels_last: bool) -> Tensor:
        layout = torch.channels_last if channels_last else torch.contiguous_format
        if not (self.takes_pixels and inputs.dtype == torch.uint8):
            return inputs.clone(memory_format=layout)
        # Whole rows of pixels at a time: an inner loop over three channels is ten times slower.
        x = inputs.to(torch.float32, memory_format=torch.contiguous_format)
        mean, std = (values.view(-1).expand(x.shape[2:]).flatten() for values in (mean, std))
        x.flatten(2).div_(255).sub_(mean).div_(std)
        return x.permute(0, 3, 1, 2).contiguous(memory_format=layout)

    def _tunings(self, device: torch.device) -> list[Tuning]:
        """What to try, best first."""
        precision, on_cpu = self.model.precision, device.type == "cpu"
        # On a GPU, channels-last is for tensor cores, which true float32 does not use.
        channels_last = self._probe.ndim == 4 and (on_cpu or precision != "float32")
        by_hand = not self.model.compile
        onednn = on_cpu and by_hand and precision not in HALF_TYPES
        onednn = onednn and torch.backends.mkldnn.is_available()
        tunings = [
            Tuning(by_hand, channels_last, onednn),
            Tuning(False, channels_last, onednn),
            Tuning(False, False, onednn),
            Tuning(),
        ]
        return list(dict.fromkeys(tunings))

    def _tuned(self, tuning: Tuning) -> Replica | None:
        """A copy with these optimisations, unless they fail or move any output on the probe."""
        with suppress(Exception), torch.no_grad(), TF32.on(self.home, "float32"):
            tapped = replicate(self.tapped)
            if tuning.fused:
                fuse(tapped.module, tuning.onednn)
            if tuning.channels_last:
                _to_channels_last(tapped, tuning)
            x = self._normalised(self._probe, self._mean, self._std, tuning.channels_last)
            with OneDnnLinear() if tuning.onednn else nullcontext():
                found = tapped(x)
            if all(agree(found[name], array) for name, array in self._expected.items()):
                return Replica(tapped, None, tuning, self._mean, self._std)
        return None


def _call(tapped: Tapped, x: Tensor, precision: str) -> Arrays:
    return tapped(x, precision)


def _to_channels_last(tapped: Tapped, tuning: Tuning) -> None:
    # oneDNN's fused convolutions keep their weights in an order of their own.
    if not (tuning.fused and tuning.onednn):
        convert: Any = tapped.to
        convert(memory_format=torch.channels_last)


def _as_array(tensor: Tensor | None) -> np.ndarray | None:
    return None if tensor is None else tensor.cpu().numpy()
