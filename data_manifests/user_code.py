"""The Python objects that a study names as `python:MODULE:NAME`, and the code behind them."""

import ast
import hashlib
import importlib
import importlib.util
import inspect
import os
import site
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from oodlake.errors import OodlakeError, StudyError, suggest

_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


class _SourceLoader(SourceFileLoader):
    """Skips cached bytecode, which misses an edit of the same length within the same second."""

    def get_code(self, fullname: str) -> CodeType:
        source = self.get_data(self.path)
        _finder.sources[self.path] = source
        return compile(source, self.path, "exec", dont_inherit=True)


class _StudyFinder:
    """Imports from the folder of the study in hand, and forgets the modules of the one before.

    It stays in place after a load, since a factory may import its neighbours when it is called.
    """

    def __init__(self) -> None:
        self.folder = Path()
        self.names: set[str] = set()
        self.sources: dict[str, bytes] = {}

    def turn_to(self, folder: Path) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        if folder != self.folder or any(_read(Path(f)) != s for f, s in self.sources.items()):
            for name in self.names:
                sys.modules.pop(name, None)
            self.folder, self.names, self.sources = folder, set(), {}
        importlib.invalidate_caches()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = None
        if path is None and name not in sys.stdlib_module_names:
            spec = _spec_in(self.folder, name)
        elif path is not None and name.partition(".")[0] in self.names:
            spec = PathFinder.find_spec(name, path)
        return spec and self.adopt(spec)

    def adopt(self, spec: ModuleSpec) -> ModuleSpec:
        self.names.add(spec.name)
        if spec.origin and spec.origin.endswith(".py"):
            spec.loader = _SourceLoader(spec.name, spec.origin)
        return spec


_finder = _StudyFinder()
_lock = threading.RLock()
# An instance or a partial does not know which module made it, so loads are remembered.
_homes: dict[int, tuple[object, Path]] = {}


def load_object(reference: str, base: Path) -> object:
    """The object `MODULE:NAME`. MODULE is a module or a .py file in `base`, or is importable."""
    module_name, _, name = reference.rpartition(":")
    if not module_name or not name:
        raise StudyError(f"{reference!r} names no Python object. Write python:MODULE:NAME.")
    try:
        with _lock:
            module = _import(module_name, base.absolute())
    except OodlakeError:
        raise
    except (Exception, SystemExit) as error:
        raise StudyError(_why_not_imported(module_name, base, error)) from error
    found: object = module
    for part in name.split("."):
        if not hasattr(found, part):
            public = [known for known in dir(found) if not known.startswith("_")]
            raise StudyError(f"{module_name} has no {name!r}. {suggest(part, public)}")
        found = getattr(found, part)
    if file := getattr(module, "__file__", None):
        _homes[id(found)] = found, Path(file)
    return found


def _import(name: str, base: Path) -> ModuleType:
    if name.endswith(".py"):
        file = Path(os.path.normpath(base / Path(name).expanduser()))
        if not file.is_file():
            raise StudyError(f"The file {file} does not exist. Its path starts at the study.")
        base, name = file.parent, file.stem
    else:
        file = base / f"{name}.py"
    _finder.turn_to(base)
    is_taken = name in sys.stdlib_module_names or (
        name in sys.modules and name not in _finder.names
    )
    if not file.is_file() or not (is_taken or "." in name):
        return importlib.import_module(name)
    alias = f"_beside_study_{name.replace('.', '_')}"
    if alias not in sys.modules:
        spec = importlib.util.spec_from_file_location(alias, file)
        assert spec is not None
        sys.modules[alias] = module = importlib.util.module_from_spec(_finder.adopt(spec))
        try:
            _SourceLoader(alias, str(file)).exec_module(module)
        except BaseException:
            del sys.modules[alias]
            raise
    return sys.modules[alias]


def _why_not_imported(name: str, base: Path, error: BaseException) -> str:
    if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
        return f"There is no module {name!r}. Put its file in {base}, or install its package."
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.filename in _finder.sources]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"Importing {name!r} failed with {type(error).__name__}: {error}{place}. Mend that code."


def source_files(obj: object, base: Path) -> list[Path]:
    """The file that `obj` came from, and the user's own files that it imports, at any depth."""
    homes = [_homes[id(obj)][1]] if id(obj) in _homes else []
    if not homes and (file := getattr(inspect.getmodule(obj), "__file__", None)):
        homes.append(Path(file))
    files = [home for home in homes if home.is_file()]
    for file in files:  # grows as it goes
        if not _is_installed(file) and not _is_oodlake(file):
            files += [f for f in dict.fromkeys(_imported_files(file, base)) if f not in files]
    return sorted(files)


def code_digest(obj: object, base: Path) -> str:
    """A digest of `source_files`, the same wherever they lie."""
    contents = [file.read_bytes() for file in source_files(obj, base)]
    if not contents:  # defined in a notebook or at the prompt
        contents = [_typed_source(obj).encode()]
    return hashlib.sha256(
        b"".join(sorted(hashlib.sha256(c).digest() for c in contents))
    ).hexdigest()


def _typed_source(obj: object) -> str:
    members = vars(obj).values() if inspect.isclass(obj) else [obj]
    return repr([_compiled(member.__code__) for member in members if inspect.isfunction(member)])


def _compiled(code: object) -> object:
    if not isinstance(code, CodeType):
        return code
    return code.co_code, code.co_names, [_compiled(constant) for constant in code.co_consts]


def _imported_files(file: Path, base: Path) -> Iterator[Path]:
    """Reads the import statements, so that those inside functions count before they have run."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names, level = [alias.name for alias in node.names], 0
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
            level = node.level
        else:
            continue
        for parts in (name.split(".") for name in names):
            if level:
                roots = list(file.parents[level - 1 : level])
                yield from filter(Path.is_file, (root / "__init__.py" for root in roots))
            else:
                roots = _own_roots(parts[0], [base.absolute(), file.parent])
            for root in roots:
                for depth in range(1, len(parts) + 1):
                    stem = root.joinpath(*parts[:depth])
                    yield from filter(Path.is_file, (stem / "__init__.py", Path(f"{stem}.py")))


def _own_roots(name: str, folders: list[Path]) -> list[Path]:
    """The folders that may hold the top-level module `name`, if it is the user's own."""
    if name == "oodlake" or name in sys.stdlib_module_names:
        return []
    if beside := [folder for folder in folders if _spec_in(folder, name)]:
        return beside
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return []
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    return [Path(p).parent for p in places if p and not _is_installed(Path(p))]


def _spec_in(folder: Path, name: str) -> ModuleSpec | None:
    spec = PathFinder.find_spec(name, [str(folder)])
    if spec is not None and spec.origin is None:
        # A plain folder, which may hold images, must not hide an installed package of its name.
        others = (finder for finder in sys.meta_path if finder is not _finder)
        if any(finder.find_spec(name, None) for finder in others):
            return None
        spec.submodule_search_locations = [str(folder / name)]
    return spec


def _is_installed(file: Path) -> bool:
    return any(file.is_relative_to(folder) for folder in _INSTALLED)


def _is_oodlake(file: Path) -> bool:
    modules = (module for name, module in list(sys.modules.items()) if name.startswith("oodlake."))
    return any(getattr(module, "__file__", None) == str(file) for module in modules)


def _read(file: Path) -> bytes | None:
    try:
        return file.read_bytes()
    except OSError:
        return None
