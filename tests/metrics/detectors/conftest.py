import numpy as np
import pytest

from oodlake.metrics.detectors import Head
from tests.metrics.detectors.samples import Sample, outputs, synthetic

_CLASSES, _CROPS = 12, 60


@pytest.fixture(scope="session")
def narrow():
    """So narrow that all its products are float64."""
    return synthetic(width=24, n_fit=500)


@pytest.fixture(scope="session")
def wide():
    """Wide enough for float32 products."""
    return synthetic(width=150, n_fit=1300)


@pytest.fixture(scope="session")
def photos(reference_data):
    """ResNet-18 on small crops of the photographs of a few classes, with textures as outliers."""
    import timm
    import torch
    from PIL import Image
    from torchvision import transforms

    torch.manual_seed(0)
    model = timm.create_model("resnet18.tv_in1k", pretrained=True).eval()
    crop = transforms.Compose(
        [
            transforms.RandomResizedCrop(64, scale=(0.1, 1.0)),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"]),
        ]
    )
    classes = np.arange(_CLASSES + 1) * 75  # the last one's logit stands in for a shared head's
    head = Head("shared", *(p.detach().numpy()[classes] for p in model.fc.parameters()))

    def run(files, crops):
        images = [Image.open(file).convert("RGB") for file in files]
        batch = torch.stack([crop(image) for image in images for _ in range(crops)])
        with torch.inference_mode():
            maps = torch.cat([model.forward_features(part) for part in batch.split(64)])
        labels = np.repeat(np.arange(len(files)) % _CLASSES, crops)
        return outputs(head, maps.mean(dim=(2, 3)).numpy(), labels)

    def of_classes(name):
        folders = sorted((reference_data / "photos" / name).iterdir())
        return [next(folders[k].iterdir()) for k in classes[:-1]]

    textures = sorted((reference_data / "photos" / "textures").rglob("*.*"))[::5]
    return Sample(head, run(of_classes("fit"), _CROPS), run(of_classes("id"), 4), run(textures, 1))
