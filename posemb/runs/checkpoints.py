"""Reads and writes Orbax checkpoints, in which arrays are stored under their dotted names."""

import contextlib
import errno
import gc
import itertools
import json
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath
from jaxtyping import Array, UInt

from posemb.errors import RunError, UsageError, needing_memory, require
from posemb.models.parameters import named
from posemb.system import console, hosts, storage
from posemb.system.paths import is_remote

Result = TypeVar("Result")
NOTES = "notes"  # an item of plain JSON, beside the arrays
RETRY_SECONDS = (1, 5)  # before each further attempt to read, while the storage fails


class DamagedError(RunError):
    """A checkpoint's files can all be read, but do not hold what was saved."""


class _ReadFailed(Exception):
    """Some host could not read its part, for a reason that is not known yet."""


class _StorageFailed(_ReadFailed):
    """The system gave an error other than "not found"."""


class Checkpoint(NamedTuple):
    step: int
    items: dict[str, Any]  # named trees of arrays, such as the parameters
    notes: dict[str, Any]


def folder_of(run: epath.Path) -> epath.Path:
    return storage.locate(run) / "checkpoints"


def require_storable(run: epath.Path) -> None:
    name = os.fspath(run)
    require(
        name == name.encode(errors="replace").decode(),
        f"Checkpoints need a path that is UTF-8, and {name!a} is not. Choose another workdir.",
    )
    require(
        not (is_remote(run) and set(name) & set("*?[#")),
        f"An object store's client reads *, ?, [ and # as a pattern or a version, so {name} "
        "cannot hold checkpoints. Choose a workdir without them.",
    )


@jax.jit
def _checksums(items: dict[str, Any]) -> dict[str, UInt[Array, ""]]:
    """Sums each item's bits as integers, which gives the same result on any number of devices."""

    def of(x: Array) -> Array:
        bits = jax.lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))
        return bits.sum(dtype=jnp.uint32)

    return {
        name: sum(map(of, jax.tree.leaves(tree)), jnp.uint32(0)) for name, tree in items.items()
    }


def checksums(items: dict[str, Any]) -> dict[str, int]:
    return {name: int(value) for name, value in _checksums(items).items()}


class Checkpoints:
    """Reads a run's checkpoints, and disturbs no command that is writing them."""

    def __init__(self, run: epath.Path) -> None:
        self.path = folder_of(run)

    def steps(self) -> list[int]:
        def finished() -> list[int]:
            numbered = [path for path in storage.children(self.path) if path.name.isdigit()]
            # Orbax commits by a rename on a disk, and by a marker file on an object store.
            return sorted(
                int(path.name)
                for path in numbered
                if not is_remote(path) or (path / "commit_success.txt").exists()
            )

        return hosts.on_host_zero(finished)

    def latest(self) -> int | None:
        return max(self.steps(), default=None)

    def newest(self, like: dict[str, Any], until: int | None = None) -> Checkpoint | None:
        """The newest undamaged checkpoint up to step `until`, shaped and sharded as `like`."""
        steps = [step for step in self.steps() if until is None or step <= until]
        for step in reversed(steps):
            try:
                return read(self.path / str(step), like)
            except DamagedError as error:
                if step == steps[0]:
                    raise RunError(
                        f"{error} There is none before it. Restore it from a copy, or move "
                        f"{self.path} away to train from the start."
                    ) from error
                console.note(f"Warning: {error} Falling back to the one before.")
        return None

    def resume(self, like: dict[str, Any], until: int | None = None) -> Checkpoint | None:
        """As `newest`, but also deletes steps past `until` and moves damaged ones aside."""
        steps, newest = self.steps(), self.newest(like, until)

        def make_way() -> None:
            for step in reversed(steps):
                if until is not None and step > until:
                    (self.path / str(step)).rmtree()
                elif newest and step > newest.step:
                    places = (self.path / f"damaged_{step}_{n}" for n in itertools.count(1))
                    aside = (self.path / str(step)).rename(
                        next(p for p in places if not p.exists())
                    )
                    console.note(f"The damaged checkpoint is kept as {aside}.")

        hosts.on_host_zero(make_way)
        return newest


class Saver(Checkpoints):
    """Saves in the background. Leaving its `with` block waits, and raises if a save failed."""

    def __init__(self, run: epath.Path, kept: int | str, milestones: Collection[int] = ()) -> None:
        """Keeps the newest `kept` checkpoints. `milestones` are steps always saved and kept."""
        super().__init__(run)
        self.milestones, self._step, self._read_back = milestones, 0, False
        policies = ocp.checkpoint_managers
        newest = policies.LatestN(kept if isinstance(kept, int) else None)  # None keeps all
        keep = [newest, policies.CustomSteps(list(milestones))]
        options = ocp.CheckpointManagerOptions(
            preservation_policy=policies.AnyPreservationPolicy(keep), cleanup_tmp_directories=True
        )
        with self._reporting():
            self._manager = ocp.CheckpointManager(self.path, options=options)

    def __enter__(self) -> "Saver":
        self._quiet = quiet()  # a save in the background may fail at any time
        return self

    def __exit__(self, kind: type | None, *details: object) -> None:
        # A save in flight may fail for the same reason as the work did: the first error counts.
        with contextlib.suppress(RunError) if kind else contextlib.nullcontext(), self._reporting():
            self._manager.close()
        if kind is not RunError:  # the threads of a failed save go on logging its error
            self._quiet.close()

    def save(self, checkpoint: Checkpoint) -> None:
        """Returns once the arrays are off the device, so that the next step may overwrite them."""
        self.wait()
        self._step, items, notes = checkpoint
        saves = {name: ocp.args.StandardSave(named(tree)) for name, tree in items.items()}
        saves[NOTES] = ocp.args.JsonSave(notes | {"checksums": checksums(items)})
        with self._reporting():
            self._manager.save(self._step, args=ocp.args.Composite(**saves), force=True)
        if not self._read_back:  # read the first save back, to find unreadable storage early
            self.wait()
            with self._reporting():
                read(self.path / str(self._step), {"parameters": items["parameters"]})
            self._read_back = True

    def check(self) -> None:
        with self._reporting():
            self._manager.check_for_errors()

    def wait(self) -> None:
        with self._reporting():
            self._manager.wait_until_finished()

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            with quiet():
                yield
        except Exception as error:
            raise RunError(
                f"Could not save step {self._step} in {self.path} ({brief(error)}). Earlier "
                "checkpoints are intact; fix the cause and run the command again."
            ) from error


