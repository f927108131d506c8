"""The description of a model in a study. Building one is the job of `oodlake.extract`."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    field_validator,
)

from oodlake.data_manifests.description import Geometry
from oodlake.data_manifests.schema import Description, PathOrUrl
from oodlake.errors import ModelError, some_of

HeadKind = Literal["plain", "background", "shared", "discriminator"]
_SECRET = re.compile(r"(hf_|(use_)?auth_|access_|api_)?token|.*(password|secret|api_?key).*", re.I)


def output_count(head: HeadKind, n_classes: int) -> int:
    """The columns of a head of this kind."""
    return 1 if head == "discriminator" else n_classes + (head != "plain")


def refuse_reordering(given: Sequence[str], recorded: Sequence[str] | None) -> None:
    """Other names may translate the recorded ones, but the same in another order are a slip."""
    if recorded and list(given) != list(recorded) and sorted(given) == sorted(recorded):
        raise ModelError(
            f"the weights record their classes in another order than `class_names`: "
            f"{some_of(recorded)}. Leave that key out."
        )


class Preprocess(Geometry):
    """Geometry, and the normalisation of pixels that were scaled to [0, 1].

    `fit` says how a `resize` of (height, width) is met: by squashing the picture, by scaling it to
    cover that box, or by scaling it to lie within the box and padding it with the mean colour
    ("contain") or with black ("letterbox"). Where a crop cannot be centred exactly, torchvision
    rounds its corner to an "even" pixel and transformers rounds it "down".
    """

    fit: Literal["stretch", "cover", "contain", "letterbox"] | None = None
    rounding: Literal["even", "down"] | None = None
    mean: float | tuple[float, ...] | None = None
    std: PositiveFloat | tuple[PositiveFloat, ...] | None = None


class Odin(Description):
    """The input perturbation of ODIN (Liang et al., 2018)."""

    temperature: PositiveFloat = 1000.0
    epsilon: NonNegativeFloat = 0.0014


class Model(Description):
    """A `[models.X]` table. With neither `source` nor `checkpoint`, it names imported outputs."""

    name: str = ""
    source: str | None = None
    checkpoint: PathOrUrl | None = None
    args: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)
    head: HeadKind | None = None
    preprocess: Preprocess | Annotated[str, StringConstraints(pattern="^python:")] | None = None
    class_names: (
        PathOrUrl | tuple[Annotated[str, Field(coerce_numbers_to_str=True)], ...] | None
    ) = None
    templates: PathOrUrl | tuple[str, ...] | None = None
    precision: Literal["float32", "tf32", "float16", "bfloat16"] = "float32"
    decode: Literal["cpu", "gpu"] = "cpu"
    layers: tuple[str, ...] = ()
    odin: Odin | None = None
    family: str | None = None
    batch_size: PositiveInt | None = None
    compile: bool = False

    @field_validator("args")
    @classmethod
    def _no_secrets(cls, args: dict[str, Any]) -> dict[str, Any]:
        for key, value in args.items():
            if isinstance(value, str) and _SECRET.fullmatch(key):
                raise ValueError(
                    f"{key} would be written into the store, the results and guards. Pass it in an "
                    "environment variable, such as HF_TOKEN."
                )
        return args

    @property
    def is_imported(self) -> bool:
        return self.source is None and self.checkpoint is None

    def recipe(self) -> dict[str, Any]:
        """The keys that decide the outputs. Files are left out: they count by their content."""
        ignored = {"name", "family", "batch_size", "compile"}
        files = {"checkpoint", "class_names", "templates"}
        written = self.model_dump(mode="json", exclude=ignored | files, exclude_defaults=True)
        return {**written, "checkpoint": self.checkpoint is not None}
