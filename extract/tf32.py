"""Keeps float32 true on a GPU, where torch lets convolutions round to TF32 by default."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch


class _Gate:
    """TF32 is one switch for the whole process, so threads that want the same setting share it."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._users = 0
        self._allowed = False

    def on(self, device: torch.device, precision: str) -> AbstractContextManager[None]:
        """Holds the switch as `precision` needs it, if the device has one."""
        return self.set_to(precision == "tf32") if device.type == "cuda" else nullcontext()

    @contextmanager
    def set_to(self, allowed: bool) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._users or self._allowed == allowed)
            if not self._users:
                self._found, self._allowed = _read_tf32(), allowed
                _write_tf32(allowed, allowed)
            self._users += 1
        try:
            yield
        finally:
            with self._changed:
                self._users -= 1
                if not self._users:
                    _write_tf32(*self._found)
                    self._changed.notify_all()


def _read_tf32() -> tuple[bool, bool]:
    """Whether matrix products and convolutions may use TF32. By default, convolutions may."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    if hasattr(cudnn, "conv"):  # the older flags raise once a program has set these
        return matmul.fp32_precision == "tf32", cudnn.conv.fp32_precision == "tf32"
    return matmul.allow_tf32, cudnn.allow_tf32


def _write_tf32(products: bool, convolutions: bool) -> None:
    cudnn: Any = torch.backends.cudnn
    torch.backends.cuda.matmul.allow_tf32, cudnn.allow_tf32 = products, convolutions
    if hasattr(cudnn, "conv") and cudnn.conv.fp32_precision == "tf32" and not convolutions:
        # Inherited from `torch.backends.fp32_precision`, which the older flag does not override.
        cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"


TF32 = _Gate()
