"""Orbax, behind one small door. Arrays are stored under their dotted names."""

from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from posemb.errors import RunError, require
from posemb.models.parameters import named

KEPT = 2


class Checkpoints:
    """Each step holds named items, such as the parameters and the optimiser's moments."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "checkpoints"

    def _manager(self, writing: bool) -> ocp.CheckpointManager:
        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.LatestN(KEPT) if writing else None,
            enable_async_checkpointing=False,
            create=writing,
            cleanup_tmp_directories=writing,  # a reader must not disturb a live run
        )
        return ocp.CheckpointManager(self.path, options=options)

    def latest(self) -> int | None:
        if not self.path.is_dir():
            return None
        with self._manager(writing=False) as manager:
            return manager.latest_step()

    def save(self, step: int, items: dict[str, Any]) -> None:
        saves = {name: ocp.args.StandardSave(named(tree)) for name, tree in items.items()}
        try:
            with self._manager(writing=True) as manager:
                manager.save(step, args=ocp.args.Composite(**saves), force=True)
        except (OSError, ValueError) as error:
            raise RunError(
                f"Could not save step {step} in {self.path}: {error}. Earlier checkpoints are "
                "intact; fix the cause and run the command again."
            ) from error

    def restore(self, step: int, item: str, like: Any) -> Any:
        """The stored item, in the structure and on the devices of `like`."""
        wanted, path = named(like), self.path / str(step) / item
        with ocp.StandardCheckpointer() as reader:
            try:
                stored = reader.handler.metadata(epath.Path(path)).tree
                misfits = _misfits(wanted, stored)
                values = {} if misfits else reader.restore(path, wanted)
            except Exception as error:  # Orbax reports damage with many kinds of error
                raise RunError(
                    f"Cannot read the checkpoint {path.parent} ({type(error).__name__}). Restore "
                    "it, or move it away to use the one before."
                ) from error
        require(
            not misfits,
            f"The saved weights do not fit this model: {'; '.join(misfits)}. Keep the method and "
            "the options that decide its parameters, or train a new run.",
        )
        return jax.tree.unflatten(jax.tree.structure(like), [values[name] for name in wanted])


def _misfits(wanted: dict[str, Any], stored: dict[str, Any]) -> list[str]:
    return [
        *(f"{name} is not in the checkpoint" for name in wanted if name not in stored),
        *(f"{name} would go unused" for name in stored if name not in wanted),
        *(
            f"{name} is {tuple(stored[name].shape)}, not {x.shape}"
            for name, x in wanted.items()
            if name in stored and tuple(stored[name].shape) != x.shape
        ),
    ]
