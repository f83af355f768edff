"""One command at a time may write to a folder. A command that is killed leaves it free."""

import contextlib
import errno
import os
import threading
import time
from collections.abc import Callable, Iterator

import filelock
from etils import epath

from posemb.errors import RunError, UsageError
from posemb.system import console, hosts
from posemb.system.paths import is_remote
from posemb.system.storage import locate, write_here

NAME = ".lock"
PATIENCE_SECONDS = 1.0
# A lease's times: between renewals, until it lapses without one, and for a competing claim
# to become visible.
RENEW_SECONDS, LAPSE_SECONDS, SETTLE_SECONDS = 10.0, 60.0, 2.0
# Mount options of Lustre and NFS under which a lock is seen by one node alone.
LOCAL_LOCKS = {"localflock", "local_lock=all", "local_lock=flock"}
MOUNTS = "/proc/self/mounts"


class InUseError(UsageError):
    pass


def _in_use(path: epath.Path) -> InUseError:
    return InUseError(
        f"Another command is using {path.parent}, and holds the lock {path.name} there. "
        "Wait for it, or choose another workdir."
    )


class _Lease:
    """A lock file that its holder keeps rewriting. Others watch it, so clocks may differ."""

    def __init__(self, path: epath.Path) -> None:
        self.folder, self.path = path.parent, path
        self.token, self.released = os.urandom(8).hex(), threading.Event()
        self.renewing = threading.Thread(target=self._renew, daemon=True)

    def claim(self) -> bytes | None:
        try:
            return self.path.read_bytes() or None  # a released file lock leaves an empty file
        except Exception:  # each backend has its own error for a missing object
            if self.path.exists():
                raise
            return None

    def _write(self) -> None:
        write_here(self.path, f"{self.token} {time.time()}".encode())

    def _is_mine(self) -> bool:
        return (self.claim() or b"").startswith(self.token.encode())

    def acquire(self) -> None:
        if (seen := self.claim()) is not None:
            console.note_once(f"{self.path} is claimed. Waiting to see if its holder still runs.")
            deadline = time.monotonic() + LAPSE_SECONDS
            while time.monotonic() < deadline and (now := self.claim()) is not None:
                if now != seen:
                    raise _in_use(self.path)
                time.sleep(SETTLE_SECONDS)
        self._write()
        time.sleep(SETTLE_SECONDS)
        if not self._is_mine():
            raise _in_use(self.path)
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


Lock = filelock.BaseFileLock | _Lease


def _has_locks_for_all_nodes(path: epath.Path) -> bool:
    if is_remote(path):
        return False
    options = ""
    with contextlib.suppress(FileNotFoundError), open(MOUNTS, errors="surrogateescape") as table:
        # The table spells a space as \\040. Of two mounts at one place, the later is on top.
        mounts = {line.split()[1].replace("\\040", " "): line.split()[3] for line in table}
        options = next((mounts[str(f)] for f in path.parents if str(f) in mounts), "")
    return LOCAL_LOCKS.isdisjoint(options.split(","))


def _file_lock(path: epath.Path, seconds: float) -> filelock.BaseFileLock | None:
    """Acquires a file lock, or returns None if this file system has none that all nodes see."""
    if not _has_locks_for_all_nodes(path):
        return None
    # filelock's fallback is a marker file, which a killed job would leave in every node's way.
    lock = filelock.FileLock(os.fspath(path), fallback_to_soft=False)
    try:
        lock.acquire(timeout=seconds)
    except filelock.Timeout:
        raise _in_use(path) from None
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.EOPNOTSUPP):
            raise
        return None
    return lock


def acquire(path: epath.Path) -> Lock:
    """Takes the lock for this host alone. The caller must release it."""
    if not is_remote(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except (PermissionError, NotADirectoryError, FileExistsError) as error:
            raise UsageError(f"Cannot write to {path.parent}: {error}. Choose another.") from None
    if lock := _file_lock(path, PATIENCE_SECONDS):
        return lock
    lease = _Lease(path)
    lease.acquire()
    return lease


@contextlib.contextmanager
def held(folder: epath.Path) -> Iterator[Callable[[], None]]:
    """Locks a folder, and yields a function that raises if another command has taken it over."""
    locks = []  # only the first host has one
    hosts.on_host_zero(lambda: locks.append(acquire(locate(folder) / NAME)))
    leases = [lock for lock in locks if isinstance(lock, _Lease)]  # a file lock cannot be lost
    try:
        yield lambda: hosts.on_host_zero(lambda: leases[0].verify() if leases else None)
    finally:
        for lock in locks:
            lock.release()


def require_free(folder: epath.Path) -> None:
    """Fails early if the folder is locked. Leases are skipped, as testing one takes a minute."""

    def check() -> None:
        path = locate(folder) / NAME
        if path.exists() and (lock := _file_lock(path, 0)):
            lock.release()

    hosts.on_host_zero(check)


def is_held(folder: epath.Path) -> bool:
    """Whether a command holds the folder. A killed command's lease counts until it is replaced."""
    path = locate(folder) / NAME
    try:
        lock = _file_lock(path, 0) if path.exists() else None
    except InUseError:
        return True
    if lock:
        lock.release()
    return not lock and _Lease(path).claim() is not None
