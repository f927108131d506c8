"""Trains four small classifiers and judges their detectors: `python examples/demo.py [FOLDER]`.

Nothing is downloaded. The folder gets the data sets, the recipes and the study as ordinary files,
and all the rest is done by the commands that are printed. Files that exist are left as they are.
"""

import argparse
import io
import os
import shlex
from pathlib import Path

import numpy as np
import torch
from demo_images import data_sets

from oodlake.cli import main as oodlake_main
from oodlake.data_manifests.locations import locate

OBJECTIVES = {
    "plain": "Cross-entropy on the digits alone.",
    "oe": "Outlier exposure: outliers are pulled to the uniform prediction.",
    "background": "Outliers are a seventh class.",
    "shared": "A seventh output tells digits from outliers, apart from the six classes.",
}

RECIPE = """\
# {summary}
# `oodlake train {objective}.toml` trains it.
objective = "{objective}"
output = "models/{objective}.safetensors"
epochs = 12
learning_rate = 0.05
batch_size = 64
augment = {{ pad = 2 }}
seed = 0

[model]
source = "python:network:small_cnn"  # in network.py; or a timm model, as "timm:resnet18.a1_in1k"
preprocess = {{ crop = 28, mean = 0.15, std = 0.3 }}

[data]
path = "data/train.npz"  # or a folder with a subfolder for each class
"""

OUTLIERS = """
[outliers]
path = "data/outliers.npz"  # patches of four photographs, and their outlines
"""

MODEL = """\
[models.{name}]
checkpoint = "models/{name}.safetensors"
source = "python:network:small_cnn"  # needed only because the network is our own code
"""

SETTINGS = """\
# `oodlake run study.toml` runs it. A detector is skipped for a model that it cannot serve.
detectors = ["msp", "max_logit", "energy", "gradnorm", "vim", "s1", "s2", "s3"]
bootstrap = 200
"""

DATA_SETS = """\
[datasets.train]  # MNIST's digits 0 to 5
role = "fit"
path = "data/train.npz"

[datasets.test]
role = "id"
path = "data/test.npz"

[datasets.other-writers]  # the same classes, from scikit-learn's digits
role = "covariate"
path = "data/other-writers.npz"

[datasets.tilted]  # the test digits, turned by 30 to 45 degrees
role = "covariate"
path = "data/tilted.npz"

[datasets.digits-6-9]
role = "semantic"
path = "data/digits-6-9.npz"

[datasets.textures]
role = "semantic"
path = "data/textures.npz"

[datasets.smooth-noise]
role = "semantic"
manifest = "smooth-noise"
count = 600
size = 28

[datasets.photos]  # other photographs, cut as the training outliers were
role = "semantic"
path = "data/photos.npz"
in_mean = false
"""


def write_files() -> None:
    """Writes the data sets, the network, the recipes and the study into the working folder."""
    for name, arrays in data_sets().items():
        np.savez(content := io.BytesIO(), **arrays)
        locate(f"data/{name}.npz").create(content.getvalue())
    models = [MODEL.format(name=objective) for objective in OBJECTIVES]
    texts = {
        "network.py": Path(__file__).with_name("demo_network.py").read_text(encoding="utf-8"),
        "study.toml": "\n".join([SETTINGS, *models, DATA_SETS]),
    }
    for objective, summary in OBJECTIVES.items():
        recipe = RECIPE.format(objective=objective, summary=summary)
        texts[f"{objective}.toml"] = recipe + ("" if objective == "plain" else OUTLIERS)
    for name, text in texts.items():
        locate(name).create(text.encode())


def oodlake(command: str) -> None:
    """Shows a command and runs it, in this process so that torch is imported once."""
    print(f"\n$ oodlake {command}", flush=True)
    if status := oodlake_main(shlex.split(command)):
        raise SystemExit(status)


def enter(folder: Path) -> None:
    """Makes `folder` the working folder, with the demo's files in it."""
    # A second thread gains little on a network this small, and loses much on a busy machine.
    torch.set_num_threads(1)
    folder.mkdir(parents=True, exist_ok=True)
    print(f"$ cd {shlex.quote(str(folder))}")
    os.chdir(folder)
    write_files()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("demo"))
    enter(parser.parse_args().folder)
    for objective in OBJECTIVES:
        oodlake(f"train {objective}.toml")
    oodlake("run study.toml")
    oodlake("table results/study --layout bitterwolf")
    oodlake("table results/study --layout ms-ood")
    oodlake("compare results/study oe:msp background:s3 --metric auroc")
    oodlake("compare results/study oe:msp shared:s3 --metric auroc")
    oodlake("report results/study")


if __name__ == "__main__":
    main()
