"""A local folder of prepared data. Each entry is intact or absent, and is built by one process."""

import contextlib
import dataclasses
import errno
import hashlib
import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from posemb.errors import RunError, UsageError, require
from posemb.system import console, lock, storage

VERSION = 1  # raise it whenever the same input would be prepared differently
MANIFEST = "checksums.json"
# A larger file is read through only if its size or times have changed since it was last checked.
ALWAYS_CHECKED = 1 << 26
REMEDY = "Set data.cache_dir to a local folder with room, or lower data.max_tokens."


def fingerprint(parts: Iterable[object]) -> str:
    return hashlib.sha256(" ".join(map(ascii, parts)).encode()).hexdigest()[:16]


def entry_name(kind: str, *key: object) -> str:
    return f"{kind}-{fingerprint([VERSION, *key])}"


@dataclasses.dataclass(frozen=True)
class Cache:
    root: Path

    @classmethod
    def at(cls, folder: str | None = None) -> "Cache":
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        root = folder or os.environ.get("POSEMB_CACHE_DIR") or home / "posemb" / "data"
        return cls(Path(root).expanduser().absolute())

    def find(self, name: str) -> Path | None:
        """Returns the entry's folder, or None if it is missing or not as it was written."""
        folder = self.root / name
        try:
            written = json.loads((folder / MANIFEST).read_bytes())
            now = {file.name: _described(file, written[file.name]) for file in _files(folder)}
            is_intact = _checksums(now) == _checksums(written)
        except (FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError):
            return None
        if is_intact and now != written:  # it was copied or touched
            with contextlib.suppress(OSError):  # a cache may be read-only
                storage.write_here(storage.locate(folder) / MANIFEST, json.dumps(now).encode())
        return folder if is_intact else None

    def entry(self, name: str, build: Callable[[Path], None]) -> Path:
        """Returns the entry's folder. If there is none, `build` is called to fill an empty one."""
        if folder := self.find(name):
            return folder
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            held = self._wait_for_lock(name)
        except (PermissionError, NotADirectoryError, FileExistsError) as error:
            raise UsageError(f"Cannot write to {self.root}: {error.strerror}. {REMEDY}") from None
        try:
            return self.find(name) or self._build(name, build)
        finally:
            held.release()

    def set_alias(self, alias: str, name: str) -> None:
        """Gives an entry a second name, unless the cache is read-only."""
        if self.meaning_of(alias) != name:
            with contextlib.suppress(OSError):
                storage.write_here(storage.locate(self.root) / alias, name.encode())

    def meaning_of(self, alias: str) -> str | None:
        path = self.root / alias
        return path.read_text("ascii", "replace") if path.is_file() else None

    def _wait_for_lock(self, name: str) -> lock.Lock:
        while True:
            try:
                return lock.acquire(storage.locate(self.root) / f"{name}.lock")
            except lock.InUseError:
                console.note_once(f"Waiting for another process to prepare {self.root / name}.")

    def _build(self, name: str, build: Callable[[Path], None]) -> Path:
        folder, partial = self.root / name, self.root / f"{name}.partial"
        if (folder / MANIFEST).exists():
            console.note(f"{folder} is damaged, so it is prepared again.")
        for leftover in (folder, partial):
            shutil.rmtree(leftover, ignore_errors=True)
        try:
            partial.mkdir()
            build(partial)
            for file in _files(partial):
                with file.open("rb+") as written:
                    os.fsync(written.fileno())
            manifest = {file.name: _described(file) for file in _files(partial)}
            storage.write_here(storage.locate(partial) / MANIFEST, json.dumps(manifest).encode())
            return partial.rename(folder)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                full = f"The disk of {self.root} is full ({error.strerror})."
                raise RunError(f"{full} {REMEDY}") from None
            raise
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def require_room(self, size: int) -> None:
        free = shutil.disk_usage(self.root).free
        require(
            size <= free,
            f"Preparing this corpus needs about {size / 2**30:.2f} GiB in {self.root}, which has "
            f"{free / 2**30:.2f} GiB free. {REMEDY}",
        )


def _files(folder: Path) -> list[Path]:
    return [file for file in folder.iterdir() if file.name != MANIFEST and file.name[0] != "."]


def _described(file: Path, before: dict[str, Any] | None = None) -> dict[str, Any]:
    """A file's checksum and stamp. No write can leave the stamp as it was, since ctime is in it."""
    stat = file.stat()
    stamp = [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    if before and stat.st_size > ALWAYS_CHECKED and before["stamp"] == stamp:
        return before
    checksum = 0
    with file.open("rb") as stream, console.counting_bytes("Checking", stat.st_size) as advance:
        while block := stream.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
            advance(len(block))
    return {"crc32": checksum, "stamp": stamp}


def _checksums(manifest: dict[str, Any]) -> dict[str, tuple[int, int]]:
    return {name: (manifest[name]["stamp"][0], manifest[name]["crc32"]) for name in manifest}
