"""The known data sets. A file in `manifests/` is a publication, and each of its `sets` a name."""

from functools import cache
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt

from oodlake.data_manifests.schema import Description, read_toml
from oodlake.data_manifests.text_files import read_list
from oodlake.errors import StudyError, suggest

MANIFESTS = Path(__file__).with_name("manifests")
LISTS = Path(__file__).with_name("lists")


class Download(Description):
    """A public file. `checksum` is `md5:...` or `sha256:...`, where a source gives one."""

    url: str
    checksum: str | None = None


class Manifest(Description):
    """All that is known of a data set but where it lies."""

    name: str
    #: The folder below the data root that downloads go to and the ready studies look in.
    home: str
    title: str
    layout: str
    source: str
    terms: str
    citation: str
    note: str = ""
    downloads: tuple[Download, ...] = ()
    #: The class folders: the file in `lists/` that names them, or how many there are.
    folders: str | NonNegativeInt | None = None
    #: Whether other folders may lie among them, and are left out.
    among_others: bool = False
    #: The file in `lists/` that names the classes which its labels number.
    label_names: str | None = None
    #: Keys of `Dataset`. `classes` names a file in `lists/`.
    keys: dict[str, Any]

    def defaults(self) -> dict[str, Any]:
        """The keys that a data set with this manifest starts from."""
        # The published figures come from loaders that ignore a photograph's orientation tag.
        keys = {"exif": False, **self.keys}
        if "classes" in keys:
            keys["classes"] = tuple(read_list(LISTS / keys["classes"]))
        if "within" in keys:
            keys["within"] = tuple(f"{self.home}/{place}" for place in keys["within"])
        return keys


@cache
def manifests() -> dict[str, Manifest]:
    """Every manifest by name. A set inherits what the top of its file says."""
    found = {}
    for file in sorted(MANIFESTS.glob("*.toml")):
        shared = read_toml(file)
        for name, own in shared.pop("sets").items():
            table = {**shared, **own, "name": name, "home": file.stem}
            keys = {key: table.pop(key) for key in list(table) if key not in Manifest.model_fields}
            found[name] = Manifest.parse({**table, "keys": keys}, str(file))
    return found


def manifest(name: str) -> Manifest:
    """The manifest of that name."""
    if name not in manifests():
        raise StudyError(
            f"there is no manifest {name!r}. {suggest(name, manifests())} "
            "`oodlake datasets` lists them."
        )
    return manifests()[name]
