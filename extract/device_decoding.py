"""`decode = "gpu"`: JPEGs are decoded by nvJPEG and resized by torch, so pixels differ slightly."""

from collections.abc import Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from oodlake.data_manifests.decoding import decode
from oodlake.errors import UnreadableImageError
from oodlake.extract.decoders import LeftEncoded
from oodlake.extract.framing import Framing

# Bounds the memory that full-size pictures take on the device.
_GROUP = 32


def decode_on_device(
    images: Sequence[bytes | np.ndarray], reader: LeftEncoded, out: Tensor
) -> dict[int, str]:
    """Fills `out` from JPEG files and framed pixels. Returns why any position stays unfilled."""
    from torchvision.io import ImageReadMode, decode_jpeg

    ready = {at: image for at, image in enumerate(images) if isinstance(image, np.ndarray)}
    files = ((at, image) for at, image in enumerate(images) if at not in ready)
    mode = ImageReadMode.GRAY if reader.framing.grey else ImageReadMode.RGB
    failures = {}

    def fill(group: list[tuple[int, bytes | np.ndarray]]) -> None:
        encoded = [torch.frombuffer(bytearray(file), dtype=torch.uint8) for _, file in group]
        if out.is_cuda:  # nvJPEG writes on its own stream, maybe to memory that ours still reads
            torch.cuda.current_stream().synchronize()
        try:
            pictures = decode_jpeg(encoded, mode, out.device)
            for (at, _), picture in zip(group, pictures, strict=True):
                out[at] = _framed(picture, reader.framing)
        except (RuntimeError, UnreadableImageError):
            if len(group) > 1:  # one by one, so that no image's pixels depend on its neighbours
                for member in group:
                    fill([member])
                return
            at, file = group[0]
            try:
                out[at] = torch.tensor(reader(decode(file, reader.exif)))
            except UnreadableImageError as error:
                failures[at] = str(error)

    while group := list(islice(files, _GROUP)):
        fill(group)
    for at, pixels in ready.items():
        out[at] = torch.tensor(pixels)
    return failures


def _framed(picture: Tensor, framing: Framing) -> Tensor:
    """From (channels, height, width) to framed uint8 (height, width, channels)."""
    size = framing.resized(*picture.shape[1:])
    top, left = framing.corner(*size)
    height, width = framing.size or size
    if size != picture.shape[1:]:
        picture = interpolate(
            picture[None].float(), size, mode=framing.interpolation, antialias=True
        )[0]
        picture = picture.round_().clamp_(0, 255)
    return picture[:, top : top + height, left : left + width].permute(1, 2, 0).to(torch.uint8)
