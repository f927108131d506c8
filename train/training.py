"""From a recipe to a checkpoint."""

import hashlib
import json
import math
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.console import Console
from rich.progress import Progress

from oodlake.data_manifests.description import Dataset, Role
from oodlake.errors import DatasetError, OodlakeError, TrainingError, suggest
from oodlake.extract.preprocessing import framing_of, override
from oodlake.train.batches import TrainingData, generator, torch_seed
from oodlake.train.classes import learn_classes
from oodlake.train.loop import Trainer
from oodlake.train.objectives import OBJECTIVES
from oodlake.train.recipe import Recipe, read_recipe
from oodlake.train.run_files import Identity, RunFiles
from oodlake.train.spool import Spool
from oodlake.train.start import Start, build_start

# Reading a loss makes the CPU wait for the GPU, so it is not done at every step.
_STEPS_BETWEEN_CHECKS = 20


def train(
    recipe: str | os.PathLike[str] | Mapping[str, Any],
    *,
    overwrite: bool = False,
    device: str | None = None,
    workers: int | None = None,
    quiet: bool = False,
    **overrides: Any,
) -> str:
    """Trains a recipe, or goes on where it stopped, and returns the checkpoint's path.

    `recipe` is a file or its table, and `overrides` replace its top-level keys. With `overwrite`,
    another run's files at `output` are replaced. `workers` processes prepare the batches; their
    number does not change the result.
    """
    if isinstance(recipe, Mapping):
        parsed, base = Recipe.parse({**recipe, **overrides}, "The recipe"), Path.cwd()
    else:
        parsed, base = read_recipe(recipe, **overrides), Path(recipe).expanduser().absolute().parent
    chosen = _device(device)
    console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, soft_wrap=True)
    gpus = [chosen] if chosen.type == "cuda" else []
    with torch.random.fork_rng(gpus), torch.enable_grad():
        _run(parsed, base, RunFiles(parsed.output, overwrite), chosen, workers, console)
    return parsed.output


def _run(
    recipe: Recipe,
    base: Path,
    files: RunFiles,
    device: torch.device,
    workers: int | None,
    console: Console,
) -> None:
    objective = OBJECTIVES[recipe.objective]
    spools = {"data": Spool(_as(recipe.data, "data", "fit"))}
    if objective.uses_outliers and recipe.outliers:
        spools["outliers"] = Spool(_as(recipe.outliers, "outliers", "semantic"))
    inliers = spools["data"]
    names, labels = None, np.zeros(len(inliers.images), np.int64)
    if objective.uses_labels:
        names, labels = learn_classes(
            recipe.model, inliers.dataset, inliers.images.listing["label"]
        )
    torch.default_generator.manual_seed(torch_seed(generator(recipe, "weights")))
    model = recipe.model.model_copy(update={"name": recipe.model.name or Path(recipe.output).stem})
    start = build_start(model, objective.head, names, base)

    # The images are read last: a refusal that can do without them is quick.
    identity = _identity(recipe, start, labels)
    if files.holds_output(identity) and files.holds_output(identity | _data_identity(spools)):
        console.print(f"{files.output} is already trained.")
        return
    state = files.saved_state(identity)
    data = _decode(recipe, start, spools, labels, console)
    identity |= _data_identity(spools)
    state = state and files.saved_state(identity)

    trainer = Trainer(recipe, start, data, device, _workers(workers, device))
    if state:
        trainer.restore(state)
        console.print(f"Resuming at step {trainer.step:,} of {trainer.total_steps:,}.")
    _fit(trainer, files, identity, console)
    files.finish(start, identity)
    console.print(f"Wrote {files.output}")


def _fit(trainer: Trainer, files: RunFiles, identity: Identity, console: Console) -> None:
    recipe, per_epoch = trainer.recipe, trainer.batches.steps_per_epoch
    saved_step, saved_time = trainer.step, time.monotonic()
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task(recipe.objective, total=trainer.total_steps, completed=trainer.step)
        while trainer.step < trainer.total_steps:
            total, first = torch.zeros((), device=trainer.device), trainer.step
            for loss in _steps(trainer):
                total += loss
                progress.advance(bar)
                overdue = time.monotonic() - saved_time >= recipe.save_every
                due = overdue or trainer.step % per_epoch == 0
                if not due and trainer.step % _STEPS_BETWEEN_CHECKS:
                    continue
                if not math.isfinite(total.item()) or (due and not trainer.is_sound()):
                    raise _diverged(trainer.step, saved_step, files)
                if due:
                    files.save(trainer.start, trainer.state(), identity)
                    saved_step, saved_time = trainer.step, time.monotonic()
            mean = total.item() / (trainer.step - first)
            console.print(f"epoch {trainer.step // per_epoch}/{recipe.epochs}  loss {mean:.4f}")


