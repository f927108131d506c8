"""A study's model, built, probed and described."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from oodlake.data_manifests.description import Geometry
from oodlake.data_manifests.user_code import code_digest, load_object, source_files
from oodlake.errors import ModelError, OodlakeError, UnreadableImageError
from oodlake.extract.decoders import LeftEncoded, Reader
from oodlake.extract.digests import weights_digest
from oodlake.extract.preprocessing import UserReader, framing_of, override, settle
from oodlake.extract.program import Program
from oodlake.extract.sources import build_module
from oodlake.extract.sources.base import Defaults
from oodlake.models import HeadKind, Model, Preprocess, output_count

# Where preprocessing keeps an image's size, the probe tries these until the network takes one.
_PROBE_SIDES = (224, 32, 28, 64, 96, 128, 256, 299, 384, 16, 8)


@dataclass(frozen=True, eq=False)
class Network:
    """A model that is ready for `forward`. `identity` holds all that decides its outputs."""

    name: str
    identity: dict[str, Any]
    weights_digest: str
    head: HeadKind
    weight: np.ndarray | None
    bias: np.ndarray | None
    class_names: tuple[str, ...] | None
    widths: dict[str, int]
    files: tuple[Path, ...]
    notes: tuple[str, ...]
    program: Program
    #: A table, or the user's function from a picture to a tensor.
    preprocess: Any
    grey: bool

    def reader(self, geometry: Geometry | None, exif: bool) -> Reader:
        """What turns a data set's pictures into this network's inputs."""
        with blaming(self.name):
            reader: Any = _reader(self.preprocess, geometry, self.grey)
        if self.identity["decode"] == "gpu":
            plain = reader.fit != "contain" and reader.interpolation in ("bilinear", "bicubic")
            if plain and reader.size:
                return LeftEncoded(reader, exif)
        return reader


@torch.inference_mode(False)  # weights that are made in that mode give ODIN no gradients
def load_network(model: Model, base: Path) -> Network:
    """Builds a model on the CPU and checks it on a probe. `base` is the study's folder."""
    with blaming(model.name):
        with _seeded():
            module, defaults = build_module(model, base)
        return adopt(module.float().eval(), defaults, model, base)


def adopt(module: nn.Module, defaults: Defaults, model: Model, base: Path) -> Network:
    """Makes a network of a module, which it then owns."""
    head, names = defaults.head, defaults.class_names
    preprocess: Any = settle(model.preprocess, defaults.preprocess, defaults.hint)
    if names is None and head != "discriminator":
        raise ModelError(
            "its weights do not record their classes. Give `class_names`: a list, or a list file, "
            "in the order of its outputs."
        )
    digest = defaults.weights_digest or weights_digest(module)
    lists = (model.checkpoint, model.class_names, model.templates)
    if not defaults.source.startswith("open_clip:"):  # elsewhere, names change no output
        lists = (model.checkpoint, None, None)
    files = [Path(file) for file in lists if isinstance(file, str) and "://" not in file]
    described: dict[str, Any] = {}
    if isinstance(preprocess, str):
        if model.decode == "gpu":
            raise ModelError('decode = "gpu" needs `preprocess` as a table, not as a function.')
        function = load_object(preprocess.removeprefix("python:"), base)
        described = {"function": preprocess, "code": code_digest(function, base)}
        files += source_files(function, base)
        preprocess = function

    outputs = output_count(head, len(names or ()))
    program, grey = _probed(module, model, head, preprocess, outputs)
    if program.widths["logits"] != outputs:
        wanted = f"with {len(names)} class names " if names else ""
        raise ModelError(
            f"it has {program.widths['logits']} outputs, but a {head} head {wanted}has {outputs}. "
            "Check `class_names` and `head`."
        )
    identity = {
        "source": defaults.source,
        "args": model.model_copy(update={"args": defaults.args}).model_dump(mode="json")["args"],
        "head": head,
        "weights": digest,
        "code": defaults.code_digest,
        "preprocess": described or _described(preprocess, grey),
        **model.model_dump(mode="json", include={"precision", "decode", "layers", "odin"}),
    }
    return Network(
        name=model.name,
        identity=identity,
        weights_digest=digest,
        head=head,
        weight=program.weight,
        bias=program.bias,
        class_names=names,
        widths=program.widths,
        files=tuple(dict.fromkeys((*files, *defaults.files))),
        notes=tuple(f"Model {model.name!r}: {note}." for note in defaults.notes + program.notes),
        program=program,
        preprocess=preprocess,
        grey=grey,
    )


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Names the model in any error, since libraries and users' code raise errors of every kind."""
    try:
        yield
    except ModelError as error:
        raise ModelError(f"Model {name!r}: {error}") from error
    except OodlakeError:
        raise
    except Exception as error:
        raise ModelError(f"Model {name!r}: {_summary(error)}") from error


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"


