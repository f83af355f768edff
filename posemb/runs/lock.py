"""One command at a time may write to a folder. A command that is killed leaves it free."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator

import filelock
from etils import epath

from posemb import console, hosts
from posemb.errors import RunError, UsageError
from posemb.runs.storage import is_remote

NAME = ".lock"
PATIENCE_SECONDS = 1.0
# On an object store: between renewals of a lease, until an unrenewed one lapses, and for a
# rival's claim to show.
RENEW_SECONDS, LAPSE_SECONDS, SETTLE_SECONDS = 10.0, 60.0, 2.0


class InUseError(UsageError):
    def __str__(self) -> str:
        return f"Another command is using {self.args[0]}. Wait for it, or choose another workdir."


class _FileLock:
    def __init__(self, folder: epath.Path) -> None:
        self.folder, self.lock = folder, filelock.FileLock(os.fspath(folder / NAME))

    def acquire(self) -> None:
        try:
            self.lock.acquire(timeout=PATIENCE_SECONDS)
        except filelock.Timeout:
            raise InUseError(str(self.folder)) from None
        except (PermissionError, NotADirectoryError, FileExistsError) as error:
            raise UsageError(f"Cannot write to {self.folder}: {error}. Choose another.") from None

    def verify(self) -> None:
        """The system holds it for as long as this process lives."""

    def release(self) -> None:
        self.lock.release()


class _Lease:
    """An object that its holder keeps rewriting. It is watched, so no two clocks need agree."""

    def __init__(self, folder: epath.Path) -> None:
        self.folder, self.path = folder, folder / NAME
        self.token, self.released = os.urandom(8).hex(), threading.Event()
        self.renewing = threading.Thread(target=self._renew, daemon=True)

    def _read(self) -> str | None:
        try:
            return self.path.read_text()
        except Exception:  # each backend has its own error for a missing object
            if self.path.exists():
                raise
            return None

    def _write(self) -> None:
        self.path.write_text(f"{self.token} {time.time()}")

    def _is_mine(self) -> bool:
        return (self._read() or "").startswith(self.token)

    def acquire(self) -> None:
        if (seen := self._read()) is not None:
            console.note(f"{self.folder} is claimed. Waiting to see whether its holder lives.")
            deadline = time.monotonic() + LAPSE_SECONDS
            while time.monotonic() < deadline and (now := self._read()) is not None:
                if now != seen:
                    raise InUseError(str(self.folder))
                time.sleep(SETTLE_SECONDS)
        self._write()
        time.sleep(SETTLE_SECONDS)
        if not self._is_mine():
            raise InUseError(str(self.folder))
        self.renewing.start()

    def _renew(self) -> None:
        while not self.released.wait(RENEW_SECONDS):
            with contextlib.suppress(Exception):  # the next renewal may get through
                if not self._is_mine():
                    return
                self._write()

    def verify(self) -> None:
        if not self._is_mine():
            raise RunError(f"Another command has taken over {self.folder}, so this one stops.")

    def release(self) -> None:
        self.released.set()
        self.renewing.join()
        if self._is_mine():
            self.path.unlink()


@contextlib.contextmanager
def held(folder: epath.Path) -> Iterator[Callable[[], None]]:
    """Gives a function that raises if the folder has been taken over meanwhile."""
    lock = _Lease(folder) if is_remote(folder) else _FileLock(folder)
    hosts.by_first(lock.acquire)
    try:
        yield lambda: hosts.by_first(lock.verify)
    finally:
        if hosts.index() == 0:
            lock.release()


def is_held(folder: epath.Path) -> bool:
    """On an object store, a killed command's claim counts until another takes its place."""
    claimed = (folder / NAME).exists()
    if is_remote(folder) or not claimed:
        return claimed
    try:
        with filelock.FileLock(os.fspath(folder / NAME), timeout=0):
            return False
    except filelock.Timeout:
        return True
