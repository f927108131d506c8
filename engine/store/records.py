"""What the store remembers of models and studies."""

from dataclasses import asdict, dataclass, field
from typing import Any, Self

from oodlake.store.files import fingerprint


@dataclass(frozen=True)
class ModelRecord:
    """A classifier's head. `weight` and `bias` name blobs."""

    name: str
    head: str = "plain"
    weight: str | None = None
    bias: str | None = None
    class_names: list[str] | None = None
    weights_digest: str | None = None
    odin_temperature: float | None = None
    #: How a study built the model; None for imported outputs.
    build: dict[str, Any] | None = None

    @property
    def head_key(self) -> str:
        return fingerprint(self.head, self.weight, self.bias, self.odin_temperature)

    @property
    def key(self) -> str | None:
        """Stands for everything that decides a built network's outputs."""
        return self.build and fingerprint(self.build["identity"])  # type: ignore[return-value]


@dataclass(frozen=True)
class SetRecord:
    """The images that a data set held when it was last extracted. `listing` names a blob."""

    listing: str
    path: str | None
    written_path: str | None
    selection: dict[str, Any]
    #: The data set's own say in how its images are decoded and cropped.
    view: dict[str, Any]
    skip_unreadable: bool
    #: The keys that say what its labels mean, and whether it has `classes`.
    labelling: dict[str, Any]
    is_restricted: bool


@dataclass(frozen=True)
class StudyRecord:
    """What one study file uses. It is written before extraction, so that `gc` spares it."""

    path: str
    #: The environment variables that it reads. With other values, the file is another study.
    variables: dict[str, str]
    models: dict[str, ModelRecord] = field(default_factory=dict)
    datasets: dict[str, SetRecord] = field(default_factory=dict)

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        models = {name: ModelRecord(**model) for name, model in record["models"].items()}
        datasets = {name: SetRecord(**entry) for name, entry in record["datasets"].items()}
        return cls(record["path"], record["variables"], models, datasets)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def digest(self) -> str:
        return fingerprint(self.to_json())

    @property
    def blobs(self) -> set[str | None]:
        heads = {name for model in self.models.values() for name in (model.weight, model.bias)}
        return heads | {entry.listing for entry in self.datasets.values()}
