"""How much less error `fusion` makes than the best single detector, on shifts it was not tuned on.

    python -m benchmarks.fusion_quality PHOTOS WORK

PHOTOS has the folders `fit` and `id` (by wnid), `lowres`, `renditions` (with
`renditions_labels.csv`), `textures` and `forest`. WORK receives the crops and the store.
"""

import argparse
import itertools
import json
from pathlib import Path

import numpy as np
import polars as pl
from PIL import Image

import oodlake
from oodlake.cli import main as command
from oodlake.evaluation.choices import DEFAULT_DETECTORS
from oodlake.tables import render

MODELS = (
    "resnet18.tv_in1k",
    "resnet50.tv_in1k",
    "resnet18.a1_in1k",
    "resnet50.a1_in1k",
)
CROPS = 4
COVARIATE, SEMANTIC = ("lowres", "renditions"), ("textures", "forest")


def write_study(photos: Path, work: Path) -> Path:
    """One image a class is too few to fit on, so the fit set is several crops of each."""
    random = np.random.default_rng(0)
    for file in [] if (work / "fit").exists() else sorted(photos.glob("fit/*/*")):
        image, folder = Image.open(file).convert("RGB"), work / "fit" / file.parent.name
        folder.mkdir(parents=True)
        for number in range(CROPS):
            size = np.array(image.size) * (random.uniform(0.5, 0.9, 2) if number else 1)
            corner = random.uniform(0, image.size - size)
            crop = image.crop((*corner, *(corner + size)))
            crop = crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if number % 2 else crop
            crop.save(folder / f"{number}.jpg", quality=95)
    files = sorted(photos.glob("id/*/*"))
    for half, rows in enumerate(np.array_split(random.permutation(len(files)), 2)):
        table = {
            "path": [str(files[r]) for r in rows],
            "label": [files[r].parent.name for r in rows],
        }
        pl.DataFrame(table).write_csv(work / f"id{half}.csv")
    sets = {
        "fit": {"role": "fit", "path": "fit"},
        "id0": {"role": "id", "path": "id0.csv"},
        "id1": {"role": "id", "path": "id1.csv", "tune": True},
        **{name: {"role": "covariate", **described(photos, name)} for name in COVARIATE},
        **{name: {"role": "semantic", **described(photos, name)} for name in SEMANTIC},
    }
    lines = [f'[models."{model}"]\nsource = "timm:{model}"' for model in MODELS]
    for name, table in sets.items():
        lines += [f"[datasets.{name}]", *(f"{k} = {json.dumps(v)}" for k, v in table.items())]
    (work / "study.toml").write_text("\n".join(lines))
    return work / "study.toml"


def described(photos: Path, name: str) -> dict[str, str]:
    label_map = photos / f"{name}_labels.csv"
    extra = {"label_map": str(label_map)} if label_map.exists() else {}
    return {"name": name, "path": str(photos / name), **extra}


def errors(photos: Path, store: Path, model: str) -> pl.DataFrame:
    """1 - the ms-ood `all` AUROC of every detector that serves, on each of the eight splits."""
    own_inputs = {"stored", "odin", "multi_mahalanobis", "s1", "s2", "s3", "gmm"}
    names = [n for n in oodlake.list_detectors() if n not in own_inputs and "ensemble" not in n]
    frames = []
    for half, shifted, novel in itertools.product((0, 1), repeat=3):
        results = oodlake.evaluate(
            store,
            models=[model],
            detectors=names,
            fit="fit",
            id=f"id{half}",
            covariate=described(photos, COVARIATE[shifted]),
            semantic=SEMANTIC[novel],
            tune={
                "id": f"id{1 - half}",
                "covariate": described(photos, COVARIATE[1 - shifted]),
                "semantic": SEMANTIC[1 - novel],
            },
        )
        rows = results.metrics.filter(protocol="ms-ood", dataset="all", metric="auroc")
        frames.append(rows.select("detector", split=len(frames), error=1 - pl.col("value")))
    return pl.concat(frames)


def summary(model: str, table: pl.DataFrame) -> dict[str, object]:
    fusion = table.filter(detector="fusion").sort("split")["error"].to_numpy()
    singles = table.filter(pl.col("detector") != "fusion")
    best, best_error = singles.group_by("detector").agg(pl.mean("error")).sort("error").row(0)
    each = singles.group_by("split").agg(pl.min("error")).sort("split")["error"].to_numpy()
    papers = singles.filter(pl.col("detector").is_in(DEFAULT_DETECTORS))
    papers_error = papers.group_by("detector").agg(pl.mean("error"))["error"].min()
    return {
        "model": model,
        "fusion": f"{fusion.mean():.4f}",
        f"best of {singles['detector'].n_unique()} singles": f"{best_error:.4f} ({best})",
        "less error": f"{1 - fusion.mean() / best_error:.0%}",
        "against the paper's five": f"{1 - fusion.mean() / papers_error:.0%}",
        "against each split's best": f"{np.mean(1 - fusion / each):.0%}",
        "splits lost": f"{(fusion > each).sum()} of {len(each)}",
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("work", type=Path)
    given = parser.parse_args()
    photos, work = given.photos.absolute(), given.work.absolute()
    if command(["extract", str(write_study(photos, work))]) == 0:
        rows = [summary(model, errors(photos, work / "store", model)) for model in MODELS]
        print(render(pl.DataFrame(rows), "markdown"))
