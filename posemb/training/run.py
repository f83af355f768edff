"""`posemb.train`: check everything, then train or resume, then evaluate."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from posemb import console, hosts, mesh
from posemb.config.experiment import Experiment
from posemb.data.batches import TrainingBatches
from posemb.data.corpus import Corpus
from posemb.errors import DivergedError
from posemb.evaluation.plan import plan_evaluation, plan_validation
from posemb.evaluation.run import Evaluation
from posemb.evaluation.scoring import Scorer
from posemb.models.parameters import count, parameters, rebuilder
from posemb.models.transformer import Transformer
from posemb.runs import lock, storage
from posemb.runs.checkpoints import Checkpoint, Checkpoints, Saver
from posemb.runs.corpus import prepare_corpus
from posemb.runs.folder import RunFolder
from posemb.runs.loading import Run, text_variant
from posemb.runs.metrics import Metrics
from posemb.runs.results import Row
from posemb.runs.tracking import Tracker
from posemb.training import memory, parallel
from posemb.training.feed import Feed
from posemb.training.loop import Loop, Unlogged
from posemb.training.schedule import decay_start
from posemb.training.step import State


def train(
    config: Any, workdir: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None
) -> list[Row]:
    """Train, then evaluate, and return the result rows. Called again, it resumes."""
    folder = RunFolder(workdir)
    experiment = folder.resolve(config, overrides)
    parallel.check_batch(experiment.settings.train)
    if not storage.is_remote(folder.path) and hosts.by_first(lambda: lock.is_held(folder.path)):
        raise lock.InUseError(str(folder.path))
    return Job(experiment, folder, prepare_corpus(experiment.settings, folder.path)).run()


class Job:
    """Making one checks the request and writes nothing."""

    def __init__(self, experiment: Experiment, folder: RunFolder, corpus: Corpus) -> None:
        settings, train = experiment.settings, experiment.settings.train
        experiment = experiment.with_tokenizer(corpus.tokenizer)
        folder.check(experiment, corpus)
        self.experiment, self.folder, self.corpus = experiment, folder, corpus
        self.checkpoints = Checkpoints(folder.path)
        self.batches = TrainingBatches(
            corpus, experiment.objective, train.batch_size, settings.seed
        )
        self.plan = plan_evaluation(settings, corpus, corpus.trained_digests)
        self.validation = plan_validation(settings, corpus)

    def run(self, evaluate: bool = True) -> list[Row]:
        settings, folder = self.experiment.settings, self.folder
        memory.check_weights(self.experiment)
        model = _on_host(self.experiment.build)
        self.stepper = parallel.stepper(
            model, settings.train, settings.seed, self.experiment.objective.widths
        )
        if (self.checkpoints.latest() or 0) < settings.train.steps:
            self.feed  # noqa: B018  (before the folder exists: a faulty method leaves nothing)
        with lock.held(folder.path) as verify_lock:
            folder.check(self.experiment, self.corpus)  # another command may have come first
            saved = self._resume_point()
            done = saved.step if saved else 0
            unfinished = done < settings.train.steps
            folder.begin(self.experiment, self.corpus, count(parameters(model)), done)
            run = Run(folder, self.experiment, model, " ".join(text_variant(settings)))
            with Tracker.of_run(folder.path, training=unfinished) as tracker:
                if unfinished:
                    values = self._train(run, saved, tracker, verify_lock).parameters
                else:
                    assert saved is not None
                    values = saved.items["parameters"]
                run = dataclasses.replace(run, model=rebuilder(model)(values))
                del model, saved  # the first weights and the moments leave room for long windows
                if not evaluate:
                    return []
                return Evaluation(run, self.plan).finish(tracker, reuse=not unfinished)

    @functools.cached_property
    def feed(self) -> Feed:
        """Making it compiles the step."""
        train = self.experiment.settings.train
        rows = hosts.share(train.batch_size)
        feed = Feed(
            lambda step: self.batches(step, rows), self.stepper.steps_per_call, self.stepper.place
        )
        memory.check_step(self.stepper.compile(feed.stacked(range(1))[1]), train)
        return feed

    def _resume_point(self) -> Checkpoint | None:
        """The checkpoint to go on from. If train.steps was raised, this records the extension."""
        train, like = self.experiment.settings.train, self.stepper.like
        steps_before = self.folder.config()["train.steps"] if self.folder.holds_run else train.steps
        extended = steps_before < train.steps
        alike_until = decay_start(dataclasses.replace(train, steps=steps_before))
        rewinds = extended and train.schedule == "wsd" and alike_until in self.checkpoints.steps()
        saved = self.checkpoints.newest(
            {"parameters": like.parameters, "moments": like.moments},
            until=alike_until if rewinds else None,
        )
        done = saved.step if saved else 0
        self.checkpoints.discard_after(done)
        if extended:
            self.folder.extend(self.experiment, self.corpus, done, done <= alike_until)
        if done:
            console.note(f"{self.folder.path.name}: {done} of {train.steps} steps are done.")
        return saved

    def _train(
        self, run: Run, saved: Checkpoint | None, tracker: Tracker, verify_lock: Callable[[], None]
    ) -> State:
        settings, path = self.experiment.settings, self.folder.path
        train, feed = settings.train, self.feed
        if saved:
            step = mesh.place_weights(np.int32(saved.step), split=False)
            state, unlogged = State(step, **saved.items), Unlogged(**saved.notes["unlogged"])
        else:
            values = mesh.place_weights(parameters(run.model), train.fsdp)
            state, unlogged = self.stepper.start(values), Unlogged()
        console.note(
            f"{path.name}: {self.experiment.method_name}, {count(state.parameters):,} "
            f"parameters, {self.batches.describe(train.steps)}."
        )
        scorer = Scorer(run.model, settings.eval.memory_mib, train.fsdp)
        # A longer run can go on from where this one's decay begins.
        milestones = tuple(filter(None, [train.schedule == "wsd" and decay_start(train)]))
        with Saver(path, also_keep=milestones) as saver:
            loop = Loop(
                title=path.name,
                train=train,
                tokens_per_step=train.batch_size * sum(self.experiment.objective.widths),
                stepper=self.stepper,
                feed=feed,
                validate=lambda values: scorer(values, self.validation).by_example.loss,
                verify_lock=verify_lock,
                checkpoints=self.checkpoints,
                saver=saver,
                milestones=milestones,
                metrics=Metrics(path),
                tracker=tracker,
            )
            try:
                return loop.run(state, unlogged)
            except DivergedError:
                Evaluation(run, self.plan).record_divergence()
                raise


def _on_host(build: Callable[[], Transformer]) -> Transformer:
    """The first weights are then alike on all hardware, and need not fit on one accelerator."""
    host = None
    with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out
        host = jax.local_devices(backend="cpu")[0]
    with jax.default_device(host):
        return build()
