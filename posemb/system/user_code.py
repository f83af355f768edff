"""A user's file and the local modules that it imports: read and hashed first, and then run."""

import ast
import dataclasses
import functools
import hashlib
import importlib.machinery
import importlib.util
import os
import sys
import sysconfig
import traceback
import types
from collections.abc import Iterator
from pathlib import Path

from posemb.errors import UsageError, require

_imported: dict[str, bytes] = {}  # each local module's content when a user's file last imported it


@dataclasses.dataclass(frozen=True)
class UserCode:
    """The file behind a user's plug-in, as it was when read."""

    path: Path
    content: bytes
    package: str = ""  # the one that its relative imports start from
    imports: tuple[tuple[str, bytes], ...] = ()  # the name and content of each local module

    @classmethod
    def of(cls, path: Path, content: bytes, package: str) -> "UserCode":
        return cls(path, content, package, tuple(sorted(_local_imports(content, package).items())))

    @functools.cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(self.content)
        for name, content in self.imports:
            digest.update(name.encode() + hashlib.sha256(content).digest())
        return digest.hexdigest()

    def run(self) -> types.ModuleType:
        """Runs exactly the bytes that were hashed: a cached import could be an older version."""
        if any(_imported.get(name, content) != content for name, content in self.imports):
            for name, _ in self.imports:
                sys.modules.pop(name, None)
        _imported.update(self.imports)
        name = f"posemb_user_{self.digest[:16]}"
        if name not in sys.modules:
            module = sys.modules[name] = types.ModuleType(name)
            module.__file__, module.__package__ = str(self.path), self.package
            try:
                exec(compile(self.content, str(self.path), "exec"), module.__dict__)
            except Exception as error:
                del sys.modules[name]
                raise UsageError(describe_failure(self.path, error)) from error
        return sys.modules[name]


def absolute(spec: str) -> str:
    home, _, name = spec.rpartition(":")
    return f"{os.path.abspath(os.path.expanduser(home))}:{name}" if home.endswith(".py") else spec


def read_user_code(spec: str) -> UserCode | None:
    """Reads the file that a spec names, without running it. Returns None for a built-in."""
    home, colon, _ = absolute(spec).rpartition(":")
    if not colon:
        return None
    if home.endswith(".py"):
        path = Path(home)
        require(path.is_file(), f"There is no file at {path}. Check the path.")
        return UserCode.of(path, path.read_bytes(), "")
    module = _locate(home)
    if module is None or not module.has_location:
        raise UsageError(
            f"Cannot find the module {home!r}. Install it, add its folder to PYTHONPATH, "
            "or name its file, as in file.py:Name."
        )
    path = Path(str(module.origin))
    return UserCode.of(path, path.read_bytes(), module.parent or "")


def read_copy(path: Path, spec: str) -> UserCode:
    """Reads a copy of the file that a spec names, whose original may be gone."""
    home = spec.rpartition(":")[0]
    module = None if home.endswith(".py") else _locate(home)
    return UserCode.of(path, path.read_bytes(), (module and module.parent) or "")


def describe_failure(path: Path, error: BaseException) -> str:
    """Describes an exception in one line, with the line of the user's file that raised it."""
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
    where = f"{path}, line {lines[-1]}" if lines else str(path)
    return f"{where}: {type(error).__name__}: {error}"


def _locate(name: str) -> importlib.machinery.ModuleSpec | None:
    """Finds a module. `importlib.util.find_spec` alone would run the packages above it."""
    package, dot, _ = name.rpartition(".")
    try:
        if not dot:
            return importlib.util.find_spec(name)
        above = _locate(package)
        folders = above and above.submodule_search_locations
        return importlib.machinery.PathFinder.find_spec(name, list(folders)) if folders else None
    except (ImportError, KeyError, ValueError):
        return None


def _local_imports(content: bytes, package: str) -> dict[str, bytes]:
    """The modules that this source imports, directly or not, other than installed libraries."""
    own_library = package.partition(".")[0]
    sources, seen, waiting = {}, set(), [*_names_imported(content, package)]
    while waiting:
        name = waiting.pop()
        library = name.partition(".")[0]
        if name in seen or library == "posemb":
            continue
        seen.add(name)
        module = _locate(name)
        if module is None or not module.has_location:
            continue
        path = Path(str(module.origin))
        if library == own_library or not _is_installed(path):
            sources[name] = path.read_bytes()
            waiting += _names_imported(sources[name], module.parent)
    return sources


def _is_installed(path: Path) -> bool:
    in_packages = "site-packages" in path.parts or "dist-packages" in path.parts
    return in_packages or path.is_relative_to(sysconfig.get_path("stdlib"))


@functools.cache
def _names_imported(content: bytes, package: str) -> tuple[str, ...]:
    """Every name that an import statement may load as a module, with the packages above it."""

    def names() -> Iterator[str]:
        for node in ast.walk(ast.parse(content)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level <= len(levels):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)

    levels = package.split(".") if package else []
    try:
        dotted = [name.split(".") for name in names()]
    except (SyntaxError, ValueError):  # an extension module, or an error that running it reports
        return ()
    return tuple(".".join(parts[: n + 1]) for parts in dotted for n in range(len(parts)))
