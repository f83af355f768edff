"""A sweep as a numbered list of resumable tasks, and the state of each, kept in its folder."""

import collections
import dataclasses
import hashlib
import json
from typing import Any, Literal

from etils import epath

from posemb.config.keys import Flat
from posemb.errors import require
from posemb.report.merge import TUNING, find_runs
from posemb.runs import lock, storage
from posemb.runs.metrics import Metrics
from posemb.runs.results import RESULTS
from posemb.sweeps.spec import Sweep, name_of

# Trials have a seed of their own, so that no reported run is the one that was picked for its luck.
TUNING_SEED = 2**31
SETTLED = ("finished", "diverged")


@dataclasses.dataclass(frozen=True)
class Task:
    kind: Literal["trial", "run", "evaluation"]
    name: str
    folder: epath.Path | None  # None for a run whose name includes the values that tuning picks
    point: Flat = dataclasses.field(default_factory=dict)
    own: Flat = dataclasses.field(default_factory=dict)  # the seed, and a trial's values


@dataclasses.dataclass(frozen=True)
class Pick:
    """The trial with the lowest validation loss."""

    values: Flat
    loss: float
    at_edge: list[str]  # the keys whose best value is the lowest or highest one tried


class Board:
    def __init__(self, sweep: Sweep, root: epath.Path) -> None:
        self.sweep, self.root = sweep, root
        self._picks: dict[str, Pick | None] = {}
        self.tasks = self._evaluations() if sweep.runs else self._trainings()
        # Some file systems ignore case.
        for name, count in collections.Counter(t.name.lower() for t in self.tasks).items():
            require(count == 1, f"The sweep lists {name} twice. Keep one.")

    def _trainings(self) -> list[Task]:
        def task(kind: Any, point: Flat, own: Flat, name: str) -> Task:
            tuned = kind == "run" and self.sweep.tune
            return Task(kind, name, None if tuned else self.root / name, point, own)

        trials = [
            task(
                "trial", point, trial | {"seed": TUNING_SEED}, f"{TUNING}/{name_of(point | trial)}"
            )
            for point in self.sweep.points
            for trial in self.sweep.trials
        ]
        return trials + [
            task("run", point, {"seed": seed}, name_of(point | {"seed": seed}))
            for seed in self.sweep.seeds
            for point in self.sweep.points
        ]

    def _evaluations(self) -> list[Task]:
        """One task per run, since a run's tables take one writer at a time."""
        runs = find_runs([storage.locate(name) for name in self.sweep.runs])
        names = [run.name for run in runs]
        return [
            Task(
                "evaluation", run.name if names.count(run.name) == 1 else name_of({"run": run}), run
            )
            for run in runs
        ]

    def trials_of(self, point: Flat) -> list[Task]:
        return [task for task in self.tasks if task.kind == "trial" and task.point == point]

    def pick(self, point: Flat) -> Pick | None:
        """None until every trial has settled, or if all of them diverged."""
        name = name_of(point)
        self._picks[name] = self._picks.get(name) or self._pick(point)
        return self._picks[name]

    def _pick(self, point: Flat) -> Pick | None:
        states = [(task, self.state(task)[0]) for task in self.trials_of(point)]
        finished = [task for task, state in states if state == "finished"]
        if not finished or any(state not in SETTLED for _, state in states):
            return None
        losses = [Metrics(self.folder(task)).read()[-1]["validation_loss"] for task in finished]
        best = finished[losses.index(min(losses))]
        values = {key: best.own[key] for key in self.sweep.tune}
        at_edge = [
            key
            for key, tried in self.sweep.tune.items()
            if all(type(value) in (int, float) for value in tried)
            and values[key] in (min(tried), max(tried))
        ]
        return Pick(values, min(losses), at_edge)

    def overrides(self, task: Task) -> Flat | None:
        """On top of the base config. None while the tuning that decides them is open."""
        if task.kind != "run" or not self.sweep.tune:
            return task.point | task.own
        pick = self.pick(task.point)
        return None if pick is None else task.point | pick.values | task.own

    def folder(self, task: Task) -> epath.Path:
        """A wider tuning grid may have another winner, whose runs then get folders of their own."""
        return task.folder or self.root / name_of(self.overrides(task) or task.point | task.own)

    def _digest(self, task: Task) -> str:
        asked = self.sweep.points if task.kind == "evaluation" else self.overrides(task)
        return hashlib.sha256(
            json.dumps([self.sweep.base, asked], sort_keys=True).encode()
        ).hexdigest()

    def _state_path(self, task: Task) -> epath.Path:
        return self.root / "states" / f"{task.name}.json"

    def record(self, task: Task, state: str, detail: str = "") -> None:
        outcome = {"state": state, "detail": detail, "config": self._digest(task)}
        storage.write_json(self._state_path(task), outcome)

    def state(self, task: Task) -> tuple[str, str]:
        """One of waiting, running, stopped, failed, diverged and finished, and some detail."""
        path, folder = self._state_path(task), self.folder(task)
        outcome = storage.read_json(path) if path.exists() else {}
        state = outcome.get("state") if outcome.get("config") == self._digest(task) else None
        record = "metrics.jsonl" if task.kind == "trial" else RESULTS.name
        if state in SETTLED and (folder / record).exists():
            return state, outcome["detail"]
        steps = [] if task.kind == "evaluation" else Metrics(folder).read()[-1:]
        reached = "".join(f"at step {line['step']}" for line in steps)
        if state == "failed":
            return state, outcome["detail"]
        if lock.is_held(folder):
            return "running", reached
        return "stopped" if steps else "waiting", reached

    def unsettled(self, *kinds: str) -> list[int]:
        return [
            number
            for number, task in enumerate(self.tasks)
            if (not kinds or task.kind in kinds) and self.state(task)[0] not in SETTLED
        ]
