"""Stores the outputs of a module that is already in memory, on torch Datasets or DataLoaders."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import data

from oodlake.errors import DatasetError, StoreError, some_of
from oodlake.extract.digests import unwrapped, weights_digest
from oodlake.extract.network import blaming
from oodlake.extract.pipeline import overlapped
from oodlake.extract.program import Program
from oodlake.extract.runners import open_runner
from oodlake.extract.tapping import device_of, replicate
from oodlake.models import HeadKind, Model
from oodlake.store import Store

_LOADER_ROWS = 64
_INPUT_KEYS, _LABEL_KEYS = ("pixel_values", "image", "img", "x"), ("labels", "label", "target", "y")


def add_module(
    store: Store | str | os.PathLike[str],
    name: str,
    module: nn.Module,
    datasets: Mapping[str, Any],
    *,
    head: HeadKind = "plain",
    class_names: Sequence[str] | None = None,
    layers: Sequence[str] = (),
    precision: str = "float32",
    replace: bool = False,
) -> None:
    """Runs `module`, on its own device, over each Dataset or DataLoader, and stores the outputs.

    An item is a preprocessed tensor, an (input, label) pair, or a dict with such keys as `image`
    and `label`. The module is left as it was found. `replace` overwrites sets of the same names.
    """
    store = store if isinstance(store, Store) else Store(store)
    model = Model.parse({"name": name, "layers": layers, "precision": precision}, "add_module")
    program = None
    with ExitStack() as stack:
        stack.enter_context(evaluating(module))
        for set_name, dataset in datasets.items():
            loader = _in_order(dataset)
            batches = (_split(batch, set_name) for batch in loader)
            if (first := next(batches, None)) is None:
                raise DatasetError(f"Data set {set_name!r} is empty.")
            if program is None:
                with blaming(name):
                    program = Program(runnable(module), model, head, probe_from(first[0]), None)
                stack.callback(program.tapped.unhook)
                digest = weights_digest(module)
                if replace:
                    _drop_outputs_of_other_weights(store, name, digest, set(datasets))
                store.add_model(
                    name,
                    head=head,
                    weight=program.weight,
                    bias=program.bias,
                    class_names=class_names,
                    digest=digest,
                    replace=replace,
                )
            folders = _folder_names(loader, program, class_names)
            with closing(_outputs(program, chain([first], batches), folders)) as outputs:
                store.add_batches(name, set_name, outputs, replace=replace)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode for a while. Afterwards each sub-module is in its own mode again."""
    modes = [(part, part.training) for part in module.modules()]
    try:
        module.eval()
        yield
    finally:
        module.train(modes[0][1])  # an override of `train` may have to undo what `eval` did
        for part, training in modes:
            part.training = training


def runnable(module: nn.Module) -> nn.Module:
    """The module; or a copy, if it has to be brought to float32 or to a device that we know."""
    module = unwrapped(module)
    if device_of(module).type not in ("cpu", "cuda"):
        module = replicate(module).cpu()
    if any(p.is_floating_point() and p.dtype != torch.float32 for p in module.parameters()):
        module = replicate(module).float()
    return module


def as_inputs(batch: Tensor) -> Tensor:
    return batch.detach().float() if batch.is_floating_point() else batch


def probe_from(inputs: Tensor) -> Tensor:
    """Two unlike inputs, even from a batch of one."""
    return torch.stack([inputs[0], inputs[-1].flip(-1)])


def _drop_outputs_of_other_weights(store: Store, name: str, digest: str, sets: set[str]) -> None:
    folder = store.layout.import_folder(name)
    if not folder.children() or store.layout.imported_model(folder).weights_digest == digest:
        return
    if others := sorted(set(store.layout.imported_sets(name)) - sets):
        raise StoreError(
            f"Model {name!r} has outputs of other weights on {some_of(others)}. Pass those sets "
            "too, or use another name."
        )
    store.remove_model(name)


