"""Small networks approach the Bayes optimum, and so the three objectives rank points alike."""

from functools import cache

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax
from scipy.stats import spearmanr
from torch import nn

import oodlake
from oodlake.metrics.bayes import HEADS, BayesOracle, GaussianMixture
from tests.train.test_losses import LOSSES, averaged_over_the_joint_batch, reversed_divergence

INLIERS = GaussianMixture([[-1.2, 0], [1.2, 0], [0, 1.8]], 0.6, weights=[2, 2, 1])
OUTLIERS = GaussianMixture([[0, -0.5]], 3.0)
ORACLE = BayesOracle(INLIERS, OUTLIERS)
POINTS = np.vstack([INLIERS.sample(1000, seed=10).points, OUTLIERS.sample(1000, seed=11).points])
STEPS = 500
#: The mean absolute error of s3 that a trained network stays under.
TOLERANCE = 0.015


@cache
def trained_logits(objective, loss):
    """A network's logits on POINTS, after training on fresh samples at each step."""
    columns, right_loss = LOSSES[objective]
    torch.manual_seed(columns + len(objective))
    network = nn.Sequential(
        nn.Linear(2, 32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, columns)
    ).double()
    optimizer = torch.optim.Adam(network.parameters(), 0.03)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for step in range(STEPS):
        points, labels = INLIERS.sample(192, seed=100 + 2 * step)
        outliers = OUTLIERS.sample(384, seed=101 + 2 * step).points
        z = network(torch.from_numpy(np.vstack([points, outliers])))
        optimizer.zero_grad()
        (loss or right_loss)(z[:192], torch.from_numpy(labels), z[192:], 1.0).backward()
        optimizer.step()
        schedule.step()
    return network(torch.from_numpy(POINTS)).detach().numpy()


def trained_s3(objective, loss=None):
    z = trained_logits(objective, loss)
    top = softmax(z[:, :3], axis=1).max(1)
    if objective == "oe":
        return top
    inside = expit(z[:, 3]) if objective == "shared" else 1 - softmax(z, axis=1)[:, 3]
    return inside * (top - 1 / 3) + 1 / 3


@pytest.mark.parametrize("objective", ["oe", "background", "shared"])
def test_networks_approach_the_optimum(objective):
    error = np.abs(trained_s3(objective) - ORACLE.s3(POINTS)).mean()
    assert error < TOLERANCE


@pytest.mark.parametrize("other", ["background", "shared"])
def test_the_msp_of_outlier_exposure_ranks_like_s3(other):
    agreement = spearmanr(trained_s3("oe"), trained_s3(other)).statistic
    assert agreement > 0.99
    # The bar means something: the exact s1, another good score, falls well short of it.
    assert spearmanr(trained_s3("oe"), ORACLE.s1(POINTS)).statistic < 0.95


def test_trained_models_have_little_regret_against_the_oracle_in_their_store(store):
    oodlake.add_oracle(store, ORACLE, {"test": POINTS[:1000], "seen": POINTS[1000:]})
    for objective in ("oe", "background", "shared"):
        store.add_model(objective, head=HEADS[objective])
        for name, z in zip(
            ("test", "seen"), np.split(trained_logits(objective, None), 2), strict=True
        ):
            store.add_outputs(objective, name, logits=z)
    results = oodlake.evaluate(store, id="test", semantic=["seen"], detectors=["msp", "s1", "s3"])

    def regret(model, detector, against):
        table = oodlake.regret(results, detector=against)
        return table.filter(model=model, detector=detector, dataset="seen", metric="auroc")[
            "regret"
        ].item()

    assert abs(regret("background", "s1", "s1")) < 0.01 and abs(regret("shared", "s1", "s1")) < 0.01
    assert abs(regret("oe", "msp", "s3")) < 0.01
    assert regret("shared", "msp", "s1") > 0.1


@pytest.mark.parametrize(
    ("objective", "wrong"),
    [("background", averaged_over_the_joint_batch), ("oe", reversed_divergence)],
)
def test_a_network_with_a_wrong_loss_misses(objective, wrong):
    assert np.abs(trained_s3(objective, wrong) - ORACLE.s3(POINTS)).mean() > TOLERANCE
