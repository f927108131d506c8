"""What a detector sees: a block of a model's outputs, and that model's last layer."""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from oodlake.errors import DetectorError
from oodlake.metrics.detectors.numeric import vectors
from oodlake.metrics.detectors.numeric.products import pack, product_type
from oodlake.metrics.detectors.numeric.softmax import Softmax
from oodlake.metrics.kernels import cores, parallel_map

T = TypeVar("T")

HEAD_KINDS = ("plain", "background", "shared", "discriminator")
_CHUNK_VALUES = 1 << 21  # of one array in one thread's share of a block
_FEWEST_CHUNK_ROWS = 96
_MOST_CHUNK_ROWS = 1 << 14


class Memo:
    """Results kept by key, each made once though several threads ask."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}
        self._lock = threading.RLock()

    def __call__(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            if key not in self._values:
                self._values[key] = make()
            return self._values[key]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Memo, ()  # a copy starts empty


@dataclass(frozen=True, eq=False)
class Head:
    """A model's last layer. `weight` is (outputs, width), with the extra output's row if any."""

    kind: str = "plain"
    weight: np.ndarray | None = None
    bias: np.ndarray | None = None
    odin_temperature: float | None = None
    class_names: Sequence[str] | None = None

    def n_classes(self, n_outputs: int) -> int:
        return n_outputs - (self.kind != "plain")

    @cached_property
    def memo(self) -> Memo:
        return Memo()

    @property
    def class_weight(self) -> np.ndarray:
        if self.weight is None:
            raise DetectorError("The last layer's weights are needed. Give them as `weight`.")
        return self.weight[: self.n_classes(len(self.weight))]

    @property
    def class_bias(self) -> np.ndarray:
        count = len(self.class_weight)
        return np.zeros(count, np.float32) if self.bias is None else self.bias[:count]

    @property
    def packed_weight(self) -> np.ndarray:
        weight = self.class_weight
        return self.memo("packed", lambda: pack(weight, product_type(weight.shape[1])))


class Rows:
    """A block of one model's outputs, with the work that detectors share on it.

    `arrays` holds `logits`, `features`, `odin`, `layer.NAME`, `score.NAME` and, in a fit set,
    `labels`. `classes` restricts the classifier to those columns. `others` are the same rows in
    other models, and `model` is this one's name among them.
    """

    def __init__(
        self,
        arrays: Mapping[str, np.ndarray],
        head: Head,
        *,
        classes: np.ndarray | None = None,
        others: Mapping[str, "Rows"] | None = None,
        model: str | None = None,
    ) -> None:
        self.arrays, self.head, self.classes, self.model = arrays, head, classes, model
        self.others = others or {}
        self.scored_by: Sequence[Any] = ()  # lets detectors with one bank scan it together
        self._loaded: dict[str, np.ndarray] = {}
        self._loading = threading.Lock()
        self.memo = Memo()  # for work that depends on `classes`
        self.whole_memo = self.memo if classes is None else Memo()  # for work that does not

    def __len__(self) -> int:
        return len(self._stored(next(iter(self._loaded or self.arrays))))

    def __getitem__(self, name: str) -> np.ndarray:
        """The named array: read-only, contiguous, and widened to float32 if it was float16."""
        return self.whole_memo(("array", name), lambda: vectors.for_kernel(self._stored(name)))

    def _stored(self, name: str) -> np.ndarray:
        with self._loading:
            if name not in self._loaded:
                self._loaded[name] = self.arrays[name]
            return self._loaded[name]

    @property
    def n_classes(self) -> int:
        """Of the whole model."""
        return self.head.n_classes(self._stored("logits").shape[1])

    def restricted(self, classes: np.ndarray | None) -> "Rows":
        """The same rows, seen by the classifier cut to `classes`."""
        if classes is self.classes:
            return self
        cut = copy(self)
        cut.classes, cut.memo = classes, self.whole_memo if classes is None else Memo()
        return cut

    def companion(self, model: str) -> "Rows":
        """The same rows in another model, cut to `classes` too if it has this model's classes."""
        if model == self.model:
            return self
        other = self.others[model]
        classes = self.classes if other.n_classes == self.n_classes else None
        return self.memo(("companion", model), lambda: other.restricted(classes))

    def part(self, start: int, stop: int) -> "Rows":
        others = {name: rows.part(start, stop) for name, rows in self.others.items()}
        arrays = _Part(self, slice(start, stop))
        return Rows(arrays, self.head, classes=self.classes, others=others, model=self.model)

    def widest(self, names: Iterable[str]) -> int:
        """Loads those of the named arrays that exist, and gives the most values in a row."""
        wanted = set(names)
        arrays = [
            self._stored(name)
            for name in self.arrays
            if name in wanted or f"{name.partition('.')[0]}.*" in wanted
        ]
        return max((array.shape[1] for array in arrays if array.ndim == 2), default=1)

    def spans(self, names: Iterable[str]) -> list[tuple[int, int]]:
        """Even shares of the rows for the threads, sized by the named arrays."""
        most = min(max(_CHUNK_VALUES // self.widest(names), _FEWEST_CHUNK_ROWS), _MOST_CHUNK_ROWS)
        n = len(self)
        count = -(-n // (most * cores())) * cores()
        size = max(-(-n // max(count, 1)), _FEWEST_CHUNK_ROWS // 2)
        return [(start, min(start + size, n)) for start in range(0, n, size)]

    def cut(self, columns: np.ndarray) -> np.ndarray:
        """Of an array with a column for each class of the model, those of `classes`."""
        return columns if self.classes is None else columns.take(self.classes, axis=1)

    def class_columns(self, name: str) -> np.ndarray:
        outputs = self[name]
        return vectors.for_kernel(self.cut(outputs[:, : self.head.n_classes(outputs.shape[1])]))

    @property
    def logits(self) -> np.ndarray:
        """The class logits: without the extra output, and cut to `classes`."""
        return self.memo("logits", lambda: self.class_columns("logits"))

    @property
    def features(self) -> np.ndarray:
        return self["features"]

    @property
    def labels(self) -> np.ndarray:
        return self["labels"]

    @property
    def prediction(self) -> np.ndarray:
        """The first class with the top logit, numbered as in the whole model."""
        return self.memo("prediction", self._predict)

    def _predict(self) -> np.ndarray:
        if len(spans := self.spans(["logits"])) > 1 and len(self) > _MOST_CHUNK_ROWS // 16:
            return np.concatenate(parallel_map(lambda s: self.part(*s)._top_class(), spans))
        return self._top_class()

    def _top_class(self) -> np.ndarray:
        column = self.logits.argmax(axis=1)
        return column if self.classes is None else np.asarray(self.classes, np.int64)[column]

    def softmax(self, temperature: float = 1.0) -> Softmax:
        return self.memo(("softmax", temperature), lambda: Softmax(self.logits, temperature))

    @property
    def feature_norms(self) -> tuple[np.ndarray, np.ndarray]:
        """‖h‖₁ and ‖h‖₂²."""
        return self.whole_memo("norms", lambda: vectors.norms(self.features))

    @property
    def unit_features(self) -> np.ndarray:
        dtype = product_type(self.features.shape[1])
        return self.whole_memo("unit", lambda: vectors.unit(self.features, dtype))


class _Part(Mapping[str, np.ndarray]):
    """Some rows of each array, which is read only when asked for."""

    def __init__(self, whole: Rows, span: slice) -> None:
        self._whole, self._span = whole, span

    def __getitem__(self, name: str) -> np.ndarray:
        return self._whole._stored(name)[self._span]

    def __iter__(self) -> Iterator[str]:
        # Loaded arrays come first, so that counting the rows reads no other.
        return iter(dict.fromkeys([*self._whole._loaded, *self._whole.arrays]))

    def __len__(self) -> int:
        return len(self._whole.arrays)
