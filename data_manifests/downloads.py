"""Fetches the catalogue's public files, checks them and unpacks them."""

import logging
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from oodlake.data_manifests.catalogue import Download, Manifest
from oodlake.data_manifests.description import Dataset
from oodlake.data_manifests.formats import reading, tar_headers, tars, zips
from oodlake.data_manifests.formats.archives import Limits
from oodlake.data_manifests.images import open_images
from oodlake.data_manifests.locations import UNFINISHED, Location, locate
from oodlake.errors import DatasetError, needs_extra

with needs_extra("datasets", "Downloading"):
    import pooch


def download(known: Manifest, root: Path, tell: Callable[[str], None]) -> Path:
    """Puts a set in its folder below `root`, which it returns. No file there is ever replaced."""
    home = root.expanduser().absolute() / known.home
    for item in known.downloads:
        file = _fetch(item, home, tell)
        if file.name.endswith((".tar", ".tar.gz", ".zip")):
            _unpack(file, home)
    if "within" in known.keys:  # else the files hold many sets, as ImageNet-C's do
        open_images(Dataset(name=known.name, manifest=known.name, path=str(home)))
    return home


def _fetch(item: Download, home: Path, tell: Callable[[str], None]) -> Path:
    file = home / item.url.rpartition("/")[2]
    if file.exists():
        algorithm, _, digest = (item.checksum or "").partition(":")
        if digest and pooch.file_hash(str(file), algorithm) != digest:
            raise DatasetError(f"{file} is not the published file. Move it away, and try again.")
        return file
    tell(f"Downloading {item.url}")
    pooch.get_logger().setLevel(logging.WARNING)
    try:
        pooch.retrieve(item.url, item.checksum, file.name, home, progressbar=sys.stderr.isatty())
    except OSError as error:  # those of requests too
        raise DatasetError(
            f"Cannot download {item.url} ({error}). Try again, or put the file in {home} yourself."
        ) from error
    except ValueError as error:
        raise DatasetError(
            f"{item.url} does not have the published checksum, and was discarded. Try again; if "
            "it recurs, the file has changed at its source."
        ) from error
    if item.checksum is None:
        tell(f"No checksum is known for {file.name}, so only its layout and count are checked.")
    return file


def _unpack(archive: Path, home: Path) -> None:
    """Unpacks aside and then renames, so that a folder of the set is whole or absent."""
    file = locate(archive)
    with tempfile.TemporaryDirectory(prefix=UNFINISHED, dir=home) as scratch:
        for name, content, size in _members(file):
            if (home / name.partition("/")[0]).exists():
                continue
            target = Path(scratch, name)
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as output:
                while size:
                    with reading(file, "an archive"):
                        if not (piece := content.read(min(size, 1 << 20))):
                            raise EOFError("it ends early")
                    size -= output.write(piece)
        for top in Path(scratch).iterdir():
            shutil.move(top, home / top.name)


def _members(file: Location) -> Iterator[tuple[str, IO[bytes], int]]:
    with reading(file, "an archive"):
        if file.name.endswith(".zip"):
            with file.open() as raw, zipfile.ZipFile(raw) as archive:
                for name, member in zips.checked_members(archive, file):
                    yield name, archive.open(member), member.file_size
        else:
            with tar_headers.open_expanded(file) as stream:
                for name, _, size in tars.checked_members(stream, Limits(file)):
                    yield name, stream, size
