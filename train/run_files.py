"""The files of a run, and whose they are.

`output` exists only once training has finished, so no study can take half a run for a whole one.
Until then a folder beside it holds the state to resume from and the last good checkpoint.
"""

import json
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from oodlake.data_manifests.locations import Location, locate
from oodlake.errors import ModelError, TrainingError, some_of
from oodlake.extract.checkpoints import read_record
from oodlake.train.start import Start

#: What decides a run's weights, as JSON, by names that mean something to the user.
Identity = dict[str, Any]


class RunFiles:
    """Never resumes another run's state, and replaces another run's files only with `overwrite`."""

    def __init__(self, output: str, overwrite: bool) -> None:
        self.output, self.overwrite = locate(output), overwrite
        self.folder = locate(f"{output}.resume")
        self.last_good = self.folder / "last.safetensors"
        self._state = self.folder / "state.safetensors"
        if self.output.stat() is None and self.output.children():
            raise TrainingError(f"`output` is the folder {self.output}. Name a file.")

    def holds_output(self, identity: Identity) -> bool:
        """Whether the finished checkpoint is there, and agrees with the keys of `identity`."""
        if self.output.stat() is None:
            return False
        try:
            return self._is_ours(self.output, read_record(str(self.output)).training, identity)
        except ModelError:
            return self._is_ours(self.output, None, identity)

    def saved_state(self, identity: Identity) -> dict[str, Tensor] | None:
        """The state of an unfinished run that agrees with the keys of `identity`."""
        if self._state.stat() is None:
            return None
        try:
            state = safetensors.torch.load(self._state.read())
            found = json.loads(state.pop("identity").numpy().tobytes())
        except (SafetensorError, KeyError, ValueError):
            state, found = {}, None
        return state if self._is_ours(self._state, found, identity) else None

    def save(self, start: Start, state: dict[str, Tensor], identity: Identity) -> None:
        # Copies, since safetensors refuses tied weights and other layouts.
        tensors = {
            name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            for name, tensor in state.items()
        }
        text = bytearray(json.dumps(identity).encode())
        tensors["identity"] = torch.frombuffer(text, dtype=torch.uint8)
        start.save(self.last_good)
        self._state.write(safetensors.torch.save(tensors))

    def finish(self, start: Start, identity: Identity) -> None:
        self.holds_output(identity)  # another run may have taken the name since this one began
        start.save(self.output, identity)
        self.folder.delete()

    def _is_ours(self, file: Location, found: Identity | None, identity: Identity) -> bool:
        changed = [key for key, value in identity.items() if (found or {}).get(key) != value]
        if not changed or self.overwrite:
            return not changed
        why = (
            f"is from a run that differs in: {some_of(changed, 8)}"
            if found
            else "is damaged, or is not the end of a run of `oodlake train`"
        )
        raise TrainingError(
            f"{file} {why}. Choose another `output`, or pass --overwrite to replace it."
        )