def _steps(trainer: Trainer) -> Iterator[torch.Tensor]:
    """One epoch's losses. A network's own errors, of any kind, become one message."""
    try:
        yield from trainer.epoch()
    except OodlakeError:
        raise
    except Exception as error:
        is_memory = isinstance(error, torch.OutOfMemoryError | MemoryError)
        remedy = "Lower `batch_size`." if is_memory else "Check the model and its `preprocess`."
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise TrainingError(f"Step {trainer.step + 1:,} failed with {cause}. {remedy}") from error


def _diverged(step: int, saved_step: int, files: RunFiles) -> TrainingError:
    kept = "No checkpoint was written."
    if saved_step:
        kept = f"The last good checkpoint, from step {saved_step:,}, is {files.last_good}."
    return TrainingError(
        f"The loss or the weights became NaN or infinite by step {step:,}. {kept} Lower "
        "`learning_rate` or add `warmup_epochs`, and train again with --overwrite."
    )


def _as(dataset: Dataset, name: str, role: Role) -> Dataset:
    return dataset.model_copy(update={"name": dataset.name or name, "role": role})


def _decode(
    recipe: Recipe, start: Start, spools: dict[str, Spool], labels: np.ndarray, console: Console
) -> TrainingData:
    # Not the system's temporary folder if it can be helped: that is often small, or in memory.
    beside = tempfile.gettempdir() if "://" in recipe.output else Path(recipe.output).parent
    pixels = {}
    for table, spool in spools.items():
        console.print(f"Decoding {len(spool.images):,} images of {spool.dataset.name!r}.")
        framing = framing_of(
            override(start.preprocess, spool.dataset.preprocess), start.shape[2] == 1
        )
        pixels[table] = spool.decode(framing, start.shape, Path(recipe.scratch or beside))
        if spool.unreadable:
            console.print(f"Left out {len(spool.unreadable):,} that cannot be read.")
    if len(pixels["data"]) < 2:
        raise DatasetError(f"Data set {spools['data'].dataset.name!r} has only one image.")
    readable = np.delete(labels, list(spools["data"].unreadable))
    return TrainingData(pixels["data"], readable, pixels.get("outliers"))


def _identity(recipe: Recipe, start: Start, labels: np.ndarray) -> Identity:
    """All but the images. Paths are left out, so that a run can move."""
    parts = {
        **recipe.settings(),
        "source": start.source,
        "args": start.args,
        "starting weights": start.origin["weights"],
        "model code": start.origin["code"],
        "preprocess": start.preprocess.model_dump(exclude_none=True),
        "class_names": hashlib.sha256(repr(start.class_names).encode()).hexdigest(),
        "labels": hashlib.sha256(labels.tobytes()).hexdigest(),
    }
    return json.loads(json.dumps(parts, default=str))


def _data_identity(spools: dict[str, Spool]) -> Identity:
    return {
        f"the images of [{table}]": {
            "digest": spool.digest(),
            **spool.dataset.model_dump(mode="json", include={"exif", "preprocess"}),
        }
        for table, spool in spools.items()
    }


def _device(name: str | None) -> torch.device:
    gpus = torch.cuda.device_count()
    known = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus))]
    if name is not None and name not in known:
        raise TrainingError(f"There is no device {name!r} here. {suggest(name, known)}")
    return torch.device(name or ("cuda" if gpus else "cpu"))


def _workers(asked: int | None, device: torch.device) -> int:
    """On a CPU the network needs every core itself."""
    if asked is not None and asked < 0:
        raise TrainingError(f"`workers` must be 0 or more, not {asked}.")
    if not hasattr(os, "fork"):
        return 0
    default = 0 if device.type == "cpu" else min(8, torch.get_num_threads())
    return default if asked is None else asked
