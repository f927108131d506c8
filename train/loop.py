"""The one training loop, and the state that lets it go on exactly where it stopped."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from oodlake.train.batches import Batches, TrainingData, generator, torch_seed
from oodlake.train.hard_outliers import mine, perturb
from oodlake.train.objectives import OBJECTIVES
from oodlake.train.recipe import Recipe
from oodlake.train.start import Start

_FINAL_RATE = 1e-6


def learning_rate(recipe: Recipe, epoch: float) -> float:
    """The rate after `epoch` epochs: a cosine, or a tenth of it at each milestone."""
    if recipe.milestones is not None:
        return recipe.learning_rate / 10 ** sum(epoch >= passed for passed in recipe.milestones)
    final = min(_FINAL_RATE, recipe.learning_rate)
    share = (1 + math.cos(math.pi * epoch / recipe.epochs)) / 2
    return final + (recipe.learning_rate - final) * share


class Trainer:
    """A network, its optimizer and its place in the schedule."""

    def __init__(
        self, recipe: Recipe, start: Start, data: TrainingData, device: torch.device, workers: int
    ) -> None:
        self.recipe, self.start, self.device, self.workers = recipe, start, device, workers
        self.objective = OBJECTIVES[recipe.objective]
        self.loss = self.objective.loss(recipe)
        self.batches = Batches(recipe, data)
        self.step, self.total_steps = 0, recipe.epochs * self.batches.steps_per_epoch
        self.network = start.module.to(device, memory_format=start.layout).train()  # type: ignore[call-overload]
        self.mean = torch.tensor(start.preprocess.mean, device=device).view(-1, 1, 1)
        self.std = torch.tensor(start.preprocess.std, device=device).view(-1, 1, 1)
        self.dtype = _dtype(recipe, device)
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)
        self.parameters = [p for p in self.network.parameters() if p.requires_grad]
        self.optimizer = _optimizer(recipe, self.parameters)

    def epoch(self) -> Iterator[Tensor]:
        """Takes the steps that are left of this epoch. Yields each loss, still on the device."""
        epoch, within = divmod(self.step, self.batches.steps_per_epoch)
        if self.objective.mines and within == 0:
            self._mine(epoch)
        steps = range(self.step, (epoch + 1) * self.batches.steps_per_epoch)
        for pixels, labels in self.batches.load(steps, self.workers, self.device.type == "cuda"):
            yield self._take_step(self._images(pixels), labels.to(self.device, non_blocking=True))

    def is_sound(self) -> bool:
        """Whether the weights and some logits are finite, which the last loss cannot show."""
        with self._evaluating(), torch.no_grad():
            pixels = torch.tensor(self.batches.data.inliers[:2])
            tensors = [self._logits(self._images(pixels)), *self.network.state_dict().values()]
        return bool(torch.stack([tensor.isfinite().all() for tensor in tensors]).all())

    def state(self) -> dict[str, Tensor]:
        """All that the coming steps depend on, as named tensors."""
        state = {f"network.{name}": value for name, value in self.network.state_dict().items()}
        for index, slots in self.optimizer.state_dict()["state"].items():
            state |= {f"optimizer.{index}.{name}": value for name, value in slots.items()}
        for name, number in self.scaler.state_dict().items():
            state[f"scaler.{name}"] = torch.from_numpy(np.array(number))
        if self.batches.mined is not None:
            state["mined"] = torch.from_numpy(self.batches.mined)
        return {**state, "step": torch.tensor(self.step)}

    def restore(self, state: dict[str, Tensor]) -> None:
        """The inverse of `state`."""

        def part(prefix: str) -> dict[str, Tensor]:
            return {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}

        self.network.load_state_dict(part("network."))
        slots: dict[int, dict[str, Tensor]] = {}
        for key, value in part("optimizer.").items():
            index, name = key.split(".")
            parameter = self.parameters[int(index)]
            if value.shape == parameter.shape:  # other strides can round differently
                value = torch.empty_like(parameter).copy_(value)
            slots.setdefault(int(index), {})[name] = value
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": slots})
        if scaler := {name: value.item() for name, value in part("scaler.").items()}:
            self.scaler.load_state_dict(scaler)
        self.batches.mined = state["mined"].numpy() if "mined" in state else None
        self.step = int(state["step"])

    def _take_step(self, images: Tensor, labels: Tensor) -> Tensor:
        self._seed(torch_seed(generator(self.recipe, "network", self.step)))
        self._set_rate()
        n = len(labels)
        if self.objective.attacks:
            half = (n + len(images)) // 2
            with self._evaluating():
                images[half:] = perturb(self._logits, images[half:], self.recipe.attack)
        logits = self._logits(images)
        loss = self.loss(logits[:n], labels, logits[n:])
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.step += 1
        return loss.detach()

    def _mine(self, epoch: int) -> None:
        outliers = self.batches.data.outliers
        assert outliers is not None
        random = generator(self.recipe, "mining", epoch)
        self._seed(torch_seed(random))
        with self._evaluating():
            self.batches.mined = mine(
                lambda rows: self._logits(self._images(torch.from_numpy(outliers[rows]))),
                len(outliers),
                self.recipe.mining,
                self.batches.size + self.batches.outlier_size,
                random,
            )

    def _seed(self, seed: int) -> None:
        # torch.manual_seed would also queue a call for each kind of device that is absent.
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            with torch.cuda.device(self.device):
                torch.cuda.manual_seed(seed)

    def _set_rate(self) -> None:
        rate = learning_rate(self.recipe, self.step / self.batches.steps_per_epoch)
        warmup_steps = self.recipe.warmup_epochs * self.batches.steps_per_epoch
        if self.step + 1 < warmup_steps:
            rate *= (self.step + 1) / warmup_steps
        self.optimizer.param_groups[0]["lr"] = rate

    def _images(self, pixels: Tensor) -> Tensor:
        """From bytes of shape (n, height, width, c) to (n, c, height, width), from 0 to 1."""
        on_device = pixels.to(self.device, non_blocking=True).permute(0, 3, 1, 2)
        return on_device.contiguous(memory_format=self.start.layout).float().div_(255)

    def _logits(self, images: Tensor) -> Tensor:
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            output = self.network((images - self.mean).div_(self.std))
        return self.start.logits(output, len(images))

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        self.network.eval()
        yield
        self.network.train()


def _dtype(recipe: Recipe, device: torch.device) -> torch.dtype:
    if recipe.precision != "auto":
        return getattr(torch, recipe.precision)
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16


def _optimizer(recipe: Recipe, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    rate, momentum, decay = recipe.learning_rate, recipe.momentum, recipe.weight_decay
    if recipe.optimizer == "adamw":
        return torch.optim.AdamW(
            parameters, rate, betas=(momentum, 0.999), weight_decay=decay, foreach=True
        )
    return torch.optim.SGD(
        parameters, rate, momentum, weight_decay=decay, nesterov=momentum > 0, foreach=True
    )
