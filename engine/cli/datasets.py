"""`oodlake datasets`"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from oodlake.data_manifests.catalogue import Manifest, manifest, manifests
from oodlake.errors import DatasetError


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="describe these; default: list all"
    )
    parser.add_argument(
        "--download", metavar="FOLDER", type=Path, help="fetch the named sets into this data root"
    )


def run(arguments: Namespace) -> int:
    chosen = [manifest(name) for name in arguments.names]
    if arguments.download is not None:
        _download(chosen, arguments.download)
    elif chosen:
        print("\n\n".join(map(_describe, chosen)))
    else:
        _list_all()
    return 0


def _list_all() -> None:
    width = max(map(len, manifests()))
    print(f"{'name':{width}}  {'role':9}  {'images':>9}  download  title")
    for name, known in manifests().items():
        public = "yes" if known.downloads else ""
        print(
            f"{name:{width}}  {known.keys['role']:9}  {_count(known):>9}  {public:8}  {known.title}"
        )


def _count(known: Manifest) -> str:
    return f"{known.keys['count']:,}" if "count" in known.keys else "–"


def _describe(known: Manifest) -> str:
    shown = ("role", "tune", "suite", "first", "size", "preprocess")
    facts = {
        "layout": known.layout,
        "images": _count(known),
        **{key: known.keys.get(key) for key in shown},
        "classes": len(known.defaults().get("classes", ())),
        "source": known.source,
        "download": known.downloads and f"oodlake datasets {known.name} --download FOLDER",
        "terms": known.terms,
        "cite": known.citation,
        "note": known.note,
    }
    lines = [f"  {key:10}  {value}" for key, value in facts.items() if value]
    return "\n".join([f"{known.name}: {known.title}", *lines])


def _download(chosen: list[Manifest], root: Path) -> None:
    if not chosen:
        raise DatasetError("Name the sets to download, as in: oodlake datasets dtd --download data")
    if ":/" in str(root):
        raise DatasetError("--download needs a folder on a disk. Upload the files from there.")
    for known in chosen:
        if not known.downloads:
            raise DatasetError(f"{known.name} has no public download. Its source: {known.source}")
    from oodlake.data_manifests.downloads import download

    for known in chosen:
        print(f"{known.name}. Terms: {known.terms} Cite: {known.citation}")
        print(f"{known.name} is in {download(known, root, print)}")
