"""A network and a guard together: from images to predictions, scores and verdicts."""

import os
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from oodlake.data_manifests.decoding import decode, from_picture
from oodlake.data_manifests.locations import locate
from oodlake.errors import ArrayError, ModelError, UnreadableImageError
from oodlake.extract.digests import weights_digest
from oodlake.extract.live import as_inputs, evaluating, probe_from, runnable
from oodlake.extract.network import Network, adopt, blaming, load_network
from oodlake.extract.program import Program, Replica
from oodlake.extract.readout import agree
from oodlake.extract.sources import harmless_args, runs_no_foreign_code
from oodlake.extract.sources.base import Defaults
from oodlake.extract.tapping import device_of
from oodlake.guard import Guard, Verdicts, load_guard
from oodlake.models import Model, Preprocess

Picture = str | os.PathLike[str] | bytes | np.ndarray | Image.Image

_ROWS_AT_ONCE = 32
_NEEDS_STUDY = "Give its study: `oodlake predict` takes --study, and GuardedModel takes the model."


class GuardedModel:
    """Call it on images, or on a tensor that is already preprocessed, to get `Verdicts`.

    `model` is the nn.Module or Network that the guard was made for; any other is refused. It runs
    on `device`, by default where it is. Wrap it again after changing its weights.
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        model: nn.Module | Network,
        guard: Guard | str | os.PathLike[str],
        device: str | None = None,
    ) -> None:
        self.guard = guard if isinstance(guard, Guard) else load_guard(guard)
        self._lock = threading.Lock()
        self._program: Program | None = None
        self._replica: Replica | None = None
        self._network = model if isinstance(model, Network) else None
        if isinstance(model, Network):
            check_guard(self.guard, model)
            self._module, self._program = model.program.tapped.module, model.program
        else:
            _check_weights(self.guard, weights_digest(model))
            self._module = runnable(model)
            self._adopt_recorded_preprocessing()
        self._device = torch.device(device or device_of(self._module))

    @classmethod
    def load(
        cls,
        guard: Guard | str | os.PathLike[str],
        checkpoint: str | os.PathLike[str] | None = None,
        device: str | None = None,
    ) -> Self:
        """Rebuilds the model that the guard records. `checkpoint` is where its weights are."""
        guard = guard if isinstance(guard, Guard) else load_guard(guard)
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        return cls(recorded_network(guard, checkpoint), guard, device)

    def __call__(self, images: Tensor | Picture | Sequence[Picture]) -> Verdicts:
        """An image is a path, a file's bytes, a Pillow image or uint8 pixels (height, width, 3)."""
        is_one = isinstance(images, str | os.PathLike | bytes | Image.Image)
        is_one |= isinstance(images, np.ndarray) and images.ndim < 4
        many: Any = [images] if is_one else images
        if not len(many):
            raise ArrayError("There are no images to judge.")
        parts = []
        for start in range(0, len(many), _ROWS_AT_ONCE):
            some = many[start : start + _ROWS_AT_ONCE]
            batches = [as_inputs(some)] if isinstance(some, Tensor) else self._read(some, start)
            parts += [self._run(batch, isinstance(some, Tensor)) for batch in batches]
        return self.guard.judge(**{n: np.concatenate([p[n] for p in parts]) for n in parts[0]})

    def _model(self) -> Model:
        """The settings under which the guard's scores were made."""
        widths, identity = self.guard.record["widths"], self.guard.identity or {}
        layers = [name.removeprefix("layer.") for name in widths if name.startswith("layer.")]
        kept: dict[str, Any] = {
            key: identity[key] for key in ("precision", "odin") if key in identity
        }
        return Model.parse({"name": self.guard.record["name"], "layers": layers, **kept}, "Guard")

    def _adopt_recorded_preprocessing(self) -> None:
        table = (self.guard.identity or {}).get("preprocess", {})
        if "mean" in table:
            names = self.guard.class_names and tuple(self.guard.class_names)
            defaults = Defaults(Preprocess.parse(table, "Guard"), names, self.guard.head.kind)  # type: ignore[arg-type]
            with blaming(self.guard.record["name"]), evaluating(self._module):
                self._network = adopt(self._module, defaults, self._model(), Path())
                self._take(self._network.program)

    def _take(self, program: Program) -> Program:
        program.let_go()
        _check_head(self.guard, program.weight)
        self._program = program
        return program

    def _read(self, images: Sequence[Picture], first: int) -> list[Tensor]:
        if self._network is None:
            raise ModelError(
                "This guard does not record its model's preprocessing. Pass a tensor that is "
                "already preprocessed."
            )
        reader, inputs = self._network.reader(self.guard.geometry, exif=True), []
        for number, image in enumerate(images, first):
            is_path = isinstance(image, str | os.PathLike)
            try:
                inputs.append(reader(_picture(image)))
            except (UnreadableImageError, OSError) as error:
                title = image if is_path else f"Image {number}"
                raise UnreadableImageError(f"{title!s} cannot be read: {error}.") from error
        alike = len({each.shape for each in inputs}) == 1
        return [torch.tensor(np.array(b)) for b in ([inputs] if alike else zip(inputs))]

    def _run(self, inputs: Tensor, is_preprocessed: bool) -> dict[str, np.ndarray]:
        with self._lock, blaming(self.guard.record["name"]), torch.inference_mode(False):
            if self._program is None:
                with evaluating(self._module):
                    head: Any = self.guard.head.kind
                    self._take(Program(self._module, self._model(), head, probe_from(inputs), None))
            program: Any = self._program
            if is_preprocessed and program.takes_pixels and not inputs.is_floating_point():
                raise ArrayError("A tensor must be preprocessed. Pass raw pixels as NumPy arrays.")
            self._replica = self._replica or program.replica(self._device)
            with evaluating(self._module) if program.is_original(self._replica) else nullcontext():
                arrays = program.run(self._replica, inputs.to(self._device))
        return {name: array.cpu().numpy() for name, array in arrays.items()}


