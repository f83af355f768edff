"""Mirrors a run to wandb. The files are the record, so no failure here may stop the work."""

import contextlib
import itertools
import os
import signal
from collections.abc import Callable, Iterator, Mapping
from types import TracebackType
from typing import Any, NamedTuple

from etils import epath

from posemb import console, hosts, storage
from posemb.runs import wandb_client
from posemb.runs.provenance import read_provenance

FINISH_SECONDS = 60  # Slurm's warning leaves two minutes for this and a save
DELETED = "previously created and deleted"  # in the server's refusal of an id


def start_run(
    options: Mapping[str, Any], folder: epath.Path, patience: float, id: str, **arguments: Any
) -> Any:
    """Starts the first of `id`, `id-2`, `id-3` and so on that was not deleted in wandb.

    The client retries a deleted id for 90 seconds before it says so, so the folder remembers them.
    """
    record = folder / "wandb" / "deleted_ids.json"
    deleted = storage.read_json(record) if record.exists() else []
    for candidate in itertools.chain([id], (f"{id}-{n}" for n in itertools.count(2))):
        if candidate in deleted:
            continue
        try:
            return wandb_client.start(options, folder, patience, id=candidate, **arguments)
        except Exception as error:  # wandb has many kinds, with no common base
            if DELETED not in str(error):
                raise
        console.note(f"The wandb run {candidate} was deleted, so a new one takes its place.")
        deleted.append(candidate)
        storage.write_json(record, deleted)


class Line(NamedTuple):
    """One row of wandb history. The x axis is a field, since wandb's own `step` cannot go back."""

    axis: str
    place: int
    values: dict[str, Any]

    @classmethod
    def of_step(cls, record: dict[str, Any]) -> "Line":
        values = {f"train/{name}": value for name, value in record.items() if name != "step"}
        return cls("step", record["step"], values)


class History:
    """Logs lines to a wandb run, and tells it what each is drawn against."""

    def __init__(self, run: Any) -> None:
        self.run = run
        self._prefixes: set[str] = set()

    def define(self, line: Line) -> None:
        for prefix in {name.partition("/")[0] for name in line.values} - self._prefixes:
            self.run.define_metric(line.axis, hidden=True)
            self.run.define_metric(f"{prefix}/*", step_metric=line.axis)
            self._prefixes.add(prefix)

    def log(self, line: Line) -> None:
        self.define(line)
        self.run.log({line.axis: line.place} | line.values)


class Tracker:
    """A command's wandb run, which the first host starts when there is first something to log."""

    def __init__(self, folder: epath.Path, config: dict[str, Any], **arguments: Any) -> None:
        self.folder, self.config, self._arguments = folder, config, arguments
        self._history: History | None = None
        self._failed = False

    @classmethod
    def of_run(
        cls,
        folder: epath.Path,
        training: bool = False,
        config: dict[str, Any] | None = None,
        variant: str = "",
    ) -> "Tracker":
        """Training goes on under the id that the folder keeps; an evaluation is a new run."""
        provenance = read_provenance(folder)
        config = config or storage.read_json(folder / "config.json")
        return cls(
            folder,
            config | {"label": provenance["label"], "variant": variant},
            name=f"{folder.name} {variant}".strip(),
            job_type="train" if training else "eval",
            id=provenance["wandb_id"] if training else os.urandom(8).hex(),
            resume="allow" if training else None,
        )

    def log_step(self, record: dict[str, Any]) -> None:
        self.send(lambda history: history.log(Line.of_step(record)))

    def send(self, action: Callable[[History], None]) -> None:
        if self.config["wandb"]["mode"] != "disabled" and hosts.index() == 0 and not self._failed:
            with self._ignoring_errors():
                self._history = self._history or self._start()
                action(self._history)

    def _start(self) -> History:
        options, arguments = self.config["wandb"], self._arguments | {"config": self.config}
        run = start_run(options, self.folder, FINISH_SECONDS, **arguments)
        if options["mode"] == "online":
            console.note(f"{self.folder.name}: in wandb at {run.url}")
        return History(run)

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._history is None:
            return
        run = self._history.run
        with self._ignoring_errors():
            if not isinstance(error, KeyboardInterrupt):
                run.finish(exit_code=int(error is not None))
            elif getattr(error, "number", None) == signal.SIGTERM:
                run.mark_preempting()  # wandb heeds it only if the code is not 0
                run.finish(exit_code=128 + signal.SIGTERM)
            else:
                run.finish(exit_code=0)

    @contextlib.contextmanager
    def _ignoring_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._failed:
                console.note(
                    f"wandb failed ({error}). Going on without it: {self.folder} holds every "
                    "result, and `posemb report --wandb` can upload them later."
                )
            self._failed = True