@contextmanager
def _seeded() -> Iterator[None]:
    """Weights that a factory leaves random come out the same in every job."""
    found = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)
    try:
        yield
    finally:
        random.setstate(found[0])
        np.random.set_state(found[1])
        torch.set_rng_state(found[2])


def _reader(preprocess: Any, geometry: Geometry | None, grey: bool) -> Reader:
    if isinstance(preprocess, Preprocess):
        return framing_of(override(preprocess, geometry), grey)
    return UserReader(preprocess, framing_of(override(None, geometry)))


def _described(preprocess: Preprocess, grey: bool) -> dict[str, Any]:
    framing = framing_of(preprocess, grey)
    resolved = preprocess.model_copy(
        update={
            "resize": framing.resize or False,
            "crop": framing.crop or False,
            "interpolation": framing.interpolation,
            "fit": preprocess.fit or "stretch",
            "rounding": preprocess.rounding or "even",
            **{
                key: tuple(np.broadcast_to(getattr(preprocess, key), 1 if grey else 3).tolist())
                for key in ("mean", "std")
            },
        }
    )
    return resolved.model_dump(mode="json")


def _probed(
    module: nn.Module, model: Model, head: HeadKind, preprocess: Any, outputs: int
) -> tuple[Program, bool]:
    """Finds an input that the module takes, and says whether that input is grey."""
    table = preprocess if isinstance(preprocess, Preprocess) else None
    may_be_grey = table is not None and np.size(table.mean) == np.size(table.std) == 1  # type: ignore[arg-type]
    sides = _PROBE_SIDES[:1] if table and framing_of(table).size else _PROBE_SIDES
    failures: list[str] = []
    for side, grey in product(sides, (False, True) if may_be_grey else (False,)):
        shape = None
        try:
            probe = _probe_inputs(_reader(preprocess, None, grey), side, table)
            shape = tuple(probe.shape[1:] if table is None else probe.movedim(-1, 1).shape[1:])
            return Program(module, model, head, probe, outputs, table), grey
        except UnreadableImageError:
            raise
        except ModelError as error:
            failures.append(str(error))
        except Exception as error:
            failures.append(
                f"it fails on an input of shape {shape}. Check `preprocess`. {_summary(error)}"
            )
    # One of our own refusals comes from an input that the module did take.
    raise ModelError(min(failures, key=lambda f: f.startswith(("it fails on", "for "))))


def _probe_inputs(reader: Reader, side: int, table: Preprocess | None) -> Tensor:
    """Two smooth, unlike pictures, read as real ones will be."""
    if table is not None and (size := framing_of(table).size):
        side = max(size)
    coarse = np.random.default_rng(0).integers(0, 256, (2, 6, 6, 3), np.uint8)
    coarse[1] //= 2
    pictures = [Image.fromarray(c).resize((side, side), Image.Resampling.BICUBIC) for c in coarse]
    inputs = np.array([reader(picture) for picture in pictures])
    if table is None and not np.array_equal(inputs[0], reader(pictures[0])):
        raise ModelError("`preprocess` is random. Give the evaluation transform.")
    return torch.from_numpy(inputs)