def read(folder: epath.Path, like: dict[str, Any]) -> Checkpoint:
    """Reads a checkpoint, with retries.

    Orbax raises the same errors for damage as for failing storage. Reading the files without it
    tells the two apart.
    """
    files_read = False
    for seconds in (*RETRY_SECONDS, None):
        with quiet():
            try:
                return _read(folder, like)
            except _ReadFailed as error:
                problem, storage_fails = str(error), isinstance(error, _StorageFailed)
            gc.collect()  # the reads that Orbax abandons complain as they go
        read_before = files_read
        try:
            _on_every_host(lambda: _read_every_file(folder))
            files_read = not storage_fails
        except _ReadFailed as error:
            problem, files_read = str(error), False
        if read_before and files_read:
            raise DamagedError(f"Cannot read the checkpoint {folder} ({problem}).")
        if seconds and not files_read:
            time.sleep(seconds)
    raise RunError(
        f"The storage fails when reading the checkpoint {folder} ({problem}). Nothing was "
        "changed; fix the cause and run the command again."
    )


def _read(folder: epath.Path, like: dict[str, Any]) -> Checkpoint:
    def own_part() -> Checkpoint:
        notes, items = json.loads((folder / NOTES / "metadata").read_text()), {}
        # A handler, unlike a checkpointer, waits for no other host.
        with contextlib.closing(ocp.StandardCheckpointHandler()) as reader:
            for name, tree in like.items():
                wanted = named(tree)
                require_fit(wanted, reader.metadata(folder / name).tree)
                values = reader.restore(folder / name, args=ocp.args.StandardRestore(wanted))
                leaves = [values[key] for key in wanted]
                items[name] = jax.tree.unflatten(jax.tree.structure(tree), leaves)
        return Checkpoint(int(folder.name), items, notes)

    checkpoint = _on_every_host(own_part)
    if not checksums(checkpoint.items).items() <= checkpoint.notes.pop("checksums", {}).items():
        raise _ReadFailed("its arrays differ from those that were saved")
    return checkpoint


def _read_every_file(path: epath.Path) -> None:
    if path.is_dir():
        for child in path.iterdir():
            _read_every_file(child)
    else:
        with path.open("rb") as file:
            while file.read(1 << 24):
                pass


def _on_every_host(action: Callable[[], Result]) -> Result:
    """Runs `action` on every host, and fails on all if one fails, so that they stay in step."""
    result, problem, severity = None, "another host failed to", 0
    try:
        with needing_memory("Reading a checkpoint"):
            result = action()
    except (UsageError, RunError):
        raise
    except Exception as error:  # Orbax and the stores' clients have many kinds
        problem = brief(error)
        severity = 1 + (isinstance(error, OSError) and error.errno not in (None, errno.ENOENT))
    if severity := hosts.largest(severity):
        raise (_ReadFailed if severity == 1 else _StorageFailed)(problem)
    return cast(Result, result)


def quiet() -> contextlib.ExitStack:
    """Silences Orbax's tracebacks until the result is closed. posemb reports errors in one line."""
    restoring = contextlib.ExitStack()
    for logger in map(logging.getLogger, ("absl", "asyncio")):
        restoring.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
    restoring.callback(setattr, sys, "unraisablehook", sys.unraisablehook)
    sys.unraisablehook = lambda unraisable: None
    return restoring


def brief(error: Exception) -> str:
    """The error's first line, without the settings and source locations that TensorStore adds."""
    return (
        re.split(r"\. See full| \[source locations|\n", str(error).strip())[0]
        or type(error).__name__
    )


def require_fit(wanted: dict[str, Any], stored: dict[str, Any]) -> None:
    misfits = [
        *(f"{name} is not in the checkpoint" for name in wanted if name not in stored),
        *(f"{name} would go unused" for name in stored if name not in wanted),
        *(
            f"{name} is {tuple(stored[name].shape)}, not {x.shape}"
            for name, x in wanted.items()
            if name in stored and tuple(stored[name].shape) != x.shape
        ),
    ]
    require(
        not misfits,
        f"The saved weights do not fit this model: {'; '.join(misfits)}. Keep the method and "
        "the options that decide its parameters, or train a new run.",
    )
