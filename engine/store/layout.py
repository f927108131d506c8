"""Where things lie in a store, and the records that name them. docs/formats.md has the format."""

import io
import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from oodlake.data_manifests.locations import Location
from oodlake.errors import DamagedError, StoreError
from oodlake.store import files
from oodlake.store.cache import Cache
from oodlake.store.imports import Commit, ImportLog
from oodlake.store.pools import Pool
from oodlake.store.records import ModelRecord, StudyRecord

FORMAT_VERSION = 1
LOST = ".lost"
#: Only names that end like this are the store's own, so `gc` leaves a user's files alone.
OWN_NAME = re.compile(r"(.*-)?[0-9a-f]{32}(\.\w+)?")


class Layout:
    def __init__(self, root: Location) -> None:
        self.root = root
        self.cache = Cache(root / "cache")
        self._format = root / "format.json"
        self._refuse_other_formats()

    def _refuse_other_formats(self) -> None:
        if self.root.stat() is not None:
            raise StoreError(f"{self.root} is a file, and a store is a folder.")
        if self._format.stat() is None:
            return
        try:
            version = json.loads(self._format.read())["oodlake_store"]
        except (ValueError, KeyError, TypeError):
            raise StoreError(
                f"{self._format} is damaged or not oodlake's. If this is a store, delete that file."
            ) from None
        if version != FORMAT_VERSION:
            raise StoreError(
                f"{self._format} says format version {version}, and this oodlake reads version "
                f"{FORMAT_VERSION}. Upgrade oodlake."
            )

    def mark(self) -> None:
        """Records the format version. Every writer starts here."""
        if self._format.stat() is None:
            self._format.write(json.dumps({"oodlake_store": FORMAT_VERSION}).encode())

    def require(self) -> None:
        if not (self._format.stat() or self.study_files() or self.import_folders()):
            raise StoreError(f"There is no store at {self.root}. Extract or import outputs first.")

    def own(self, folder: Location) -> list[Location]:
        return [folder / name for name in folder.children() if OWN_NAME.fullmatch(name)]

    # Blobs: the weights of heads, and listings of images.

    def blob(self, name: str) -> Location:
        return self.root / f"blobs/{name}"

    def put_array(self, array: np.ndarray | None) -> str | None:
        if array is None:
            return None
        return files.put_blob(self.root / "blobs", b"".join(files.npy_parts(array)), ".npy")

    def array(self, name: str | None) -> np.ndarray | None:
        return None if name is None else files.npy_view(files.view_blob(self.blob(name)))

    def put_listing(self, listing: pl.DataFrame) -> str:
        listing.write_ipc(content := io.BytesIO(), compression="lz4")
        return files.put_blob(self.root / "blobs", content.getvalue(), ".arrow")

    def listing(self, name: str) -> pl.DataFrame:
        return pl.read_ipc(bytes(files.view_blob(self.blob(name))))

    # Extracted outputs, and the studies that use them.

    def pool(self, model: ModelRecord, view: Mapping[str, Any]) -> Pool:
        return Pool(self.root / f"outputs/{files.fingerprint(model.key, view)}")

    def pools(self) -> list[Pool]:
        return [Pool(folder) for folder in self.own(self.root / "outputs")]

    def study_file(self, study: StudyRecord) -> Location:
        key = f"{files.fingerprint(study.path)}-{files.fingerprint(study.variables)}"
        return self.root / f"studies/{key}.json"

    def study_files(self, suffix: str = ".json", path: str | None = None) -> list[Location]:
        """Of every study, or of the study file at `path`."""
        start = "" if path is None else files.fingerprint(path)
        found = self.own(self.root / "studies")
        return [
            file for file in found if file.name.startswith(start) and file.name.endswith(suffix)
        ]

    def drop(self, damaged: Location) -> None:
        """Deletes something. A study's record leaves a mark, lest `gc` take its outputs next."""
        if damaged.parent == self.root / "studies":
            _lost_mark(damaged).write(b"")
        damaged.delete()

    def studies(self, skip_damaged: bool = False) -> list[StudyRecord]:
        studies = []
        for file in self.study_files():
            try:
                studies.append(StudyRecord.from_json(files.read_record(file)))
            except DamagedError:
                if not skip_damaged:
                    raise
        return studies

    def put_study(self, study: StudyRecord) -> None:
        self.study_file(study).write(files.encode_record(study.to_json()))
        _lost_mark(self.study_file(study)).delete()

    # Imported outputs.

    def import_folder(self, model: str) -> Location:
        return self.root / f"imports/{_folder_name(model)}"

    def import_folders(self) -> list[Location]:
        folders = self.own(self.root / "imports")
        return [folder for folder in folders if folder.children()]

    def imported_model(self, folder: Location) -> ModelRecord:
        return ModelRecord(**files.read_record(folder / "model.json"))

    def imported_models(self) -> dict[str, ModelRecord]:
        return {m.name: m for m in map(self.imported_model, self.import_folders())}

    def import_log(self, model: str, dataset: str) -> ImportLog:
        return ImportLog(self.import_folder(model) / _folder_name(dataset))

    def import_logs(self, folder: Location) -> list[ImportLog]:
        return [ImportLog(log) for log in self.own(folder)]

    def imported_sets(self, model: str) -> dict[str, Commit]:
        commits = (log.last() for log in self.import_logs(self.import_folder(model)))
        return {commit["dataset"]: commit for commit in commits if commit}


def _lost_mark(study_file: Location) -> Location:
    return study_file.parent / study_file.name.replace(".json", LOST)


def _folder_name(name: str) -> str:
    """Readable, yet safe and distinct on any file system, whatever the name holds."""
    return f"{re.sub(r'[^A-Za-z0-9]+', '_', name)[:40]}-{files.fingerprint(name)}"
