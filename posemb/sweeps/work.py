"""Checks and does a sweep's tasks, in this process."""

import contextlib
import json
from collections.abc import Iterator

from posemb.config.declaring import Flat
from posemb.data.cache import fingerprint
from posemb.data.corpus import Corpus
from posemb.errors import DivergedError, RunError, UsageError, require
from posemb.experiment.dry_run import Line, dry_run_of_stages, training_flops
from posemb.experiment.duration import Duration
from posemb.experiment.evaluate import check_evaluation, evaluate
from posemb.experiment.recording import measurement_key
from posemb.experiment.request import Request
from posemb.experiment.stages import Staged, stages_of
from posemb.report.write import check_destination
from posemb.runs.folder import RunFolder
from posemb.sweeps.spec import name_of
from posemb.sweeps.tasks import Board, Task
from posemb.system import console, hosts, lock
from posemb.training.memory import likely_bytes

# Points that differ only in these compile to the same programs.
COSTLESS = ("seed", "train.learning_rate", "train.warmup_steps", "train.weight_decay")


class Worker:
    def __init__(self, board: Board, launched: bool = False) -> None:
        """A worker that was `launched` repeats no note that its launcher's checks have printed."""
        self.board, self.sweep, self._launched = board, board.sweep, launched
        self._corpora: dict[str, Corpus] = {}
        self._checked: set[str] = set()
        self.most_bytes = 0  # the memory that any task read so far is likely to need

    def _staged(self, task: Task, overrides: Flat) -> Staged:
        base, root = self.sweep.base, self.board.root
        grouped = base | {"wandb.group": base.get("wandb.group") or root.name}
        return Staged(grouped, overrides, RunFolder(self.board.folder(task)), root, self._corpus)

    def _corpus(self, request: Request) -> Corpus:
        settings = request.experiment.settings
        data = json.dumps([settings.data.flat, settings.train.init_from])
        if data not in self._corpora:
            self._corpora[data] = request.corpus()
        return self._corpora[data]

    def check_all(self, *kinds: str) -> None:
        """Checks every task, or those of these kinds, so that a mistake shows before any starts."""
        check_destination(self.board.root)
        trained: dict[str, str] = {}  # tasks' names, by the key of their weights
        validated: dict[str, tuple[str, str]] = {}  # a point's first trial, and its targets
        for task in self.board.of_kind(*kinds) if kinds else self.board.tasks:
            try:
                staged = self.read_inputs(task)
                if staged and (programs := _programs(self._overrides(task))) not in self._checked:
                    for job in staged.planned:
                        job.check_devices()
                    self._checked.add(programs)
            except UsageError as error:
                raise UsageError(f"{task.name}: {error}") from None
            if staged is None:
                continue
            job = staged.planned[-1]
            twin = trained.setdefault(job.weights_key, task.name)
            require(
                twin == task.name,
                f"{twin} and {task.name} would train the same weights. Keep one; to vary "
                "evaluation, sweep over sweep.runs afterwards.",
            )
            if task.kind == "trial":
                own = task.name, job.validation_key
                first, targets = validated.setdefault(name_of(task.point), own)
                require(
                    targets == job.validation_key,
                    f"{first} and {task.name} have no common validation loss. Move the key that "
                    "they differ in from sweep.tune to sweep.grid.",
                )

    def read_inputs(self, task: Task) -> Staged | None:
        """Checks a task, and tells the board the key of all that decides its numbers.

        Returns the task's training, unless it has none or is still to be tuned.
        """
        if task.kind == "evaluation":
            folder = RunFolder(self.board.folder(task))
            run = folder.provenance()
            parts = [run.wandb_id, run.steps, len(run.launches)]
            for point in self.sweep.points:
                loaded, plan = check_evaluation(folder, self.sweep.base | point)
                parts.append(measurement_key(loaded.variants, plan))
                needed = likely_bytes(loaded.experiment, training=False)
                self.most_bytes = max(self.most_bytes, needed)
            self.board.expect(task, fingerprint(parts))
            return None
        if (overrides := self.board.overrides(task)) is None:
            return None
        staged = self._staged(task, overrides)
        for job in staged.planned:
            self.most_bytes = max(self.most_bytes, likely_bytes(job.experiment))
        scored = (
            job.validation_key if task.kind == "trial" else measurement_key(job.variants, job.plan)
        )
        self.board.expect(task, fingerprint([job.weights_key, scored]))
        return staged

    def _overrides(self, task: Task) -> Flat:
        """The task's changes to the base config, less any values that tuning is still to pick."""
        return self.board.overrides(task) or task.point | task.own

    def dry_run(self) -> Iterator[Line]:
        """Yields the cost of each distinct point, and then that of the whole sweep."""
        trainings = self.board.of_kind("trial", "run")
        costs: dict[str, list[tuple[float, float | None]]] = {}  # each stage's FLOPs and seconds
        total, times, counted = 0.0, [], set()
        for task in trainings:
            overrides = self._overrides(task)
            if (programs := _programs(overrides)) not in costs:
                yield from [("", ""), ("point", task.name)]
                try:
                    jobs = self._staged(task, overrides).planned
                    seconds = yield from dry_run_of_stages(jobs)
                except UsageError as error:
                    raise UsageError(f"{task.name}: {error}") from None
                costs[programs] = list(zip(map(training_flops, jobs), seconds, strict=True))
            folder = RunFolder(self.board.folder(task))
            stages = stages_of(self.sweep.base, overrides, folder, self.board.root)
            for stage, (flops, time) in zip(stages, costs[programs], strict=True):
                if stage.folder.path not in counted:  # points may share a stage
                    counted.add(stage.folder.path)
                    total += flops
                    times.append(time)
        if trainings:
            yield from [("", ""), ("in all", f"{len(trainings):,} runs, {total:.2e} FLOPs")]
        if trainings and None not in times:
            yield "", str(Duration(sum(filter(None, times)), "if they trained one at a time"))

    def do(self, task: Task) -> None:
        """Does a task unless it is done. A failure is raised, but a divergence is not."""
        try:
            self._attempt(task)
        except lock.InUseError:
            raise  # another command is doing this task, and will record its state
        except Exception as error:
            with contextlib.suppress(OSError):  # report the first error, not this one
                self.board.record_failure(task, str(error) or type(error).__name__)
            raise

    def _attempt(self, task: Task) -> None:
        board = self.board
        with console.silenced(self._launched):
            staged = self.read_inputs(task)
        if hosts.on_host_zero(lambda: board.is_settled(task)):
            console.note(f"{task.name} is done already.")
        elif task.kind == "evaluation":
            self._evaluate(task)
        elif staged is None:
            raise RunError(self._why_untuned(task))
        else:
            self._train(task, staged)

    def _train(self, task: Task, staged: Staged) -> None:
        self.board.record(task, "started")
        try:
            job = staged.last()
            if task.kind == "trial":
                self.board.record(task, "finished", loss=job.validation_loss())
            else:
                job.run()
                self.board.record(task, "finished")
        except DivergedError as error:
            console.note(f"{task.name}: {error}")
            self.board.record(task, "diverged", str(error).partition(". ")[0])

    def _evaluate(self, task: Task) -> None:
        """Skips the points that are done, or a job that is often requeued might never end."""
        board, points = self.board, self.sweep.points
        for done in range(hosts.on_host_zero(lambda: board.points_done(task)), len(points)):
            board.record(task, "started", points_done=done)
            evaluate(board.folder(task), self.sweep.base | points[done])
        board.record(task, "finished")

    def _why_untuned(self, task: Task) -> str:
        states = {self.board.state(trial)[0] for trial in self.board.trials_of(task.point)}
        if states == {"diverged"}:
            return "Every tuning trial diverged. Add gentler values to sweep.tune."
        return "Its tuning trials have not all finished. Run them first: they have lower indices."


def _programs(overrides: Flat) -> str:
    return json.dumps({k: v for k, v in overrides.items() if k not in COSTLESS}, sort_keys=True)
