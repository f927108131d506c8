"""The results folder: three Parquet files and results.json. docs/formats.md has the format."""

import json
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING

import polars as pl

from oodlake.data_manifests.locations import DiskLocation, Location, locate
from oodlake.errors import ResultsError
from oodlake.results.results import Results, Where
from oodlake.results.scored import GROUP, IN_SCORES, METRICS, Block, ScoredSet
from oodlake.run_info import RunInfo

if TYPE_CHECKING:
    import numpy as np

FORMAT = 1
#: The key, in each Parquet file's metadata, of the token that all files of one save share.
_RUN = "oodlake.run"
_AGAIN = "Write the results again with `oodlake evaluate STUDY`."


def write_folder(results: Results, folder: Location) -> None:
    """Each file is replaced at once, and the token tells if a crash came between two of them."""
    run = uuid.uuid4().hex
    tables = {"scores": results.scores, "images": results.images, "metrics": results.metrics.lazy()}
    for name, table in tables.items():
        file = folder / f"{name}.parquet"
        try:
            file.write_with(partial(table.sink_parquet, compression="lz4", metadata={_RUN: run}))
        except pl.exceptions.PolarsError as error:  # how polars reports a full disk
            raise ResultsError(f"Cannot write {file}: {error}") from None
    record = {
        "format": FORMAT,
        "run": run,
        "info": asdict(results.info),
        "blocks": [block._asdict() for block in results.blocks],
    }
    (folder / "results.json").write(json.dumps(record, indent=1).encode())


def load_results(where: Where | Results) -> Results:
    """Opens a results folder, unless it is open already. Scores are read only when asked for."""
    if isinstance(where, Results):
        return where
    folder = locate(where)
    file = folder / "results.json"
    if file.stat() is None:
        raise ResultsError(
            f"{folder} holds no results: it lacks results.json. Name the folder that "
            "`oodlake run` wrote, by default results/<study's name> beside the study."
        )
    with _reading(file):
        record = json.loads(file.read())
        if record["format"] != FORMAT:
            raise ResultsError(
                f"{folder} has the results format {record['format']}, and this oodlake reads "
                f"{FORMAT}. Upgrade oodlake."
            )
        info = RunInfo.from_json(record["info"])
        source = InFolder(folder, record["run"], [Block(**block) for block in record["blocks"]])
    with _reading(folder / "metrics.parquet"):
        metrics = source.table("metrics").select(METRICS.names()).cast(METRICS).collect()
    return Results(metrics, info, source, folder)


class InFolder:
    """The scores of a saved run."""

    def __init__(self, folder: Location, run: str, blocks: list[Block]) -> None:
        self.blocks = blocks
        self._folder, self._run = folder, run
        self._tables: dict[str, pl.LazyFrame] = {}
        if isinstance(folder, DiskLocation):
            # Open files stay this run's when a later one replaces them. An absent one is no
            # error yet, since a gate or a table needs only the metrics.
            for name in ("scores", "images"):
                if (folder / f"{name}.parquet").stat():
                    self.table(name)

    def table(self, name: str) -> pl.LazyFrame:
        if name not in self._tables:
            file = self._folder / f"{name}.parquet"
            with _reading(file), file.open() as reader:
                content = reader if isinstance(file, DiskLocation) else reader.read()
                if pl.read_parquet_metadata(content).get(_RUN, self._run) != self._run:
                    raise ResultsError(
                        f"{file} is from another run than results.json: a save was cut short, or "
                        f"files were mixed. {_AGAIN}"
                    )
                reader.seek(0)
                self._tables[name] = pl.scan_parquet(content)
        return self._tables[name]

    def scores(self) -> pl.LazyFrame:
        return self.table("scores")

    def images(self) -> pl.LazyFrame:
        return self.table("images")

    def sets(self, model: str, detectors: Collection[str]) -> list[ScoredSet]:
        with _reading(self._folder / "images.parquet"):
            own = self.images().filter(pl.col("model") == model)
            images = own.select("dataset", "row", "category", "digest").collect()
        sets, start = [], 0
        for block in self.blocks:
            if block.model == model:
                with _reading(self._folder / "scores.parquet"):
                    rows, scores = self._read(block, start, detectors)
                details = images.filter(pl.col("dataset") == block.dataset).drop("dataset")
                rows = rows.join(details, on="row", how="left", maintain_order="left")
                sets.append(ScoredSet(model, block.dataset, block.classes, rows, scores))
            start += block.rows * len(block.detectors)
        return sets

    def _read(
        self, block: Block, start: int, detectors: Collection[str]
    ) -> "tuple[pl.DataFrame, dict[str, np.ndarray]]":
        """One read spans the wanted detectors, since each read goes through the file's footer."""
        n, places = block.rows, {name: block.detectors.index(name) for name in detectors}
        first, last = min(places.values(), default=0), max(places.values(), default=-1)
        rows = self.scores().slice(start, n).select(IN_SCORES.names()).cast({"group": GROUP})
        span = self.scores().slice(start + first * n, (last + 1 - first) * n).select("score")
        column = span.collect()["score"].to_numpy().reshape(last + 1 - first, n)
        return rows.collect(), {name: column[at - first].copy() for name, at in places.items()}


@contextmanager
def _reading(file: Location) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise ResultsError(f"{file} is missing. {_AGAIN}") from None
    except (pl.exceptions.PolarsError, ValueError, KeyError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise ResultsError(f"{file} is damaged ({cause}). {_AGAIN}") from None
