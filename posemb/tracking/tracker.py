"""Mirrors a run to wandb. The files are the record, so no failure here may stop the work."""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any, NamedTuple

from etils import epath

from posemb.config.declaring import nest
from posemb.config.schema import Settings
from posemb.runs.provenance import Provenance
from posemb.system import console, hosts
from posemb.tracking import client

FINISH_SECONDS = 60  # Slurm's warning leaves two minutes for this and a save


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

    def __init__(
        self,
        folder: epath.Path,
        settings: Settings,
        provenance: Provenance,
        training: bool,
        variant: str,
    ) -> None:
        """Training goes on under the id that the folder keeps; an evaluation is a new run."""
        self.folder, self.options, self.variant = folder, settings.wandb, variant
        self._arguments: dict[str, Any] = {
            "config": nest(settings.flat) | {"label": provenance.label, "variant": variant},
            "name": f"{settings.name or folder.name} {variant}".strip(),
            "job_type": "train" if training else "eval",
            "id": provenance.wandb_id if training else os.urandom(8).hex(),
            "resume": "allow" if training else None,
        }
        self._history: History | None = None
        self._failed = False

    def log_step(self, record: dict[str, Any]) -> None:
        self.send(lambda history: history.log(Line.of_step(record)))

    def send(self, action: Callable[[History], None]) -> None:
        if self.options.mode != "disabled" and hosts.index() == 0 and not self._failed:
            with self._ignoring_errors():
                self._history = self._history or self._start()
                action(self._history)

    def _start(self) -> History:
        run = client.start(self.options, self.folder, FINISH_SECONDS, **self._arguments)
        if self.options.mode == "online":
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
