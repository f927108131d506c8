"""Each loss is least at its closed form on a finite table, and plausible wrong ones are not."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import logsumexp
from torch.nn.functional import cross_entropy

from oodlake.errors import ArrayError
from oodlake.metrics.bayes import BayesOracle, FiniteTable
from oodlake.train import (
    background_loss,
    discriminator_loss,
    energy_loss,
    oe_loss,
    plain_loss,
    shared_loss,
)

INLIERS = np.array([[42, 12, 6], [1, 3, 9], [2, 2, 2], [5, 15, 1]])
OUTLIERS = np.array([20, 2, 25, 3])
POINTS = np.arange(4)
TOLERANCE = 1e-5
LOSSES = {
    "plain": (3, lambda z, y, out, weight: plain_loss(z, y)),
    "oe": (3, oe_loss),
    "background": (4, background_loss),
    "shared": (4, shared_loss),
    "discriminator": (1, lambda z, y, out, weight: discriminator_loss(z, out, weight)),
}


def predictions(logits, objective):
    logits = torch.as_tensor(logits)
    if objective in ("shared", "discriminator"):
        return torch.cat([logits[:, :-1].softmax(1), logits[:, -1:].sigmoid()], 1).numpy()
    return logits.softmax(1).numpy()


def minimiser(loss, columns, weight):
    """Free logits for each point. Each cell is in the batch as often as its count says."""
    points, labels = np.divmod(np.repeat(np.arange(INLIERS.size), INLIERS.ravel()), 3)
    outliers = np.repeat(POINTS, OUTLIERS)

    def value_and_gradient(flat):
        logits = torch.tensor(flat.reshape(4, columns), requires_grad=True)
        value = loss(logits[points], torch.tensor(labels), logits[outliers], weight)
        value.backward()
        return value.item(), logits.grad.numpy().ravel()

    best = minimize(value_and_gradient, np.zeros(4 * columns), jac=True, tol=1e-8)
    return best.x.reshape(4, columns)


def distance_from_optimum(loss, objective, weight):
    found = minimiser(loss, LOSSES[objective][0], weight)
    optimum = BayesOracle(FiniteTable(INLIERS), FiniteTable(OUTLIERS), weight).logits(
        POINTS, objective
    )
    return np.abs(predictions(found, objective) - predictions(optimum, objective)).max()


@pytest.mark.parametrize("weight", [0.1, 0.5, 1.0, 4.0])
@pytest.mark.parametrize("objective", LOSSES)
def test_each_loss_is_least_at_its_closed_form(objective, weight):
    assert distance_from_optimum(LOSSES[objective][1], objective, weight) < TOLERANCE


def averaged_over_the_joint_batch(z, y, out, weight):
    return cross_entropy(torch.cat([z, out]), torch.cat([y, torch.full((len(out),), 3)]))


def summed_over_classes(z, y, out, weight):
    return cross_entropy(z, y) - weight * out.log_softmax(1).sum(1).mean()


def reversed_divergence(z, y, out, weight):
    return cross_entropy(z, y) + weight * (out.softmax(1) * out.log_softmax(1)).sum(1).mean()


@pytest.mark.parametrize(
    ("objective", "wrong"),
    [
        ("background", averaged_over_the_joint_batch),
        ("oe", summed_over_classes),
        ("oe", reversed_divergence),
        ("shared", background_loss),
        ("shared", lambda z, y, out, weight: shared_loss(z, y, out, 1.05 * weight)),
    ],
)
def test_a_wrong_loss_misses_by_a_hundred_tolerances(objective, wrong):
    assert distance_from_optimum(wrong, objective, 1.0) > 100 * TOLERANCE


def test_p3_outlier_exposure_is_least_at_theorem_1():
    found = predictions(minimiser(oe_loss, 3, 1.0), "oe")
    assert_allclose(found[0], [0.5533, 0.2533, 0.1933], atol=5e-5)


def test_energy_loss_follows_its_formula():
    random = np.random.default_rng(0)
    z, out, y = (
        random.normal(5, 4, (9, 4)),
        random.normal(0, 4, (20, 4)),
        random.integers(4, size=9),
    )
    hinges = [
        np.mean([max(-logsumexp(row) + 9, 0) ** 2 for row in z]),
        np.mean([max(-4 + logsumexp(row), 0) ** 2 for row in out]),
    ]
    assert min(hinges) > 0.1
    expected = np.mean(logsumexp(z, axis=1) - z[range(9), y]) + 0.3 * sum(hinges)
    found = energy_loss(torch.tensor(z), torch.tensor(y), torch.tensor(out), 0.3, (-9, -4))
    assert found.item() == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("loss", [oe_loss, background_loss, shared_loss, energy_loss])
def test_extreme_logits_are_fine_and_bad_batches_are_refused(loss):
    z = torch.tensor([[1e4, -1e4, -1e4], [-1e4, 0, 1e4]], requires_grad=True)
    labels = torch.tensor([1, 0])
    value = loss(z, labels, -z)
    value.backward()
    assert value.isfinite() and z.grad.isfinite().all()
    with pytest.raises(ArrayError, match="outlier rows"):
        loss(z, labels, z[:0])
    with pytest.raises(ArrayError, match="equal columns"):
        loss(z, labels, z[:, :2])
