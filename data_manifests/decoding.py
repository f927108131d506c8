"""From an encoded file to an RGB picture: the one rule for networks, training and thumbnails."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from oodlake.errors import UnreadableImageError

#: Above the 200 megapixels of the largest phone cameras.
MAX_PIXELS = 256_000_000

# Pillow knows more, among them PostScript, which it would hand to an interpreter.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode(image: bytes | np.ndarray, exif: bool = True) -> Image.Image:
    """The RGB picture in a file or a uint8 array; with `exif`, turned upright.

    Alpha is dropped, and 16 bits are cut to their upper 8. A damaged or truncated file raises
    UnreadableImageError.
    """
    if isinstance(image, np.ndarray):
        return _from_array(image)
    with _opened(image) as file:
        return from_picture(file, exif)


def from_picture(file: Image.Image, exif: bool = True) -> Image.Image:
    """`decode` for an image that Pillow has opened already."""
    file.load()
    turn = _turn(file) if exif else None
    picture = _to_rgb(file)
    return picture if turn is None else picture.transpose(turn)


def is_plain_jpeg(image: bytes | np.ndarray, exif: bool) -> bool:
    """Whether this is a whole, upright, colour or grey JPEG, which any decoder reads alike."""
    if isinstance(image, np.ndarray) or image[:2] != b"\xff\xd8" or image[-2:] != b"\xff\xd9":
        return False
    with _opened(image) as file:
        return file.mode in ("RGB", "L") and not (exif and _turn(file) is not None)


class _StrictPillow:
    """Overrides two global settings of Pillow while any thread decodes, then puts them back.

    Training code often lets Pillow pad truncated files, and its size limit is below ours.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._found = ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS
            ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS = False, MAX_PIXELS
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS = self._found


_STRICT_PILLOW = _StrictPillow()


@cache
def _formats() -> tuple[str, ...]:
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


@contextmanager
def _opened(content: bytes) -> Iterator[Image.Image]:
    try:
        with _STRICT_PILLOW:
            file = Image.open(io.BytesIO(content), formats=_formats())
            check_size(file.height, file.width)
            yield file
    except (UnreadableImageError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise UnreadableImageError(f"it is over the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        reason = "it is not an image of a known format" if content else "the file is empty"
        raise UnreadableImageError(reason) from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds
        raise UnreadableImageError(str(error) or type(error).__name__) from error


def check_size(height: int, width: int, when: str = "") -> None:
    if height * width > MAX_PIXELS:
        raise UnreadableImageError(
            f"{when}its {width}×{height} pixels are over the limit of {MAX_PIXELS:,}"
        )


def _turn(file: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(file.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged metadata spoils no pixel
        return None


def _to_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode[0] in "IF":  # Pillow's own conversion would clip these at 255
        values, white = np.asarray(picture), 1 if picture.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= white:
            raise UnreadableImageError(f"its pixel values lie outside 0 to {white}")
        grey = np.rint(values * 255) if picture.mode == "F" else values >> 8
        picture = Image.fromarray(grey.astype(np.uint8))
    elif picture.mode == "P" and "transparency" in picture.info:
        picture = picture.convert("RGBA")  # the direct way warns
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def _from_array(pixels: np.ndarray) -> Image.Image:
    if pixels.shape[2:] == (1,):
        pixels = pixels[..., 0]
    shaped = pixels.ndim >= 2 and pixels.size and pixels.shape[2:] in ((), (3,), (4,))
    if pixels.dtype != np.uint8 or not shaped:
        raise UnreadableImageError(
            "pixels must be uint8 of shape (height, width) or (height, width, 3), "
            f"not {pixels.dtype} of shape {pixels.shape}"
        )
    check_size(*pixels.shape[:2])
    return _to_rgb(Image.fromarray(pixels))
