"""Which files of a folder or an archive are images, and which labels their places give them."""

import re

import polars as pl

IMAGE_SUFFIXES = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "png", "webp", "bmp", "gif", "tif", "tiff", "ppm", "pgm"}
    | {"pbm", "pnm", "avif", "heic", "heif", "jp2", "jxl", "tga"}
)
#: These lie beside images by the million, so they are not opened to see what they are.
TEXT_SUFFIXES = frozenset({"txt", "json", "xml", "cls", "csv", "md"})
#: A pattern for the relative paths of what operating systems leave behind.
HIDDEN = r"(?:^|/)(?:\.|__MACOSX/|@eaDir/)"

SIGNATURE_BYTES = 16
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|BM.{4}\0{4}|II\*\0|MM\0\*|RIFF.{4}WEBP|P[1-6]\r?\n[#\d]"
    rb"|.{4}ftyp(?:avif|heic|heix|mif1)|\0\0\0\x0c(?:jP  |JXL )",
    re.DOTALL,
)


def suffix_of(path: str) -> str:
    """What follows the last dot, in lower case."""
    return path.rpartition(".")[2].lower()


def has_suffix(path: pl.Expr, suffixes: frozenset[str]) -> pl.Expr:
    """Whether a path ends in one of `suffixes`, whatever its case."""
    return path.str.contains(rf"(?i)\.(?:{'|'.join(suffixes)})$")


def starts_like_image(start: bytes) -> bool:
    """Whether a file's first `SIGNATURE_BYTES` are those of an image."""
    return _SIGNATURE.match(start) is not None


def folder_label(path: pl.Expr) -> pl.Expr:
    """The first folder of a relative path; null for a file that lies loose."""
    return path.str.extract("^([^/]*)/").alias("label")
