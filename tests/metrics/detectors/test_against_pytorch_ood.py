"""Each detector that pytorch-ood has, against it, on a ResNet's features of real photographs."""

import numpy as np
import pytest
import torch

from benchmarks.detector_peers import peers
from oodlake import create_detector

TOLERANCE = 1e-4  # of the largest score
# The peer decomposes in float32 and stops its Weibull fits early. The float64 twins agree with
# these detectors within 1e-5 on the same rows.
COARSE_PEER = {"vim": 1e-3, "relative_mahalanobis": 1e-3, "openmax": 1e-3}
NAMES = list(peers(np.ones((2, 2), np.float32), np.ones(2, np.float32), 1, 1))


@pytest.mark.parametrize("name", NAMES)
def test_scores_equal_the_peers(name, photos):
    weight, bias = photos.head.class_weight, photos.head.class_bias
    if name in ("gen", "grad_uncertainty"):  # the peer clamps probabilities near 0 and 1
        weight = weight / 8
    if name == "pnml":  # its float32 pseudo-inverse drops the faint directions of a wider matrix
        weight = weight[:, :64]

    def outputs(arrays):
        features = arrays["features"][:, : weight.shape[1]]
        return {"logits": features @ weight.T + bias, "features": features}

    fit = outputs(photos.fit) | {"labels": photos.fit["labels"]}
    test = outputs(photos.test)
    if name == "openmax":  # the peer skips the classes that its batch never predicts
        test = {key: np.concatenate([array, fit[key]]) for key, array in test.items()}
    ours = create_detector(name).fit(**fit, weight=weight, bias=bias)
    peer = peers(weight, bias, n_fit=len(fit["labels"]), dim=256)[name]
    theirs = peer.fit(**{key: torch.tensor(array) for key, array in fit.items()})
    if name == "temperature_scaling":  # its optimiser stops short of the optimum
        theirs.t.data.fill_(ours.state["temperature"][0])
    expected = peer.score(theirs, *map(torch.tensor, test.values()), batch=1000)
    error = np.abs(peer.as_theirs(ours.score(**test)) - expected).max() / np.abs(expected).max()
    assert error < COARSE_PEER.get(name, TOLERANCE)
