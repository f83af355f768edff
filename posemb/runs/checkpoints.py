"""Orbax, behind one small door. Arrays are stored under their dotted names."""

import contextlib
import gc
import json
import logging
import re
import sys
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath
from jaxtyping import Array, UInt

from posemb import console, hosts
from posemb.errors import RunError, UsageError, require
from posemb.models.parameters import named
from posemb.runs import storage

KEPT = 2
NOTES = "notes"  # an item of plain JSON, beside the arrays


class DamagedError(RunError):
    pass


class Checkpoint(NamedTuple):
    step: int
    items: dict[str, Any]  # named trees of arrays, such as the parameters
    notes: dict[str, Any]


def folder_of(run: epath.Path) -> epath.Path:
    return epath.Path(run) / "checkpoints"


@jax.jit
def _checksums(items: dict[str, Any]) -> dict[str, UInt[Array, ""]]:
    """Sums of bit patterns, which wrap round alike on any number of devices."""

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
                if not storage.is_remote(path) or (path / "commit_success.txt").exists()
            )

        return hosts.by_first(finished)

    def latest(self) -> int | None:
        return max(self.steps(), default=None)

    def newest(self, like: dict[str, Any], until: int | None = None) -> Checkpoint | None:
        """The newest sound one up to a step, in the structure and on the devices of `like`."""
        steps = [step for step in self.steps() if until is None or step <= until]
        for step in reversed(steps):
            try:
                return self._read(step, like)
            except DamagedError as error:
                if step == steps[0]:
                    raise RunError(
                        f"{error} There is none before it. Restore it from a copy, or move "
                        f"{self.path} away to train from the start."
                    ) from error
                console.note(f"Warning: {error} Falling back to the one before.")
        return None

    def _read(self, step: int, like: dict[str, Any]) -> Checkpoint:
        folder = self.path / str(step)
        with _quiet():
            try:
                return _read(folder, like)
            except UsageError:
                raise
            except Exception as error:  # Orbax reports damage with many kinds of error
                problem = _brief(error)
            gc.collect()  # the reads that Orbax abandons complain as they go
        raise DamagedError(f"Cannot read the checkpoint {folder} ({problem}).")

    def discard_after(self, step: int) -> None:
        """Those that a run has fallen back from, whose steps it is about to take again."""
        later = [self.path / str(n) for n in reversed(self.steps()) if n > step]
        hosts.by_first(lambda: [path.rmtree() for path in later])


def _read(folder: epath.Path, like: dict[str, Any]) -> Checkpoint:
    notes, items = json.loads((folder / NOTES / "metadata").read_text()), {}
    with ocp.StandardCheckpointer() as reader:
        for name, tree in like.items():
            wanted = named(tree)
            require_fit(wanted, reader.handler.metadata(folder / name).tree)
            values = reader.restore(folder / name, wanted)
            items[name] = jax.tree.unflatten(jax.tree.structure(tree), [values[k] for k in wanted])
    if not checksums(items).items() <= notes.pop("checksums").items():
        raise ValueError("its arrays differ from those that were saved")
    return Checkpoint(int(folder.name), items, notes)


class Saver:
    """Saves in the background. Leaving its `with` block waits, and raises if a save failed."""

    def __init__(self, run: epath.Path, also_keep: Collection[int] = ()) -> None:
        self.path, self._step = folder_of(run), 0
        policies = ocp.checkpoint_managers
        keep = [policies.LatestN(KEPT), policies.CustomSteps(list(also_keep))]
        options = ocp.CheckpointManagerOptions(
            preservation_policy=policies.AnyPreservationPolicy(keep), cleanup_tmp_directories=True
        )
        with self._reporting():
            self._manager = ocp.CheckpointManager(self.path, options=options)

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, kind: type | None, *details: object) -> None:
        # A save in flight may fail for the same reason as the work did: the first error counts.
        with contextlib.suppress(RunError) if kind else contextlib.nullcontext(), self._reporting():
            self._manager.close()

    def save(self, checkpoint: Checkpoint) -> None:
        """Returns once the arrays are off the device, so that the next step may overwrite them."""
        self.wait()
        self._step, items, notes = checkpoint
        saves = {name: ocp.args.StandardSave(named(tree)) for name, tree in items.items()}
        saves[NOTES] = ocp.args.JsonSave(notes | {"checksums": checksums(items)})
        with self._reporting():
            self._manager.save(self._step, args=ocp.args.Composite(**saves), force=True)

    def check(self) -> None:
        with self._reporting():
            self._manager.check_for_errors()

    def wait(self) -> None:
        with self._reporting():
            self._manager.wait_until_finished()

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            with _quiet():
                yield
        except Exception as error:
            raise RunError(
                f"Could not save step {self._step} in {self.path} ({_brief(error)}). Earlier "
                "checkpoints are intact; fix the cause and run the command again."
            ) from error


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Orbax logs tracebacks for the errors that are reported here in one line."""
    loggers = [logging.getLogger(name) for name in ("absl", "asyncio")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    hook, sys.unraisablehook = sys.unraisablehook, lambda unraisable: None
    try:
        yield
    finally:
        sys.unraisablehook = hook
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def _brief(error: Exception) -> str:
    """TensorStore appends its settings and source locations."""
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
