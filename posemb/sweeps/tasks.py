"""A sweep as a numbered list of resumable tasks, and the state of each, kept in its folder."""

import collections
import dataclasses
import hashlib
import json
from typing import Any, Literal

from etils import epath

from posemb.config import stages
from posemb.config.declaring import Flat
from posemb.errors import require
from posemb.report.write import TUNING, find_runs
from posemb.runs.metrics import Metrics
from posemb.runs.results import DOCUMENTS, RESULTS
from posemb.sweeps.spec import Sweep, name_of
from posemb.system import lock, storage

# Trials have a seed of their own, so that no reported run is the one that was picked for its luck.
TUNING_SEED = 2**31
SETTLED = ("finished", "diverged")
WAVES = (("trial",), ("run", "evaluation"))  # the kinds of task, in the order that they run
STATES = "states"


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


def _trainings(sweep: Sweep, root: epath.Path) -> list[Task]:
    def task(kind: Any, point: Flat, own: Flat, name: str) -> Task:
        tuned = kind == "run" and sweep.tune
        return Task(kind, name, None if tuned else root / name, point, own)

    trials = [
        task("trial", point, trial | {"seed": TUNING_SEED}, f"{TUNING}/{name_of(point | trial)}")
        for point in sweep.points
        for trial in sweep.trials
    ]
    runs = [(point, {"seed": seed}) for seed in sweep.seeds for point in sweep.points]
    if any(stages.split(sweep.base | point)[1][1:] for point in sweep.points):
        # Workers then start on different seeds, and so seldom wait for a stage that they share.
        runs = [(point, {"seed": seed}) for point in sweep.points for seed in sweep.seeds]
    return trials + [task("run", point, own, name_of(point | own)) for point, own in runs]


def _evaluations(sweep: Sweep) -> list[Task]:
    """Makes one task per run, since a run's tables take one writer at a time."""
    runs = find_runs([storage.locate(name) for name in sweep.runs])
    uses = collections.Counter(run.name.lower() for run in runs)
    return [
        Task("evaluation", run.name if uses[run.name.lower()] == 1 else name_of({"run": run}), run)
        for run in runs
    ]


