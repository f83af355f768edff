"""Lists the file operations that Python makes under a folder, and makes chosen ones fail.

TensorStore moves the arrays' bytes in C++, out of this reach.
"""

import builtins
import collections
import contextlib
import io
import os
import re
import threading
from typing import NamedTuple

import pytest

CHANGING = ("mkdir", "rename", "replace", "unlink", "remove", "rmdir", "fsync")
LOOKING = ("stat", "lstat", "listdir", "scandir")


class Operation(NamedTuple):
    name: str
    path: str  # within the folder, with its random parts masked
    earlier: int  # operations of this name on this path

    @property
    def changes(self):
        return self.name in (*CHANGING, "create", "write")


class File:
    def __init__(self, file, meet):
        self._file, self._meet = file, meet

    def __getattr__(self, name):
        return getattr(self._file, name)

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self._file.close()

    def __iter__(self):
        self._meet("read")
        return iter(self._file)

    def read(self, *size):
        self._meet("read")
        return self._file.read(*size)

    def write(self, content):
        """A write that fails has written some."""
        half = len(content) // 2
        self._file.write(content[:half])
        self._meet("write")
        return half + self._file.write(content[half:])


@contextlib.contextmanager
def watching(root, error_for=lambda operation: None):
    """Gives the list of operations. `error_for` gives an errno for each that should fail."""
    seen, counts, counting = [], collections.Counter(), threading.Lock()

    def inside(path, folder=None):
        if isinstance(path, int) or folder is not None:
            opened = os.readlink(f"/proc/self/fd/{path if folder is None else folder}")
            path = opened if folder is None else os.path.join(opened, path)
        path = os.path.abspath(os.fsdecode(path))
        return path if f"{path}/".startswith(f"{root}/") else None

    def meet(name, path):
        if path is None:
            return
        masked = re.sub(r"\d+(?=\.partial)|[0-9a-f]{16,}", "#", os.path.relpath(path, root))
        with counting:
            operation = Operation(name, masked, counts[name, masked])
            counts[name, masked] += 1
            seen.append(operation)
        if number := error_for(operation):
            raise OSError(number, os.strerror(number), path)

    def watched(name, real):
        def call(path=".", *arguments, **options):
            kind = name
            if name == "open" and (arguments or [options.get("flags")])[0] & os.O_CREAT:
                kind = "create"
            meet(kind, inside(path, options.get("dir_fd")))
            return real(path, *arguments, **options)

        return call

    def open_file(file, mode="r", *arguments, real=io.open, **options):
        path = inside(file)
        meet("open" if mode.strip("bt") == "r" else "create", path)
        opened = real(file, mode, *arguments, **options)
        return File(opened, lambda name: meet(name, path)) if path else opened

    with pytest.MonkeyPatch.context() as patch:
        for name in (*CHANGING, *LOOKING, "open"):
            patch.setattr(os, name, watched(name, getattr(os, name)))
        for module in (io, builtins):
            patch.setattr(module, "open", open_file)
        yield seen
