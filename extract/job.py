"""Runs a study's networks over the images that the store lacks, here or on a cluster."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from oodlake.cluster import Cluster
from oodlake.data_manifests.digests import image_digest
from oodlake.data_manifests.images import ImageSet, open_images
from oodlake.errors import DatasetError, ModelError, UnreadableImageError
from oodlake.evaluation.sources import unreadable_error
from oodlake.extract.planning import Plan, Work, load_networks, plan
from oodlake.extract.writing import ShardWriter
from oodlake.store.files import fingerprint
from oodlake.study import Study

if TYPE_CHECKING:
    from oodlake.extract import Item, Network

#: The most images in a cluster's task, which is the most that the loss of a worker repeats.
TASK_IMAGES = 4096
Failures = list[tuple[str, str]]


@dataclass(frozen=True)
class Hardware:
    """Where the networks run and how many workers decode. By default both are found out."""

    device: str | None = None
    workers: int | None = None


def extract(
    study: Study,
    share: tuple[int, int] = (0, 1),
    hardware: Hardware | None = None,
    cluster: Cluster | None = None,
) -> Plan:
    """Extracts share I of N of a study, and returns the plan that it carried out."""
    todo, hardware = plan(study, share), hardware or Hardware()
    if not todo.work:
        return todo
    failures: dict[str, Failures] = {}
    with _progress_bar(todo.n_passes) as bar:
        if cluster is None:
            for work in todo.work:
                name = work.dataset.name
                bar.set_description(name, refresh=False)
                failures[name] = run_work(
                    todo.networks, todo.images[name], work, hardware, bar.update
                )
        else:
            size = min(TASK_IMAGES, sum(map(len, todo.work)) // (4 * cluster.n_workers()) + 1)
            pieces = [piece for work in todo.work for piece in work.pieces(size)]
            job = _ClusterJob(study, _identities(todo.networks), hardware, cluster.name)
            for piece, failed in zip(pieces, cluster.map(job, pieces), strict=True):
                failures.setdefault(piece.dataset.name, []).extend(failed)
                bar.update(int(piece.wanted.sum()))
    fatal = {n: f for n, f in failures.items() if f and not study.datasets[n].skip_unreadable}
    if fatal:
        raise unreadable_error(fatal)
    if n_skipped := sum(map(len, failures.values())):
        print(f"Skipped {n_skipped:,} unreadable image(s).", file=sys.stderr)
    return todo


def run_work(
    networks: Sequence["Network"],
    images: ImageSet,
    work: Work,
    hardware: Hardware,
    advance: Callable[[int], object] = int,
) -> Failures:
    """Decodes, runs and commits some images. Returns the keys and reasons of unreadable ones."""
    from oodlake.extract import Batch, forward

    dataset, unreadable = work.dataset, dict[int, str]()
    with ExitStack() as stack:
        thread = stack.enter_context(ThreadPoolExecutor(1))
        writers = [
            ShardWriter(network, pool, work.rows, dataset.name, thread)
            for network, pool in zip(networks, work.pools, strict=True)
        ]
        for writer in writers:
            stack.callback(writer.close)  # on Ctrl-C or an error too, what was computed is kept
        results = forward(
            networks,
            _items(images, work, unreadable),
            geometry=dataset.preprocess,
            exif=dataset.exif,
            device=hardware.device,
            workers=hardware.workers,
        )
        for result in stack.enter_context(closing(results)):
            if isinstance(result, Batch):
                writers[result.network].add(result)
                advance(len(result.rows))
            else:
                unreadable[result.row] = result.reason
    for position, reason in unreadable.items():
        advance(int(work.wanted[position].sum()))
        for pool in work.pools:
            pool.add_unreadable(work.rows["digest"][position], reason)
    return [(work.rows["key"][position], why) for position, why in sorted(unreadable.items())]


def _items(images: ImageSet, work: Work, unreadable: dict[int, str]) -> Iterator["Item"]:
    from oodlake.extract import Item

    found = images.read(work.rows["row"].to_numpy())
    for position, (image, digest) in enumerate(zip(found, work.rows["digest"], strict=True)):
        if isinstance(image, UnreadableImageError):
            unreadable[position] = str(image)
        elif image_digest(image) != digest:
            raise DatasetError(
                f"{work.rows['key'][position]} of {work.dataset.name!r} changed after the set was "
                "listed. Run the command again."
            )
        else:
            yield Item(position, image, tuple(work.wanted[position].nonzero()[0].tolist()))


def _identities(networks: Sequence["Network"]) -> str:
    return fingerprint([network.identity for network in networks])


@dataclass(frozen=True)
class _ClusterJob:
    """Runs pieces of work on a Dask worker, which builds the networks and lists the sets once."""

    study: Study
    identities: str
    hardware: Hardware
    run: str

    def __call__(self, work: Work) -> Failures:
        with _worker_lock:  # one forward pass already uses all of a worker's cores and GPUs
            if _worker_state.get("run") != self.run:
                _worker_state.clear()
                _worker_state.update(networks=load_networks(self.study), sets={}, run=self.run)
            networks, sets = _worker_state["networks"], _worker_state["sets"]
            if _identities(networks) != self.identities:
                raise ModelError(
                    "A worker built other networks than this machine did. Give every machine the "
                    "same weights, code and package versions."
                )
            if work.dataset.name not in sets:
                sets[work.dataset.name] = open_images(work.dataset)
            return run_work(networks, sets[work.dataset.name], work, self.hardware)


_worker_lock = threading.Lock()
_worker_state: dict[str, Any] = {}


def _progress_bar(total: int) -> Any:
    from tqdm import tqdm

    interval = 0.2 if sys.stderr.isatty() else 30  # a batch job's log should stay short
    return tqdm(total=total, unit=" images", mininterval=interval, maxinterval=60, smoothing=0.05)
