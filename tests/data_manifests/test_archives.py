import gzip
import io
import tarfile
import zipfile

import pytest

from oodlake.data_manifests.formats import archives, tar_headers, tars, zips
from oodlake.errors import DatasetError, UnreadableImageError
from tests.data_manifests.builders import (
    contents,
    labels_of,
    opened,
    picture,
    pictures,
    read_all,
    tar_bytes,
    write_tree,
    zip_bytes,
)

PACKERS = {
    "x.zip": zip_bytes,
    "x.tar": tar_bytes,
    "x.tgz": lambda files: tar_bytes(files, "gz"),
    "x.tar.bz2": lambda files: tar_bytes(files, "bz2"),
    "x.tar.xz": lambda files: tar_bytes(files, "xz"),
    "x.tar.gz": tar_bytes,  # as ImageNetV2's, it is not really compressed
}


@pytest.fixture(params=["x.zip", "x.tar"])
def packed(request, tmp_path):
    name = request.param
    return lambda files, **keys: opened(
        write_tree(tmp_path, {name: PACKERS[name](files)}) / name, **keys
    )


@pytest.mark.parametrize("name", PACKERS)
def test_an_archive_reads_as_its_unpacked_folder(tmp_path, name):
    files = pictures("top/b/é.png", "top/a/deep/x.JPG", "top/a/odd", "__MACOSX/top/._x.png")
    files |= {"top/README": b"text", "LICENSE.txt": b"text"}
    archive = opened(write_tree(tmp_path, {name: PACKERS[name](files)}) / name)
    folder = opened(write_tree(tmp_path, files) / "top")
    assert contents(archive) == contents(folder)
    assert labels_of(archive) == ["b", "a", "a"]


@pytest.mark.parametrize(
    ("names", "keys", "labels"),
    [
        (["./cat/1.png", "dog\\2.png"], {}, ["cat", "dog"]),
        (["cat/1.png"], {}, ["cat"]),
        (["x/1.png"], {}, [None]),
        (["data/v1/cat/1.png"], {}, ["cat"]),
        (["d/train/cat/1.png", "d/val/dog/1.png"], {"within": "d/val"}, ["dog"]),
    ],
)
def test_wrapping_folders_are_no_classes(packed, names, keys, labels):
    assert labels_of(packed(pictures(*names), **keys)) == labels


@pytest.mark.parametrize("name", ["../x.png", "a/../../x.png", "/etc/x.png", "C:\\x.png"])
def test_names_that_lead_out_are_refused(packed, name):
    with pytest.raises(DatasetError, match="leads out of the archive"):
        packed(pictures("fine..png", name))


def test_a_name_that_comes_twice_is_refused(packed):
    with pytest.raises(DatasetError, match="more than once"):
        packed(pictures("x.png", "./x.png"))


def test_links_are_refused(tmp_path):
    link, member = tarfile.TarInfo("x.png"), zipfile.ZipInfo("x.png")
    link.type, link.linkname, member.external_attr = tarfile.SYMTYPE, "other", 0o120777 << 16
    write_tree(tmp_path, {"x.tar": link.tobuf() + bytes(1024), "x.zip": zip_bytes({member: b"o"})})
    for name in ("x.tar", "x.zip"):
        with pytest.raises(DatasetError, match="is a link"):
            opened(tmp_path / name)


def test_limits_on_members_and_images(packed, monkeypatch):
    for module in (tars, zips):
        monkeypatch.setattr(module, "MAX_IMAGE_BYTES", 1000)
    large, fine = read_all(packed({"1.png": bytes(1001), "2.png": picture(0)}))
    assert isinstance(large, UnreadableImageError)
    assert fine == picture(0)
    monkeypatch.setattr(archives, "MAX_MEMBERS", 2)
    with pytest.raises(DatasetError, match="more than 2 members"):
        packed(pictures("1.png", "2.png", "3.png"))


def test_a_bomb_is_refused_from_its_headers(tmp_path):
    member = tarfile.TarInfo("x.png")
    member.size = 1 << 40
    bomb = bytearray(zip_bytes({"x.png": b"x"}))
    place = bomb.index(b"PK\1\2") + 24
    bomb[place : place + 4] = (3 << 30).to_bytes(4, "little")
    write_tree(
        tmp_path, {"x.tgz": gzip.compress(member.tobuf(tarfile.GNU_FORMAT)), "x.zip": bytes(bomb)}
    )
    for name in ("x.tgz", "x.zip"):
        with pytest.raises(DatasetError, match="expands to more than"):
            opened(tmp_path / name)


def test_a_flipped_bit_in_a_zip_spoils_that_image_alone(tmp_path):
    content = bytearray(zip_bytes(pictures("0.png", "1.png"), zipfile.ZIP_STORED))
    content[content.index(picture(0)) + 20] ^= 1
    spoiled, fine = read_all(opened(write_tree(tmp_path, {"x.zip": bytes(content)}) / "x.zip"))
    assert isinstance(spoiled, UnreadableImageError)
    assert fine == picture(1)


def test_a_tar_never_loses_images_in_silence(tmp_path):
    whole = tar_bytes(pictures("0.png", "1.png", "2.png"), format=tarfile.GNU_FORMAT)
    bad_checksum = gzip.compress(whole)[:-8] + bytes(8)
    flipped, zeroed = whole[:1024] + b"7" + whole[1025:], whole[:1024] + bytes(512) + whole[1536:]
    for content in (whole[:2048], flipped, zeroed, bad_checksum, whole + whole):
        with pytest.raises(DatasetError, match="cannot be read as a tar"):
            opened(write_tree(tmp_path, {"x.tar": content}) / "x.tar")


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_headers_agree_with_tarfile(format):
    names = ["a.png", "ü" * 45, "d" * 120 + "/" + "f" * 90, "with space=.png", "e" * 100]
    content = tar_bytes({name: bytes(256 * n) for n, name in enumerate(names)}, format=format)
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        expected = [(member.name, member.offset_data, member.size) for member in archive]
    headers = tar_headers.read_headers(io.BytesIO(content))
    assert [(name, at, size) for name, kind, at, size in headers if kind == ord("0")] == expected


def test_webdataset_shards(tmp_path):
    def shard(*numbers):
        parts = {"cls": lambda n: b"%d\n" % n, "jpg": picture, "meta.json": lambda n: b"{}"}
        return tar_bytes(
            {f"v1.0/{n}.{end}": make(n) for n in numbers for end, make in parts.items()}
        )

    write_tree(
        tmp_path, {"x-000000.tar": shard(10, 2), "x-000001.tar": shard(), "x-000002.tar": shard(7)}
    )
    images = opened(tmp_path / "x-{000000..000002}.tar")
    assert labels_of(images) == [10, 2, 7]
    assert read_all(images) == [picture(10), picture(2), picture(7)]


def test_a_sample_with_two_images_needs_a_choice(tmp_path):
    files = {**pictures("a.jpg", "a.mask.png", "b.jpg"), "a.cls": b"-1", "b.cls": b"3"}
    path = write_tree(tmp_path, {"x.tar": tar_bytes(files)}) / "x.tar"
    with pytest.raises(DatasetError, match="'a' has several images"):
        opened(path)
    assert opened(path, image_column="jpg").listing.drop("stamp").rows() == [
        ("a.jpg", None),
        ("b.jpg", 3),
    ]
