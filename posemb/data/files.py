"""Finds the files that a path or a glob names, on this machine or in an object store."""

import dataclasses
import os
import zlib
from collections.abc import Iterator

from etils import epath

from posemb.errors import UsageError, require
from posemb.system.paths import WRONG_PATH, StrictPath, is_remote

SCHEMES = ("gs://", "s3://", "az://", "hf://")  # those of etils.epath
# What file managers and archivers leave behind, besides names that start with a dot.
LITTER = {"thumbs.db", "desktop.ini", "__macosx", "_success"}


@dataclasses.dataclass(frozen=True)
class File:
    path: str
    size: int
    version: str  # changes whenever the content does

    @classmethod
    def at(cls, path: str) -> "File":
        try:
            if not is_remote(path):
                local = os.stat(path)
                return cls(path, local.st_size, f"{local.st_mtime_ns} {local.st_ctime_ns}")
            stat = epath.Path(path).stat()
            if stat.mtime:
                return cls(path, stat.length, str(stat.mtime))
            with epath.Path(path).open("rb") as file:  # this store has no modification times
                return cls(path, stat.length, str(zlib.crc32(file.read(1 << 16))))
        except WRONG_PATH as error:
            reason = error.strerror or type(error).__name__
            raise UsageError(f"Cannot read {path}: {reason}. Check the path.") from None


def absolute(path: str) -> str:
    """Makes a local path absolute. A remote one is checked for a supported scheme."""
    if not is_remote(path):
        return os.path.abspath(os.path.expanduser(path))
    require(
        path.startswith(SCHEMES),
        f"Cannot read {path}. Download it first, or use one of {', '.join(SCHEMES)}.",
    )
    return path


def find_files(source: str, cache: str) -> tuple[list[File], list[str]]:
    """Returns the files sorted by name, and notes on those left out. It skips `cache`."""
    try:
        matches = _matches(source)
    except (ImportError, NotImplementedError) as error:
        raise UsageError(f"Cannot list {source}: {error}") from None
    require(
        matches,
        f"There is no corpus at {source}. Give 'builtin', a file, a folder, a glob, tfds:NAME "
        "or hf:OWNER/NAME.",
    )
    left_out: dict[str, list[str]] = {"hidden": [], "run": []}
    paths = {str(path) for match in matches for path in _walk(match, left_out["hidden"])}
    # Runs and caches kept among the text would otherwise change the corpus that they came from.
    folders = {folder for path in paths for folder in _parents(path)}
    runs = {folder for folder in folders if _holds_run(StrictPath(folder))}
    left_out["run"] = [path for path in paths if not runs.isdisjoint(_parents(path))]
    kept = sorted(p for p in paths.difference(left_out["run"]) if cache not in _parents(p))
    notes = [
        f"Left out {len(names)} {kind} file(s), such as {min(names)}."
        for kind, names in left_out.items()
        if names
    ]
    return [File.at(path) for path in kept], notes


def _matches(source: str) -> list[epath.Path]:
    """Takes the longest prefix of `source` that exists literally, and the rest as a glob."""
    name = next((path for path in (source, *_parents(source)) if StrictPath(path).exists()), "")
    if name == source:
        return [StrictPath(source)]
    return list(StrictPath(name or "/").glob(source[len(name) + 1 :]))


def _walk(path: epath.Path, hidden: list[str]) -> Iterator[epath.Path]:
    if not path.is_dir():
        yield path
        return
    for child in path.iterdir():
        if child.name.startswith(".") or child.name.lower() in LITTER:
            hidden.append(str(child))
        elif child != path:  # a store may list a folder's own placeholder
            yield from _walk(child, hidden)


def _parents(path: str) -> Iterator[str]:
    while (path := path.rpartition("/")[0]) and not path.endswith("/"):
        yield path


def _holds_run(folder: epath.Path) -> bool:
    return (folder / "provenance.json").exists() and (folder / "tokenizer").is_dir()
