import struct
import zlib
from importlib.metadata import version

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps
from timm.data import create_transform

from oodlake.data_manifests.decoding import decode, is_plain_jpeg
from oodlake.errors import UnreadableImageError
from oodlake.extract.framing import Framing
from oodlake.extract.preprocessing import framing_of
from oodlake.extract.sources.from_timm import _preprocess
from tests.extract.helpers import encoded, pictures

RED = Image.new("RGB", (8, 6), (255, 0, 0))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("content", "colour", "slack"),
    [
        (encoded(RED), (255, 0, 0), 0),
        (encoded(RED.quantize()), (255, 0, 0), 0),
        (encoded(RED.quantize(), transparency=b"\x80"), (255, 0, 0), 0),
        (encoded(RED.convert("RGBA")), (255, 0, 0), 0),
        (encoded(RED.convert("CMYK"), "JPEG"), (255, 0, 0), 2),
        (encoded(RED, "WEBP", lossless=True), (255, 0, 0), 0),
        (encoded(Image.new("L", (8, 6), 128)), (128, 128, 128), 0),
        (encoded(Image.new("LA", (8, 6), (128, 255))), (128, 128, 128), 0),
        (encoded(Image.new("1", (8, 6), 1)), (255, 255, 255), 0),
        (encoded(np.full((6, 8), 128 * 257, np.uint16)), (128, 128, 128), 0),
        (encoded(np.full((6, 8), 128 * 257, np.uint16), "TIFF"), (128, 128, 128), 0),
        (encoded(np.full((6, 8), 128 * 257, np.uint16), "PPM"), (128, 128, 128), 0),
        (encoded(np.full((6, 8), 0.2, np.float32), "TIFF"), (51, 51, 51), 0),
        (np.full((6, 8), 128, np.uint8), (128, 128, 128), 0),
    ],
    ids=lambda value: "image" if isinstance(value, bytes) else None,
)
def test_i1_every_kind_of_pixel_becomes_rgb(content, colour, slack):
    pixels = np.asarray(decode(content)).astype(int)
    assert pixels.shape == (6, 8, 3)
    assert np.abs(pixels - colour).max() <= slack


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "BMP"])
def test_i2_a_truncated_file_is_refused_even_where_pillow_was_told_to_pad(format, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    whole = encoded(pictures(1, (200, 200))[0], format)
    with pytest.raises(UnreadableImageError):
        decode(whole[: len(whole) // 2])
    assert ImageFile.LOAD_TRUNCATED_IMAGES


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "not an image"),
        (encoded(RED, "EPS"), "not an image"),
        (encoded(np.full((2, 2), 7.0, np.float32), "TIFF"), "outside 0 to 1"),
        (np.zeros((4, 4, 3), np.float32), "must be uint8"),
        (np.zeros((3, 8, 8), np.uint8), "must be uint8"),
    ],
    ids=range(6),
)
def test_what_is_no_picture_is_refused_with_a_reason(content, reason):
    with pytest.raises(UnreadableImageError, match=reason):
        decode(content)


def with_orientation(picture, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encoded(picture, "JPEG", exif=exif)


def test_i3_exif_orientation_is_applied_or_ignored_as_asked():
    turned = with_orientation(Image.new("RGB", (4, 2)), 6)
    assert decode(turned).size == (2, 4)
    assert decode(turned, exif=False).size == (4, 2)
    assert is_plain_jpeg(turned, exif=False)
    assert not is_plain_jpeg(turned, exif=True)  # so a GPU leaves it to Pillow


@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_orientation_turns_as_pillow_does(orientation, tmp_path):
    (file := tmp_path / "a.jpg").write_bytes(with_orientation(pictures(1)[0], orientation))
    expected = ImageOps.exif_transpose(Image.open(file))
    np.testing.assert_array_equal(decode(file.read_bytes()), expected)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [17_000, 100_000])
def test_a_huge_picture_is_refused_from_its_header(side):
    small = encoded(RED)
    header = b"IHDR" + struct.pack(">II", side, side) + small[24:29]
    huge = small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]
    with pytest.raises(UnreadableImageError, match="limit of 256,000,000"):
        decode(huge)


def test_a_sliver_that_would_grow_past_the_limit_is_refused():
    with pytest.raises(UnreadableImageError, match="once resized"):
        Framing(256, (224, 224))(Image.new("RGB", (1, 50_000)))


def test_a_picture_smaller_than_the_crop_is_not_padded():
    with pytest.raises(UnreadableImageError, match="do not fill"):
        Framing(None, (16, 16))(RED)


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("size", [(32, 32), (24, 41)])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_pixels_equal_those_of_timm(crop_mode, size, interpolation):
    is_oblong_bicubic = (crop_mode, size, interpolation) == ("center", (24, 41), "bicubic")
    if is_oblong_bicubic and version("timm").startswith("1.0."):
        pytest.skip("before 1.1, timm ignores the weights' interpolation here")
    config = {
        "input_size": (3, *size),
        "crop_pct": 0.9,
        "crop_mode": crop_mode,
        "interpolation": interpolation,
        "mean": (0.485, 0.456, 0.406),
        "std": (0.2, 0.2, 0.2),
    }
    ours = framing_of(_preprocess(type("Model", (), {"pretrained_cfg": config})(), {}))
    theirs = create_transform(**config, normalize=False)
    random = np.random.default_rng(0)
    for height, width in random.integers(9, 120, (40, 2)):
        picture = Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8))
        np.testing.assert_array_equal(ours(picture), theirs(picture).permute(1, 2, 0))
