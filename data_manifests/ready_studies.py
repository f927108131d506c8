"""The study files that come with oodlake."""

import json
import re
from pathlib import Path

from oodlake.data_manifests.catalogue import LISTS
from oodlake.data_manifests.locations import locate
from oodlake.data_manifests.schema import resolve_path
from oodlake.errors import StudyError, suggest

STUDIES = Path(__file__).with_name("studies")
DATA_ROOT = "${OODLAKE_DATA}"
_LIST = re.compile(r"\.\./lists/(\w+)\.txt")


def study_names() -> list[str]:
    """The names that `write_study` takes."""
    return sorted(file.stem for file in STUDIES.glob("*.toml"))


def write_study(name: str, file: Path, data_root: str | None = None) -> list[Path]:
    """Writes a study and, beside it, the class lists that it names. Nothing is overwritten."""
    if name not in study_names():
        raise StudyError(f"There is no ready study {name!r}. {suggest(name, study_names())}")
    text = (STUDIES / f"{name}.toml").read_text(encoding="utf-8")
    contents = {
        file.parent / f"{stem}_classes.txt": (LISTS / f"{stem}.txt").read_bytes()
        for stem in _LIST.findall(text)
    }
    text = _LIST.sub(r"\1_classes.txt", text)
    if data_root is not None:
        if DATA_ROOT not in text:
            raise StudyError(f"The study {name!r} has no data root. Leave out --data.")
        try:
            root = resolve_path(data_root, Path.cwd()).rstrip("/")
        except ValueError as error:
            raise StudyError(f"In --data, {error}.") from None
        text = text.replace(DATA_ROOT, json.dumps(root, ensure_ascii=False)[1:-1])
    contents[file] = text.encode()
    clashes = [
        path
        for path, content in reversed(contents.items())
        if path.exists() and (path == file or not path.is_file() or path.read_bytes() != content)
    ]
    for path, content in contents.items():
        if clashes or not locate(path).create(content):
            raise StudyError(
                f"{(clashes or [path])[0]} exists, and is left as it is. Move it, or give another "
                "place with --to."
            )
    return list(reversed(contents))
