"""Files that are either whole or unchanged, whenever the process dies. One host writes them.

An object store has no append, rename or locks, but an upload there is whole or absent.
"""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from etils import epath

from posemb.errors import UsageError, require
from posemb.system import hosts
from posemb.system.paths import StrictPath, is_remote
from posemb.system.text import read_text

PARTIAL = ".partial"


def locate(name: epath.PathLike) -> epath.Path:
    """Turns a folder's name into an absolute local path, or a path in an object store."""
    require(os.fspath(name), "A folder's name is empty. Name a folder.")
    if not is_remote(name):
        return StrictPath(Path(name).expanduser().resolve())
    path = StrictPath(name)
    require(is_remote(path), f"Cannot keep files at {name}. Use a local folder or gs://.")
    return path


def write_here(path: epath.Path, content: bytes) -> None:
    """Writes a file atomically from this host, without waiting for the other hosts."""
    if is_remote(path):
        path.write_bytes(content)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = Path(path.parent, f".{path.name}.{os.getpid()}{PARTIAL}")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_bytes(path: epath.Path, content: bytes) -> None:
    hosts.on_host_zero(lambda: write_here(path, content))


def write_json(path: epath.Path, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=2) + "\n").encode())


def read_json(path: epath.Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UsageError(f"{path} is damaged ({error}). Restore it from a copy.") from None


def children(folder: epath.Path) -> list[epath.Path]:
    """A folder's entries that are not hidden, sorted by name. A missing folder has none."""
    paths = folder.iterdir() if folder.is_dir() else ()
    return sorted(path for path in paths if not path.name.startswith("."))
