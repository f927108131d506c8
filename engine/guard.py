"""A fitted detector with its threshold, in one safetensors file. It needs no torch and no store."""

import json
import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from oodlake.data_manifests.description import Geometry
from oodlake.data_manifests.locations import DiskLocation, Location, locate
from oodlake.data_manifests.user_code import code_digest
from oodlake.errors import ArrayError, ResultsError
from oodlake.metrics.detectors import Detector, Head, Rows, configure, detector_class
from oodlake.store.batches import as_numbers, first_non_finite_row
from oodlake.store.files import fingerprint

FORMAT_VERSION = 1
_METADATA_KEY = "oodlake_guard"


class Verdicts(NamedTuple):
    """For each row: the predicted class (None without class logits), the score, and the verdict."""

    prediction: np.ndarray | None
    score: np.ndarray
    accepted: np.ndarray


@dataclass(frozen=True)
class Guard:
    """A row is accepted when its score is at least `threshold`."""

    detector: Detector
    head: Head = field(repr=False)
    #: All that the file says beside its arrays; docs/formats.md lists the keys.
    record: dict[str, Any] = field(repr=False)

    @cached_property
    def threshold(self) -> float:
        return float(self.record["threshold"])

    @property
    def class_names(self) -> list[str] | None:
        return self.record["class_names"]  # type: ignore[no-any-return]

    @property
    def weights_digest(self) -> str | None:
        return self.record["weights_digest"]  # type: ignore[no-any-return]

    @property
    def identity(self) -> dict[str, Any] | None:
        """All that decided the network's outputs; None if they were imported."""
        return self.record["identity"]  # type: ignore[no-any-return]

    @property
    def model(self) -> dict[str, Any] | None:
        """The model's table in its study, whose folder was `base`."""
        return self.record["model"]  # type: ignore[no-any-return]

    @property
    def base(self) -> str | None:
        return self.record["base"]  # type: ignore[no-any-return]

    @property
    def geometry(self) -> Geometry | None:
        """The ID set's own resize and crop, under which the threshold was set."""
        return self.record["geometry"] and Geometry.parse(self.record["geometry"], "The guard")

    def score(self, **arrays: Any) -> np.ndarray:
        """The scores of `logits` and `features`, or of whatever else `Detector.score` takes."""
        return self.judge(**arrays).score

    def accept(self, **arrays: Any) -> np.ndarray:
        return self.judge(**arrays).accepted

    def judge(self, **arrays: Any) -> Verdicts:
        """Predictions, scores and verdicts. Arrays are (rows, width), or (width,) for one image."""
        for name, width in self.record["widths"].items():
            if arrays.get(name) is not None:
                arrays[name] = _as_rows(arrays[name], name, width)
        others = {
            name: {"head": self.record["companions"][name], **given}
            for name, given in (arrays.pop("others", None) or {}).items()
            if name in self.record["companions"]
        }
        score = self.detector.score(
            **arrays, others=others, head=self.head, model=self.record["name"]
        )
        prediction = None
        if (logits := arrays.get("logits")) is not None and self.head.kind != "discriminator":
            if len(logits) != len(score) or first_non_finite_row(logits) is not None:
                raise ArrayError(
                    "logits must be finite, with a row for each row of the other arrays."
                )
            prediction = Rows({"logits": logits}, self.head).prediction
        return Verdicts(prediction, score, score >= self.threshold)

    def save(self, path: str | os.PathLike[str]) -> None:
        if (entry := locate(path).stat()) and entry.size and not _holds_guard(locate(path)):
            raise ResultsError(f"{path} exists, and is no guard. Name another file.")
        arrays = {f"state.{name}": value for name, value in self.detector.state.items()}
        head = {"weight": self.head.weight, "bias": self.head.bias}
        arrays |= {name: value for name, value in head.items() if value is not None}
        arrays = {name: np.asarray(value, order="C") for name, value in arrays.items()}
        stored = {"record": self.record, "checksum": fingerprint(self.record, arrays)}
        metadata = {_METADATA_KEY: json.dumps({"format": FORMAT_VERSION, **stored})}

        def write(file: Path) -> None:
            file.touch()
            mode = file.stat().st_mode  # safetensors may leave a file that only its owner can read
            safetensors.numpy.save_file(arrays, file, metadata)
            file.chmod(mode)

        locate(path).write_with(write)


def _holds_guard(file: Location) -> bool:
    with file.open() as stream:
        return _METADATA_KEY.encode() in stream.read(1 << 20)


def _as_rows(values: Any, name: str, width: int) -> np.ndarray:
    array = as_numbers(values, name)
    if array.ndim == 1 and (len(array) == width or width == 1):
        array = array.reshape(-1, width)
    if array.ndim != 2 or array.shape[1] != width:
        raise ArrayError(
            f"{name} has the shape {array.shape}, but this guard's model gives (rows, {width})."
        )
    return array


def load_guard(path: str | os.PathLike[str], detector: type[Detector] | None = None) -> Guard:
    """Reads a guard. One of your own detector needs its class, since a file never runs code."""
    arrays, stored = _read(path)
    if stored["format"] != FORMAT_VERSION:
        raise ResultsError(f"{path} is a guard of format {stored['format']}. Upgrade oodlake.")
    record = stored["record"]
    if stored["checksum"] != fingerprint(record, arrays):
        raise ResultsError(f"{path} fails its checksum. Copy or export it again.")
    state = {n.removeprefix("state."): a for n, a in arrays.items() if n.startswith("state.")}
    head = Head(
        record["head"], arrays.get("weight"), arrays.get("bias"), record["odin_temperature"]
    )
    return Guard(rebuilt(record["detector"], detector).with_state(state), head, record)


def rebuilt(described: dict[str, Any], own_class: type[Detector] | None) -> Detector:
    """The detector that made some scores, if its code is still the same."""
    name = described["name"]
    if described["is_built_in"]:
        detector = configure(detector_class(name), **described["parameters"])
    elif own_class is None:
        raise ResultsError(f"{name!r} is your own detector. Give its class, as detector=CLASS.")
    else:
        detector = configure(own_class, **described["parameters"])
    code = described["code"] and code_digest(own_class, Path(described["base"]))
    if (detector.name, fingerprint(detector.version), code) != (
        name,
        fingerprint(described["version"]),
        described["code"],
    ):
        raise ResultsError(
            f"The detector {name!r} has changed since the threshold was set, so its scores would "
            "differ. Evaluate and export again."
        )
    return detector


def _read(path: str | os.PathLike[str]) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    file = locate(path)
    if file.stat() is None:
        raise ResultsError(f"The guard {path} is not a file. Check its path.")
    try:
        with file.open() as stream:
            size = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(min(size, 100_000_000)))
        stored = json.loads(header["__metadata__"][_METADATA_KEY])
        stored = {key: stored[key] for key in ("format", "record", "checksum")}
        if isinstance(file, DiskLocation):
            return safetensors.numpy.load_file(file.path), stored
        return safetensors.numpy.load(file.read()), stored
    except (ValueError, KeyError, TypeError, safetensors.SafetensorError):
        raise ResultsError(f"{path} is damaged, or is no guard from `oodlake export`.") from None
