import json

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image

from oodlake.errors import ModelError
from oodlake.extract.sources import build_module
from oodlake.models import Model
from tests.extract.helpers import NAMES, PREPROCESS, assert_close, load, outputs, pictures

IMAGES = pictures(2, (75, 50))
FACTORY = """
import json, pathlib, numpy, torch
from torchvision import transforms as t

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x.mean((2, 3))) * self.gain

def net(width=3):
    made = Net(3, width)
    made.bias.data += numpy.random.rand()
    made.gain = json.loads(pathlib.Path(__file__).with_name("gain.json").read_text())
    return made

def described():
    made = net()
    made.class_names, made.preprocess = ["a", "b", "c"], {"resize": 8, "mean": 0, "std": 1}
    return made

def nothing(): ...

read = t.Compose([t.Resize(8), t.ToTensor()])
augment = t.Compose([t.ColorJitter(0.5), t.ToTensor()])
"""


def stacked(transform):
    return torch.stack([transform(Image.fromarray(image)) for image in IMAGES])


@pytest.fixture
def study(tmp_path):
    (tmp_path / "mine.py").write_text(FACTORY)
    (tmp_path / "gain.json").write_text("2.0")
    keys = {"source": "python:mine:net", "class_names": NAMES, "preprocess": PREPROCESS}
    return lambda **more: load(tmp_path, **keys | more)


def test_random_weights_are_the_same_in_every_job_and_spare_the_users_streams(study):
    torch.manual_seed(1)
    first, after = study(), torch.rand(1)
    np.random.seed(2)
    assert study().identity == first.identity
    torch.manual_seed(1)
    assert torch.rand(1) == after


def test_all_that_decides_a_factorys_outputs_is_in_its_identity(study, tmp_path):
    seen = [study().identity]
    assert study(class_names=["x", "y", "z"], batch_size=2, name="b").identity == seen[0]
    for keys in ({"preprocess": PREPROCESS | {"crop": 8}}, {"precision": "tf32"}, {"odin": {}}):
        seen.append(study(**keys).identity)
    (tmp_path / "gain.json").write_text("3.0")
    seen.append(study().identity)
    (tmp_path / "mine.py").write_text(FACTORY.replace("x.mean", "x.amax"))
    seen.append(study().identity)
    assert len(set(map(json.dumps, seen))) == len(seen)
    assert study().files == (tmp_path / "mine.py",)


def test_a_factory_may_describe_itself_and_a_function_may_preprocess(study):
    described = study(source="python:mine:described", class_names=None, preprocess=None)
    by_function = study(preprocess="python:mine:read")
    assert described.class_names == ("a", "b", "c")
    found = outputs(by_function, IMAGES, workers=2)["logits"]
    assert_close(found, outputs(described, IMAGES)["logits"])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"class_names": None}, "Give `class_names`"),
        ({"preprocess": None}, "do not record their preprocessing"),
        ({"preprocess": PREPROCESS | {"crop": 64}}, "crops 64, which is larger"),
        ({"preprocess": PREPROCESS | {"mean": [0, 0]}}, "one number or three"),
        ({"preprocess": "python:mine:augment"}, "is random"),
        ({"preprocess": "python:mine:read", "decode": "gpu"}, "as a table"),
        ({"head": "background"}, "3 outputs, but a background head"),
        ({"args": {"depth": 1}}, "unexpected keyword argument 'depth'"),
        ({"templates": ["a {}"]}, "only an open_clip source"),
        ({"source": "python:mine:nothing"}, "returned NoneType"),
        ({"source": "resnet18"}, "must be KIND:NAME"),
        ({"source": "tim:resnet18"}, "Did you mean 'timm'"),
        ({"source": "timm:resnett18"}, "Did you mean 'resnet18'"),
        ({"source": "timm:resnet18.tv_in1"}, "Did you mean 'resnet18.tv_in1k'"),
        ({"source": "torchvision:resnet50/DEFAULT"}, "resnet50/IMAGENET1K_V1, resnet50/IMA"),
        ({"source": "torchvision:resnet50"}, "must name its weights"),
        ({"source": "open_clip:RN50/openai"}, "Use .open_clip:RN50-quickgelu/openai"),
        ({"source": "open_clip:RN50"}, "must name its weights"),
    ],
)
def test_a_bad_description_is_refused(study, keys, message):
    with pytest.raises(ModelError, match=f"Model 'net': .*{message}"):
        study(**keys)


@pytest.mark.parametrize(
    ("name", "resize", "crop", "interpolation", "red"),
    [
        ("resnet18.tv_in1k", 256, 224, "bilinear", 0.485),
        ("resnet50.tv2_in1k", 232, 224, "bilinear", 0.485),
        ("vit_tiny_patch16_384.augreg_in21k_ft_in1k", 384, 384, "bicubic", 0.5),
    ],
)
def test_n1_preprocessing_comes_from_the_weights(name, resize, crop, interpolation, red, tmp_path):
    _, defaults = build_module(Model(source=f"timm:{name}", args={"pretrained": False}), tmp_path)
    table = defaults.preprocess
    assert (table.resize, table.crop, table.interpolation) == (resize, crop, interpolation)
    assert table.mean[0] == red
    assert (defaults.class_names[0], defaults.class_names[999]) == ("n01440764", "n15075141")
    assert "random" in defaults.notes[0]