def _in_order(dataset: Any) -> Iterable[Any]:
    """A loader that neither shuffles nor drops rows, so that every model gets the same ones."""
    generator = torch.Generator()  # a loader draws a seed, and the user's stream is not ours to use
    if not isinstance(dataset, data.DataLoader):
        if isinstance(dataset, data.Dataset) or hasattr(dataset, "__getitem__"):
            return data.DataLoader(dataset, _LOADER_ROWS, collate_fn=_collated, generator=generator)
        return dataset  # any other iterable of batches
    if dataset.batch_size is None or type(dataset) is not data.DataLoader:
        return dataset
    sampler: Any = dataset.sampler
    if isinstance(sampler, data.SubsetRandomSampler):
        sampler = sorted(sampler.indices)
    elif isinstance(sampler, data.RandomSampler | data.WeightedRandomSampler) or isinstance(
        dataset.dataset, data.IterableDataset
    ):
        sampler = None
    kept = ("num_workers", "collate_fn", "worker_init_fn", "multiprocessing_context", "timeout")
    options = {key: getattr(dataset, key) for key in kept}
    return data.DataLoader(
        dataset.dataset, dataset.batch_size, sampler=sampler, generator=generator, **options
    )


def _collated(items: list[Any]) -> Any:
    try:
        return data.default_collate(items)
    except (TypeError, RuntimeError) as error:
        raise DatasetError(
            "A Dataset must give tensors of one size. Give it the model's evaluation transform, "
            f"with a resize and ToTensor. ({error})"
        ) from error


def _split(batch: Any, name: str) -> tuple[Tensor, Any]:
    inputs, labels = batch, None
    if isinstance(batch, Mapping):
        inputs, labels = (
            next((batch[key] for key in keys if key in batch), None)
            for keys in (_INPUT_KEYS, _LABEL_KEYS)
        )
    elif isinstance(batch, tuple | list):
        inputs, labels = (*batch, None)[:2]
    if not isinstance(inputs, Tensor):
        raise DatasetError(
            f"Data set {name!r} must give tensors, (tensor, label) pairs, or dicts with the keys "
            "'image' and 'label'."
        )
    return as_inputs(inputs), labels


def _folder_names(loader: Any, program: Program, class_names: object) -> np.ndarray | None:
    """An ImageFolder's folders, where its numbering by their sort order may not be the model's."""
    dataset = getattr(loader, "dataset", None)
    while isinstance(dataset, data.Subset):
        dataset = dataset.dataset
    if not hasattr(dataset, "find_classes") or getattr(dataset, "target_transform", None):
        return None
    numbers = getattr(dataset, "wnid_to_idx", None) or dataset.class_to_idx  # type: ignore[union-attr]
    folders = sorted(numbers)
    if [numbers[folder] for folder in folders] != list(range(len(folders))):
        return None  # the user chose the numbers
    n_classes = program.widths["logits"] - (program.head != "plain")
    return None if class_names is None and len(folders) == n_classes else np.array(folders)


def _outputs(
    program: Program, batches: Iterable[tuple[Tensor, Any]], folders: np.ndarray | None
) -> Any:
    def pieces() -> Iterator[tuple[Tensor, Any]]:
        for inputs, labels in batches:
            if labels is not None and folders is not None:
                labels = folders[np.asarray(labels)]
            size = runner.batch_size(program, tuple(inputs.shape[1:]))
            for rows in (slice(start, start + size) for start in range(0, len(inputs), size)):
                # Copies, since a loader may fill the same buffer again while these wait.
                own = None if labels is None else copy.deepcopy(labels[rows])
                yield runner.empty(inputs[rows].shape, inputs.dtype).copy_(inputs[rows]), own

    def run(piece: tuple[Tensor, Any]) -> dict[str, Any]:
        with blaming(program.model.name), runner.lane() as device:
            arrays = runner.run(program, piece[0], device)
        layers = {layer: arrays.pop(f"layer.{layer}") for layer in program.model.layers}
        return {**arrays, "layers": layers, "labels": piece[1]}

    with closing(open_runner(str(program.home), [program])) as runner:
        yield from overlapped(run, pieces(), runner.lanes)
