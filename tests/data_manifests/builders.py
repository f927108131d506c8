"""Small images, and the files and archives that hold them."""

import io
import tarfile
import zipfile

import numpy as np
from PIL import Image

from oodlake.data_manifests.description import Dataset
from oodlake.data_manifests.images import open_images


def picture(number, format="PNG"):
    """An encoded image that no other number gives."""
    content = io.BytesIO()
    Image.new("RGB", (4, 2), (number % 256, number // 256, 7)).save(content, format)
    return content.getvalue()


def pictures(*names):
    return {name: picture(number) for number, name in enumerate(names)}


def pixels(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def write_tree(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def tar_bytes(files, compression="", format=tarfile.PAX_FORMAT):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode=f"w:{compression}", format=format) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), 1.5
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


def zip_bytes(files, compression=zipfile.ZIP_DEFLATED):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", compression) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def saved(save, *arrays, **named):
    """What a function such as `np.save` writes."""
    content = io.BytesIO()
    save(content, *arrays, **named)
    return content.getvalue()


def cifar_bytes(images, *labels):
    columns = [np.array(column, np.uint8)[:, None] for column in labels]
    return np.hstack([*columns, images.transpose(0, 3, 1, 2).reshape(len(images), -1)]).tobytes()


def write_lmdb(folder, files):
    import lmdb

    folder.mkdir(parents=True)
    with lmdb.open(str(folder)) as database, database.begin(write=True) as transaction:
        for key, content in files.items():
            transaction.put(key.encode(), content)


def describe(path=None, **keys):
    return Dataset.parse({"name": "set", "path": path, **keys}, "test")


def opened(path=None, **keys):
    return open_images(describe(path, **keys))


def labels_of(images):
    return images.listing["label"].to_list()


def read_all(images):
    return list(images.read(range(len(images))))


def contents(images):
    return dict(zip(images.listing["key"], read_all(images), strict=True))
