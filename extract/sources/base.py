"""What a model source is asked, and what it answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from oodlake.extract.checkpoints import Checkpoint
from oodlake.models import HeadKind, Preprocess


@dataclass(frozen=True)
class Request:
    """A network to build. With a `checkpoint`, a source loads that and fetches no weights."""

    name: str
    args: dict[str, Any]
    base: Path
    checkpoint: Checkpoint | None
    #: The width of the head, where the class names or the kind of head tell it.
    outputs: int | None
    class_names: Sequence[str] | None
    templates: Sequence[str] | None

    def sized_args(self, key: str) -> dict[str, Any]:
        """`args`, with the width of the head under `key` unless the user gave one."""
        return ({key: self.outputs} if self.outputs else {}) | self.args

    def local_files(self, folder: str) -> tuple[Path, ...]:
        """The files of a model that was saved in a folder; none if that is no folder."""
        entries = (self.base / Path(folder).expanduser()).glob("*")
        return tuple(sorted(filter(Path.is_file, entries)))


@dataclass(frozen=True)
class Defaults:
    """What is known of a module besides its weights."""

    preprocess: Preprocess | str | None = None
    class_names: tuple[str, ...] | None = None
    head: HeadKind = "plain"
    source: str = ""
    args: dict[str, Any] | None = None
    #: The architecture's usual preprocessing, which the weights at hand may not share.
    hint: Preprocess | None = None
    #: The local files that it was built from, and the digest of the user's code among them.
    files: tuple[Path, ...] = ()
    code_digest: str | None = None
    #: Stands for the weights' digest where some weights are computed, so differ in their rounding.
    weights_digest: str | None = None
    notes: tuple[str, ...] = ()


Builder = Callable[[Request], tuple[nn.Module, Defaults]]

RANDOM_WEIGHTS = "some or all of its weights are random, since no checkpoint gives them"


def imagenet_wnids() -> tuple[str, ...]:
    """The classes of ImageNet-1K, in the order that its classifiers use."""
    from timm.data import ImageNetInfo

    return tuple(ImageNetInfo().label_names())
