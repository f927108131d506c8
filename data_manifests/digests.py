"""Content digests of images, which say whether two rows are the same image."""

import hashlib

import numpy as np
import polars as pl

from oodlake.data_manifests.images import ImageSet
from oodlake.errors import UnreadableImageError


def image_digest(image: bytes | np.ndarray) -> bytes:
    """The first 16 bytes of the SHA-256 of an encoded file, or of an array's shape and pixels."""
    if isinstance(image, np.ndarray):
        image = str(image.shape).encode() + image.tobytes()
    return hashlib.sha256(image).digest()[:16]


def digested_listing(images: ImageSet, earlier: pl.DataFrame | None = None) -> pl.DataFrame:
    """The set's listing with a `digest` column. Images with an `earlier` stamp are not read."""
    listing = images.listing.select("key", "label", "stamp", digest=pl.lit(None, pl.Binary))
    if earlier is not None:
        listing = listing.drop("digest").join(
            earlier, on=["key", "stamp"], how="left", maintain_order="left"
        )
    unknown = listing["digest"].is_null().arg_true()
    if unknown.is_empty():
        return listing
    digests, failed = [], []
    for row, image in zip(unknown, images.read(unknown.to_list()), strict=True):
        if isinstance(image, UnreadableImageError):
            failed.append(row)
            image = f"unreadable:{listing['key'][row]}".encode()
        digests.append(image_digest(image))
    row_number = pl.int_range(pl.len(), dtype=pl.UInt32)
    found = pl.DataFrame({"row": unknown, "found": pl.Series(digests, dtype=pl.Binary)})
    return (
        listing.with_columns(row=row_number)
        .join(found, on="row", how="left", maintain_order="left")
        .select(
            "key",
            "label",
            # With no stamp, a file that could not be read is tried again next time.
            stamp=pl.when(~pl.col("row").is_in(failed)).then("stamp"),
            digest=pl.coalesce("digest", "found"),
        )
    )
