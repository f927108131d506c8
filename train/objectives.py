"""The objectives. A new one is an entry here and its name in `recipe.ObjectiveName`."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from oodlake.models import HeadKind
from oodlake.train import losses
from oodlake.train.recipe import ObjectiveName, Recipe

#: Takes the inliers' logits, their labels and the outliers' logits.
Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Objective:
    """The head that an objective trains, its loss, and what it does to the outliers first."""

    head: HeadKind
    loss: Callable[[Recipe], Loss]
    uses_outliers: bool = True
    mines: bool = False
    attacks: bool = False

    @property
    def uses_labels(self) -> bool:
        return self.head != "discriminator"


def _weight(recipe: Recipe) -> dict[str, float]:
    """Nothing where the recipe is silent, so that each loss keeps its own default."""
    return {} if recipe.outlier_weight is None else {"weight": recipe.outlier_weight}


def _plain(recipe: Recipe) -> Loss:
    return lambda z, y, out: losses.plain_loss(z, y)


def _weighted(loss: Callable[..., Tensor]) -> Callable[[Recipe], Loss]:
    return lambda recipe: lambda z, y, out: loss(z, y, out, **_weight(recipe))


def _discriminator(recipe: Recipe) -> Loss:
    return lambda z, y, out: losses.discriminator_loss(z, out, **_weight(recipe))


def _energy(recipe: Recipe) -> Loss:
    return lambda z, y, out: losses.energy_loss(
        z, y, out, margins=recipe.margins, **_weight(recipe)
    )


OBJECTIVES: dict[ObjectiveName, Objective] = {
    "plain": Objective("plain", _plain, uses_outliers=False),
    "oe": Objective("plain", _weighted(losses.oe_loss)),
    "background": Objective("background", _weighted(losses.background_loss)),
    "shared": Objective("shared", _weighted(losses.shared_loss)),
    "discriminator": Objective("discriminator", _discriminator),
    "energy": Objective("plain", _energy),
    "ntom": Objective("background", _weighted(losses.background_loss), mines=True),
    "atom": Objective("background", _weighted(losses.background_loss), mines=True, attacks=True),
}
