"""The one description of a data set, shared by study files, training recipes and Python."""

from typing import Any, Literal

from pydantic import PositiveInt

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
    path: PathOrUrl | None = None
    manifest: str | None = None
    format: str | None = None
    within: str | None = None
    root: PathOrUrl | None = None
    image_column: str | None = None
    label_column: str | None = None
    labels: PathOrUrl | Literal[False] | None = None
    label_indices: bool = False
    count: PositiveInt | None = None
    first: PositiveInt | None = None
    size: Size | None = None
    classes: PathOrUrl | tuple[int | str, ...] | None = None
    label_map: PathOrUrl | dict[int | str, int | str | tuple[int | str, ...]] | None = None
    tune: bool = False
    in_mean: bool = True
    suite: str | None = None
    sample: PositiveInt | None = None
    seed: int = 0
    preprocess: Geometry | None = None
    exif: bool = True
    skip_unreadable: bool = False

    @property
    def has_images(self) -> bool:
        """False for a set whose outputs were imported."""
        return self.path is not None or self.manifest is not None

    def selection(self) -> dict[str, Any]:
        """The keys, other than `path`, that decide which images the set holds."""
        keys = {"manifest", "format", "within", "image_column", "count", "first", "size"}
        # The keys that decide the labels count too, since those are listed with the images.
        keys |= {"label_column", "label_indices", "sample", "seed"}
        return self.model_dump(mode="json", include=keys, exclude_defaults=True)
