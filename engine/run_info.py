"""What a run was made of, and which way each metric points. Cheap to import."""

from dataclasses import dataclass, field
from typing import Any, Self

from oodlake.metrics.formulas import FORMULAS

HIGHER_IS_BETTER = {name: formula.higher_is_better for name, formula in FORMULAS.items()}


@dataclass(frozen=True)
class SetInfo:
    """A reported data set. `images` is its description, which the report's thumbnails need."""

    name: str
    role: str
    in_mean: bool = True
    suite: str | None = None
    restricted: bool = False
    images: dict[str, Any] | None = None


@dataclass(frozen=True)
class ModelInfo:
    name: str
    head: str = "plain"
    family: str | None = None
    class_names: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if self.class_names is not None:  # JSON gives a list
            object.__setattr__(self, "class_names", tuple(self.class_names))


@dataclass(frozen=True)
class DetectorInfo:
    """A detector as it served one model. `alias` fills the `detector` column."""

    model: str
    alias: str
    name: str
    parameters: dict[str, Any]
    tuning: dict[str, Any] | None = None


@dataclass(frozen=True)
class RunInfo:
    models: tuple[ModelInfo, ...]
    datasets: tuple[SetInfo, ...]
    detectors: tuple[DetectorInfo, ...]
    tpr: tuple[float, ...]
    bootstrap: int = 0
    seed: int = 0
    notes: tuple[str, ...] = ()
    origin: dict[str, Any] = field(default_factory=dict)

    @property
    def id_set(self) -> str:
        return next(dataset.name for dataset in self.datasets if dataset.role == "id")

    @classmethod
    def from_json(cls, table: dict[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`, after a trip through JSON."""
        return cls(
            models=tuple(ModelInfo(**model) for model in table["models"]),
            datasets=tuple(SetInfo(**dataset) for dataset in table["datasets"]),
            detectors=tuple(DetectorInfo(**detector) for detector in table["detectors"]),
            tpr=tuple(table["tpr"]),
            bootstrap=table["bootstrap"],
            seed=table["seed"],
            notes=tuple(table["notes"]),
            origin=table["origin"],
        )


def is_reserved(name: str) -> bool:
    """Whether the results use this name for a row over several sets."""
    return name in ("all", "mean") or name.startswith("mean:")
