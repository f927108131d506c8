"""What a training recipe says. Reading one needs no torch."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from oodlake.data_manifests.description import Dataset
from oodlake.data_manifests.schema import Description, PathOrUrl, read_toml
from oodlake.models import Model

ObjectiveName = Literal[
    "plain", "oe", "background", "shared", "discriminator", "energy", "ntom", "atom"
]
Finite = Annotated[float, Field(allow_inf_nan=False)]
Positive = Annotated[Finite, Field(gt=0)]
NonNegative = Annotated[Finite, Field(ge=0)]

_MODEL_KEYS = {"name", "source", "checkpoint", "args", "head", "preprocess", "class_names"}


class Augment(Description):
    """Random changes to each image, in this order, for inliers and outliers alike."""

    flip: bool = False
    #: Pads each side with this many black pixels, then crops back to size at a random place.
    pad: NonNegativeInt = 0
    autoaugment: Literal["cifar10", "imagenet", "svhn"] | None = None


class Mining(Description):
    """Each epoch, a random `pool` of outliers is sorted from hardest to easiest (Chen et al.).

    The share `quantile` is passed over, and the next share `keep` is trained on.
    """

    pool: PositiveInt = 400_000
    quantile: NonNegative = 0.125
    keep: Positive = 0.25

    @model_validator(mode="after")
    def _fits_the_pool(self) -> Self:
        if self.quantile + self.keep > 1:
            raise ValueError("quantile and keep are shares of the pool: their sum is at most 1.")
        return self


class Attack(Description):
    """L∞ PGD on pixels that run from 0 to 1."""

    epsilon: Annotated[Positive, Field(lt=1)] = 8 / 255
    step_size: Annotated[Positive, Field(lt=1)] = 2 / 255
    steps: PositiveInt = 5


class Recipe(Description):
    """A model, its data, an objective and a schedule."""

    objective: ObjectiveName
    output: PathOrUrl
    model: Model
    data: Dataset
    outliers: Dataset | None = None

    epochs: PositiveInt
    learning_rate: Positive
    batch_size: Annotated[int, Field(ge=2)] = 128
    outlier_batch_size: PositiveInt | None = None
    optimizer: Literal["sgd", "adamw"] = "sgd"
    momentum: Annotated[NonNegative, Field(lt=1)] = 0.9
    weight_decay: NonNegative = 5e-4
    warmup_epochs: NonNegative = 0.0
    milestones: tuple[PositiveInt, ...] | None = None
    augment: Augment = Field(default_factory=Augment)
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    seed: NonNegativeInt = 0

    outlier_weight: Positive | None = None
    margins: tuple[Finite, Finite] = (-25.0, -7.0)
    mining: Mining = Field(default_factory=Mining)
    attack: Attack = Field(default_factory=Attack)

    save_every: NonNegative = 600.0
    scratch: PathOrUrl | None = None

    @model_validator(mode="after")
    def _can_train(self) -> Self:
        if self.model.is_imported:
            raise ValueError("[model] needs a `source`, or a `checkpoint` to fine-tune.")
        if for_studies := sorted(self.model.model_dump(exclude_defaults=True).keys() - _MODEL_KEYS):
            raise ValueError(
                f"[model] has the key {for_studies[0]!r}, which only a study reads. Remove it; "
                "`batch_size` and `precision` go at the top of a recipe."
            )
        if not self.output.endswith(".safetensors"):
            raise ValueError(f"`output` must name a .safetensors file, not {self.output}.")
        if self.output == self.model.checkpoint:
            raise ValueError("`output` is the checkpoint to fine-tune. Name another file.")
        if self.objective != "plain" and self.outliers is None:
            raise ValueError(
                f"the objective {self.objective!r} trains on outliers. Add an [outliers] table "
                "with their `path`."
            )
        for table, dataset in (("data", self.data), ("outliers", self.outliers)):
            if dataset is not None and not dataset.has_images:
                raise ValueError(f"[{table}] needs a `path` to its images.")
        return self

    def settings(self) -> dict[str, Any]:
        """The keys that decide the weights, apart from the model and the data."""
        apart = {"output", "model", "data", "outliers", "save_every", "scratch"}
        return self.model_dump(mode="json", exclude=apart)


def read_recipe(path: str | os.PathLike[str], **overrides: Any) -> Recipe:
    """A recipe file, with some top-level keys replaced. `output` defaults to NAME.safetensors."""
    file = Path(path).expanduser()
    table = {"output": f"{file.stem}.safetensors", **read_toml(file), **overrides}
    return Recipe.parse(table, str(file), file.parent)