def test_class_names_may_be_written_as_numbers():
    assert Model.parse({"class_names": [3, 7]}, "test").class_names == ("3", "7")


def test_a_study_may_change_the_geometry_alone():
    keys = {"source": "timm:test_resnet", "args": {"pretrained": False}}
    table = load(**keys, preprocess={"resize": 40, "crop": 32}).identity["preprocess"]
    assert (table["resize"], table["crop"], table["mean"]) == (40, [32, 32], [0.5, 0.5, 0.5])


def test_torchvision_weights_bring_their_transform(tmp_path, monkeypatch):
    weights = torchvision.models.ShuffleNet_V2_X0_5_Weights.IMAGENET1K_V1
    net = torchvision.models.shufflenet_v2_x0_5().eval()
    monkeypatch.setattr(type(weights), "get_state_dict", lambda *_, **__: net.state_dict())
    network = load(source="torchvision:shufflenet_v2_x0_5/IMAGENET1K_V1")
    net.fc = torch.nn.Identity()
    assert_close(outputs(network, IMAGES)["features"], net(stacked(weights.transforms())))
    assert network.class_names[1] == "n01443537"


@pytest.mark.parametrize("imagenet", [False, True])
def test_a_transformers_folder_gives_its_own_logits(imagenet, tmp_path):
    import transformers as t

    labels = timm.data.ImageNetInfo().label_descriptions() if imagenet else NAMES
    sizes = {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]}
    config = t.ResNetConfig(**sizes, id2label=dict(enumerate(labels)))
    net = t.ResNetForImageClassification(config).eval()
    processor = t.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.875)
    for part in (net, processor):
        part.save_pretrained(tmp_path / "saved")
    network = load(tmp_path, source="transformers:saved")
    expected = net(**processor(list(map(Image.fromarray, IMAGES)), return_tensors="pt")).logits
    assert_close(outputs(network, IMAGES)["logits"], expected, 2e-3)  # it resizes with torch
    assert network.class_names[:2] == (("n01440764", "n01443537") if imagenet else NAMES[:2])
    assert tmp_path / "saved" / "model.safetensors" in network.files

    torch.save(net.state_dict(), tmp_path / "w.pt")
    keys = {"checkpoint": "w.pt", "class_names": labels, "preprocess": PREPROCESS}
    tuned = load(tmp_path, source="transformers:saved", **keys)
    assert tuned.weights_digest == network.weights_digest


def test_a_transformers_repositorys_code_is_never_run(tmp_path):
    classes = {"AutoConfig": "trap.C", "AutoModelForImageClassification": "trap.M"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "trap", "auto_map": classes}))
    (tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ModelError, match="custom code"):
        load(source=f"transformers:{tmp_path}", args={"trust_remote_code": True})
    assert not (tmp_path / "ran").exists()


def test_clip_is_a_zero_shot_classifier_whose_head_is_computed_once(tmp_path, monkeypatch):
    import open_clip

    from oodlake.extract.sources import from_open_clip

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    vision = {"image_size": 16, "layers": 1, "width": 64, "patch_size": 8}
    config = {"embed_dim": 8, "vision_cfg": vision, "text_cfg": {"width": 16, "layers": 1}}
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "tiny", config)
    clip, _, transform = open_clip.create_model_and_transforms("tiny")
    torch.save(clip.eval().state_dict(), tmp_path / "w.pt")
    monkeypatch.setattr(open_clip, "download_pretrained", None)
    templates = ["a {}.", "a rather blurry photo of a {}."]
    usual = {"mean": open_clip.OPENAI_DATASET_MEAN, "std": open_clip.OPENAI_DATASET_STD}
    keys = {
        "source": "open_clip:tiny",
        "checkpoint": "w.pt",
        "class_names": ["n01440764", "sea_lion", "dog"],
        "preprocess": {"resize": 16, "crop": 16, "interpolation": "bicubic", **usual},
    }
    network = load(tmp_path, **keys, templates=templates)
    found = outputs(network, IMAGES)

    tokenizer = open_clip.get_tokenizer("tiny")
    names = ["tench", "sea lion", "dog"]
    texts = open_clip.build_zero_shot_classifier(clip, tokenizer, names, templates)
    embeddings = clip.encode_image(stacked(transform), normalize=True)
    assert_close(found["features"], embeddings)
    assert_close(network.weight, 100 * texts.T)
    assert_close(found["logits"], 100 * embeddings @ texts)

    assert load(tmp_path, **keys).identity != network.identity
    monkeypatch.setattr(from_open_clip, "_embed_classes", None)
    np.testing.assert_array_equal(
        load(tmp_path, **keys, templates=templates).weight, network.weight
    )