class Board:
    """A sweep's tasks and their states. A task is settled once it has finished or diverged."""

    def __init__(self, sweep: Sweep, root: epath.Path, tasks: list[Task] | None = None) -> None:
        self.sweep, self.root = sweep, root
        self.tasks = tasks or (_evaluations(sweep) if sweep.runs else _trainings(sweep, root))
        # Some file systems ignore case.
        for name, count in collections.Counter(t.name.lower() for t in self.tasks).items():
            require(count == 1, f"The sweep lists {name} twice. Keep one.")
        # The trials, the unsettled trials and the picks are all keyed by a point's name.
        self._trials: dict[str, list[Task]] = collections.defaultdict(list)
        for trial in self.of_kind("trial"):
            self._trials[name_of(trial.point)].append(trial)
        self._awaited = {name: list(trials) for name, trials in self._trials.items()}
        self._keys: dict[str, str] = {}  # by task, for those whose inputs have been read
        self._picks: dict[str, Pick | None] = {}

    def narrowed(self, task: Task) -> "Board":
        """Returns a small board for a worker: this task, last, after any trials that it needs."""
        points = self.sweep.points if task.kind == "evaluation" else ()
        tune = self.sweep.tune if task.kind == "run" else {}
        sweep = dataclasses.replace(self.sweep, points=points, tune=tune, seeds=(), runs=())
        board = Board(sweep, self.root, [*(self.trials_of(task.point) if tune else ()), task])
        board._keys = {t.name: self._keys[t.name] for t in board.tasks if t.name in self._keys}
        return board

    def of_kind(self, *kinds: str) -> list[Task]:
        return [task for task in self.tasks if task.kind in kinds]

    def trials_of(self, point: Flat) -> list[Task]:
        return self._trials[name_of(point)]

    def pick(self, point: Flat) -> Pick | None:
        """The point's best trial, or None if some are unsettled or all of them diverged."""
        name = name_of(point)
        awaited = self._awaited[name]
        while awaited and self.is_settled(awaited[-1]):
            awaited.pop()
        if not awaited and name not in self._picks:
            self._picks[name] = self._pick(point)
        return self._picks.get(name)

    def _pick(self, point: Flat) -> Pick | None:
        finished = [task for task in self.trials_of(point) if self.state(task)[0] == "finished"]
        if not finished:
            return None
        losses = [self._outcome(task)["loss"] for task in finished]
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
        """The task's changes to the base config, or None until tuning has picked its values."""
        if task.kind != "run" or not self.sweep.tune:
            return task.point | task.own
        pick = self.pick(task.point)
        return None if pick is None else task.point | pick.values | task.own

    def folder(self, task: Task) -> epath.Path:
        """A wider tuning grid may have another winner, whose runs then get folders of their own."""
        return task.folder or self.root / name_of(self.overrides(task) or task.point | task.own)

    def _digest(self, task: Task) -> str:
        changes = self.sweep.points if task.kind == "evaluation" else self.overrides(task)
        text = json.dumps([self.sweep.base, changes], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()

    def expect(self, task: Task, key: str) -> None:
        """From now on, a state counts only if it was recorded under this key of the task's inputs.

        Until then only the config is compared, which needs no text or code to be read.
        """
        self._keys[task.name] = key
        if task.kind == "trial":
            self._awaited[name_of(task.point)] = list(self.trials_of(task.point))
            self._picks.pop(name_of(task.point), None)

    def forget_stale(self) -> None:
        """Deletes the states that no longer count, which other processes would take as current."""
        for task in self.tasks:
            if task.name in self._keys and not self._outcome(task):
                self._state_path(task).unlink(missing_ok=True)

    def _state_path(self, task: Task) -> epath.Path:
        return self.root / STATES / f"{task.name}.json"

    def record(self, task: Task, state: str, detail: str = "", **more: float) -> None:
        """`more` is a trial's `loss`, or an evaluation's `points_done`."""
        inputs = {"config": self._digest(task), "key": self._keys.get(task.name)}
        storage.write_json(
            self._state_path(task), {"state": state, "detail": detail} | more | inputs
        )

    def record_failure(self, task: Task, cause: str) -> None:
        self.record(task, "failed", cause, points_done=self.points_done(task))

    def _outcome(self, task: Task) -> Flat:
        """The recorded state, or {} if the config or inputs changed, or the results are gone."""
        path = self._state_path(task)
        outcome = storage.read_json(path) if path.exists() else {}
        if not outcome or outcome.get("config") != self._digest(task):
            return {}
        if task.name in self._keys and outcome.get("key") != self._keys[task.name]:
            return {}
        return outcome if self._has_results(task, outcome) else {}

    def _has_results(self, task: Task, outcome: Flat) -> bool:
        """Whether the task's folder still holds what its recorded state implies."""
        folder, state = self.folder(task), outcome["state"]
        if state == "diverged":
            return Metrics(folder).path.exists()
        if state != "finished" and not outcome.get("points_done"):
            return True
        if task.kind == "trial":
            return "loss" in outcome and Metrics(folder).path.exists()
        return all((folder / table.name).exists() for table in (RESULTS, DOCUMENTS))

    def points_done(self, task: Task) -> int:
        """How many of the sweep's points an unfinished evaluation task has done."""
        return self._outcome(task).get("points_done", 0)

    def is_settled(self, task: Task) -> bool:
        return self._outcome(task).get("state") in SETTLED

    def unsettled(self, *kinds: str) -> list[Task]:
        return [task for task in self.of_kind(*kinds) if not self.is_settled(task)]

    def all_settled(self, near: str = "") -> bool:
        """Looks first around the task `near`, which saves reads as tasks end roughly in order."""
        start = next((n for n, task in enumerate(self.tasks) if task.name == near), 0)
        order = sorted(range(len(self.tasks)), key=lambda number: abs(number - start))
        return all(self.is_settled(self.tasks[number]) for number in order)

    def state(self, task: Task) -> tuple[str, str]:
        """Returns waiting, running, stopped, failed, diverged or finished, and some detail."""
        outcome, folder = self._outcome(task), self.folder(task)
        if outcome.get("state") in (*SETTLED, "failed"):
            return outcome["state"], outcome["detail"]
        steps = [] if task.kind == "evaluation" else Metrics(folder).read()[-1:]
        reached = "".join(f"at step {line['step']}" for line in steps)
        if lock.is_held(folder):
            return "running", reached
        return "stopped" if steps else "waiting", reached
