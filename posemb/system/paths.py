"""Local and remote paths that never mistake a storage error for a missing file."""

import fnmatch
import glob
import os
import stat
from collections.abc import Iterator
from typing import Self

import fsspec.config
from etils import epath
from etils.epath.gpath import PosixGPath

# fsspec would remember a folder's listing for ever, and so miss all that another host then writes.
for _protocol in ("gcs", "s3"):
    fsspec.config.conf.setdefault(_protocol, {})["use_listings_cache"] = False

# These errors mean that the user named a wrong path. Any other OSError is a fault of the storage.
WRONG_PATH = (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)


def is_remote(path: epath.PathLike) -> bool:
    return "://" in os.fspath(path)


class StrictPath(PosixGPath):
    """An epath path without two of epath's habits.

    epath reports a file as missing after any error, and treats glob characters in a folder's name
    as a pattern. Orbax keeps the type of the path that it is given, so it gets these fixes too.
    """

    def exists(self) -> bool:
        return self._is_folder() is not None

    def is_dir(self) -> bool:
        return self._is_folder() is True

    def _is_folder(self) -> bool | None:
        try:
            if is_remote(self):
                return self.stat().is_directory
            return stat.S_ISDIR(os.stat(self).st_mode)  # epath's also looks the owner up
        except (FileNotFoundError, NotADirectoryError):
            return None

    def mkdir(self, mode: int | None = None, parents: bool = False, exist_ok: bool = False) -> None:
        if not (exist_ok and self.is_dir()):  # `os` would say "File exists" after any error
            super().mkdir(mode, parents, exist_ok)

    def glob(self, pattern: str) -> Iterator[Self]:  # type: ignore[override]
        """Globs like a shell, with `**`. Unlike pathlib, it raises if a folder cannot be listed."""
        if not self.is_dir():
            return
        first, slash, rest = pattern.partition("/")
        if not glob.has_magic(first):
            matches = [self / first] if (self / first).exists() else []
        else:
            shown = (p for p in self.iterdir() if first[0] == "." or p.name[0] != ".")
            matches = [p for p in shown if p != self and fnmatch.fnmatchcase(p.name, first)]
        if first == "**" and slash:
            yield from self.glob(rest)
            rest = pattern
        for path in matches:
            yield from path.glob(rest) if slash else [path]
