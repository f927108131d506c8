"""The one description of a data set, shared by study files, training recipes and Python."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import PositiveInt, model_validator

from oodlake.data_manifests.catalogue import manifest
from oodlake.data_manifests.schema import Description, PathOrUrl

Role = Literal["fit", "id", "covariate", "semantic"]
Size = PositiveInt | tuple[PositiveInt, PositiveInt]


class Geometry(Description):
    """How an image is brought to a network's input size. A key left out keeps the model's value.

    `resize` is the short side, or (height, width) to squash, or false to leave the size alone.
    `crop` is the centre crop, or false for none.
    """

    resize: Size | Literal[False] | None = None
    crop: Size | Literal[False] | None = None
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] | None = None


class Dataset(Description):
    """A set of images, or of imported outputs, and the part that it plays in a study."""

    name: str = ""
    role: Role | None = None
    tune: bool = False
    in_mean: bool = True
    suite: str | None = None

    # Where the images are.
    path: PathOrUrl | None = None
    manifest: str | None = None
    format: str | None = None
    within: str | tuple[str, ...] | None = None
    root: PathOrUrl | None = None
    image_column: str | None = None
    size: Size | None = None

    # Which of them the set holds.
    count: PositiveInt | None = None
    first: PositiveInt | None = None
    sample: PositiveInt | None = None
    seed: int = 0

    # Their labels.
    labels: PathOrUrl | Literal[False] | None = None
    label_column: str | None = None
    label_indices: bool = False
    label_map: PathOrUrl | dict[int | str, int | str | tuple[int | str, ...]] | None = None
    classes: PathOrUrl | tuple[int | str, ...] | None = None

    # How they are decoded.
    preprocess: Geometry | None = None
    exif: bool = True
    skip_unreadable: bool = False

    @model_validator(mode="before")
    @classmethod
    def _start_from_manifest(cls, table: Any) -> Any:
        if not isinstance(table, Mapping) or not isinstance(table.get("manifest"), str):
            return table
        defaults = manifest(table["manifest"]).defaults()
        # TOML has no null, so `false` takes back what a manifest says.
        revocable = {"classes", "count", "first", "preprocess", "suite"}
        own = {k: None if v is False and k in revocable else v for k, v in table.items()}
        return {**defaults, **own}

    @property
    def has_images(self) -> bool:
        """False for a set whose outputs were imported."""
        return any(key is not None for key in (self.path, self.manifest, self.format))

    def selection(self) -> dict[str, Any]:
        """The keys, other than paths, that decide which images and labels are listed."""
        images = {"manifest", "format", "within", "image_column", "size", "count", "first"}
        keys = images | {"sample", "seed", "label_column", "label_indices"}
        return self.model_dump(mode="json", include=keys, exclude_defaults=True)
