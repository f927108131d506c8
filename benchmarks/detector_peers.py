"""pytorch-ood's counterpart of each detector, and how its scores map to ours."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pytorch_ood import detector as po
from scipy.special import expit

Tensor = torch.Tensor


@dataclass(frozen=True)
class Peer:
    """`as_theirs` turns our scores into the peer's, once those are negated."""

    build: Callable[[], Any]
    reads: str  # logits, features, feature_maps, or input for a detector that runs the head itself
    as_theirs: Callable[[np.ndarray], np.ndarray] = lambda scores: scores

    def fit(self, logits: Tensor, features: Tensor, labels: Tensor) -> Any:
        detector = self.build()
        if getattr(detector, "requires_fit", False):
            getattr(detector, f"fit_{self.reads}")(self._input(logits, features), labels)
        return detector

    def score(self, detector: Any, logits: Tensor, features: Tensor, batch: int) -> np.ndarray:
        runs_head = self.reads == "input"
        predict = detector.predict if runs_head else getattr(detector, f"predict_{self.reads}")
        with torch.inference_mode(not runs_head):
            parts = [predict(part) for part in self._input(logits, features).split(batch)]
        return -torch.cat(parts).detach().numpy()

    def _input(self, logits: Tensor, features: Tensor) -> Tensor:
        maps = features[:, :, None, None]
        return {"logits": logits, "feature_maps": maps}.get(self.reads, features)


def peers(weight: np.ndarray, bias: np.ndarray, n_fit: int, dim: int) -> dict[str, Peer]:
    """By our names, with our default parameters. `dim` is that of vim."""
    classes, width = weight.shape
    w, b = torch.tensor(weight), torch.tensor(bias)
    head = torch.nn.Linear(width, classes)
    head.load_state_dict({"weight": w, "bias": b})
    on_maps = torch.nn.Sequential(torch.nn.Flatten(), head)
    top = min(100, classes)
    return {
        "msp": Peer(lambda: po.MaxSoftmax(None), "logits", expit),
        "max_logit": Peer(lambda: po.MaxLogit(None), "logits"),
        "energy": Peer(lambda: po.EnergyBased(None), "logits"),
        "entropy": Peer(lambda: po.Entropy(None), "logits"),
        "temperature_scaling": Peer(lambda: po.TemperatureScaling(None), "logits", expit),
        "gen": Peer(
            lambda: po.GEN(None, M=None if top == classes else top), "logits", lambda s: s / top
        ),
        "kl_matching": Peer(lambda: po.KLMatching(None), "logits"),
        "openmax": Peer(lambda: po.OpenMax(None), "logits", lambda s: -expit(-s)),
        "gradnorm": Peer(
            lambda: po.GradNorm(head, param_filter=lambda name: name == "weight"),
            "input",
            lambda s: s / classes,
        ),
        "grad_uncertainty": Peer(lambda: po.GradUncertainty(head), "input"),
        "vim": Peer(lambda: po.ViM(None, dim, w, b), "features"),
        "mahalanobis": Peer(lambda: po.Mahalanobis(None), "features", lambda s: s / (2 * n_fit)),
        "relative_mahalanobis": Peer(lambda: po.RMD(None), "features", lambda s: s / n_fit),
        "gmm": Peer(lambda: po.GMM(None), "features"),
        "knn": Peer(lambda: po.KNN(None), "features"),
        "nnguide": Peer(lambda: po.NNGuide(None, head), "features"),
        "mcm": Peer(lambda: po.MCM(None, w), "features", expit),
        "she": Peer(lambda: po.SHE(None, head), "features"),
        "fdbd": Peer(lambda: po.fDBD(None, head), "features"),
        "nci": Peer(lambda: po.NCI(None, head), "features"),
        "pnml": Peer(lambda: po.PNML(None, head), "features"),
        "react": Peer(lambda: po.ReAct(None, on_maps), "feature_maps"),
        "vra": Peer(lambda: po.VRA(None, on_maps), "feature_maps"),
        "ash_p": Peer(lambda: po.ASH(None, on_maps, "ash-p"), "feature_maps"),
        "ash_b": Peer(lambda: po.ASH(None, on_maps, "ash-b"), "feature_maps"),
        "ash_s": Peer(lambda: po.ASH(None, on_maps, "ash-s"), "feature_maps"),
        "scale": Peer(lambda: po.SCALE(None, on_maps), "feature_maps"),
        "lts": Peer(lambda: po.LTS(None, head), "features"),
        "dice": Peer(lambda: po.DICE(None, w, b, 0.9), "features"),
    }