def _picture(image: Picture) -> Image.Image:
    if isinstance(image, Image.Image):
        return from_picture(image)
    return decode(image if isinstance(image, bytes | np.ndarray) else locate(image).read())


def recorded_network(guard: Guard, checkpoint: str | os.PathLike[str] | None = None) -> Network:
    """Builds the model that a guard records, unless that would run code that the file names."""
    table = dict(guard.model or {})
    if not table and checkpoint is None:
        raise ModelError(f"This guard of imported outputs records no model. {_NEEDS_STUDY}")
    source = table.get("source")
    if (source and not runs_no_foreign_code(source)) or isinstance(table.get("preprocess"), str):
        raise ModelError(f"This guard's model needs code, which a guard never runs. {_NEEDS_STUDY}")
    table |= {"name": guard.record["name"], "args": harmless_args(table.get("args", {}))}
    table |= {"checkpoint": checkpoint} if checkpoint else {}
    table |= {"class_names": guard.class_names} if "class_names" in table else {}
    return load_network(Model.parse(table, "The guard's model"), Path(guard.base or ""))


def check_guard(guard: Guard, network: Network) -> None:
    """Refuses a network whose scores the guard's threshold would not fit."""
    _check_weights(guard, network.weights_digest)
    if guard.identity is None:
        _check_head(guard, network.weight)
    for key, value in (guard.identity or {}).items():
        if network.identity.get(key) != value:
            raise _another_model(guard, f"`{key}` differs")


def _check_weights(guard: Guard, digest: str) -> None:
    if guard.weights_digest not in (None, digest):
        raise _another_model(guard, "the weights differ")


def _check_head(guard: Guard, weight: np.ndarray | None) -> None:
    """Imported outputs may come with no digest, but their last layer is evidence too."""
    if guard.weights_digest is not None or (recorded := guard.head.weight) is None:
        return
    if weight is None or not agree(torch.tensor(weight), torch.tensor(recorded).float(), 1e-2):
        raise _another_model(guard, "the last layer differs")


def _another_model(guard: Guard, difference: str) -> ModelError:
    return ModelError(
        f"This guard was made for another model, {guard.record['name']!r}: {difference}. Use that "
        "model, or evaluate this one and export a guard for it."
    )
