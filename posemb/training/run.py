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
from posemb.errors import DivergedError, require
from posemb.evaluation.measuring import Evaluation
from posemb.evaluation.plan import plan_evaluation, plan_validation
from posemb.evaluation.run import measure_all
from posemb.evaluation.scoring import Scorer
from posemb.models.parameters import Parameters, count, parameters
from posemb.models.transformer import Transformer
from posemb.runs import lock, storage
from posemb.runs.checkpoints import Checkpoints, Saver
from posemb.runs.folder import RunFolder, recipe_of
from posemb.runs.metrics import Metrics
from posemb.runs.results import Row
from posemb.runs.tracking import Tracker
from posemb.runs.variants import variants_of
from posemb.training import memory, parallel
from posemb.training.feed import Feed
from posemb.training.loop import Loop, Unlogged
from posemb.training.request import Request, request
from posemb.training.schedule import decay_start
from posemb.training.step import State


def train(
    config: Any, workdir: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None
) -> list[Row]:
    """Train, then evaluate, and return the result rows. Called again, it resumes."""
    folder = RunFolder(workdir)
    asked = request(config, overrides, folder)
    parallel.check_batch(asked.experiment.settings.train)
    if not storage.is_remote(folder.path) and hosts.by_first(lambda: lock.is_held(folder.path)):
        raise lock.InUseError(str(folder.path))
    return Job(asked, asked.corpus()).run()


class Job:
    """Making one checks the request and writes nothing."""

    def __init__(self, asked: Request, corpus: Corpus) -> None:
        experiment, folder = asked.experiment.with_tokenizer(corpus.tokenizer), asked.folder
        settings, train = experiment.settings, experiment.settings.train
        assert folder is not None
        require(train.steps, "train.steps is 0. To score a model as it is, use `posemb eval`.")
        folder.check(experiment, corpus)
        if asked.parent_config is None:
            folder.check_parent(None)
        corpus = asked.after_parent(corpus)
        _require_hosts_alike(experiment, corpus)
        self.asked, self.variants = asked, variants_of(experiment, experiment.flat)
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
        self.model = self.experiment.outline()
        self.stepper = parallel.stepper(
            self.model, settings.train, settings.seed, self.experiment.objective.widths
        )
        # Before the folder exists, so that a faulty method or parent leaves nothing behind.
        first, parent = None, None
        if self.asked.origin:
            first, parent = self.asked.inherit(self.experiment)
            folder.check_parent(parent)
        if (self.checkpoints.latest() or 0) < settings.train.steps:
            self.feed  # noqa: B018
        with lock.held(folder.path) as verify_lock:
            folder.check(self.experiment, self.corpus)  # another command may have come first
            state, unlogged = self._resume_point() or (self._first_state(first), Unlogged())
            del first
            done = int(state.step)
            unfinished = done < settings.train.steps
            folder.begin(self.experiment, self.corpus, count(state.parameters), done, parent)
            with Tracker.of_run(folder.path, training=unfinished) as tracker:
                if unfinished:
                    state = self._train(state, unlogged, tracker, verify_lock)
                values = state.parameters
                del state  # the moments leave room for long windows
                if not evaluate:
                    return []
                return measure_all(
                    folder.path, self.variants, values, self.plan, tracker, not unfinished
                )

    def _first_state(self, inherited: Parameters | None) -> State:
        split = self.experiment.settings.train.fsdp
        fresh = inherited or mesh.place_weights(parameters(_on_host(self.experiment.build)), split)
        return self.stepper.start(fresh)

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

    def _resume_point(self) -> tuple[State, Unlogged] | None:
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
        if saved is None:
            return None
        console.note(f"{self.folder.path.name}: {done} of {train.steps} steps are done.")
        step = mesh.place_weights(np.int32(done), split=False)
        return State(step, **saved.items), Unlogged(**saved.notes["unlogged"])

    def _train(
        self, state: State, unlogged: Unlogged, tracker: Tracker, verify_lock: Callable[[], None]
    ) -> State:
        settings, path = self.experiment.settings, self.folder.path
        train, feed = settings.train, self.feed
        console.note(
            f"{path.name}: {self.experiment.method_name}, {count(state.parameters):,} "
            f"parameters, {self.batches.describe(train.steps)}."
        )
        scorer = Scorer(self.model, settings.eval.memory_mib, train.fsdp)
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
                for variant in self.variants:
                    Evaluation(
                        path, variant, self.stepper.like.parameters, self.plan
                    ).record_divergence()
                raise


def _require_hosts_alike(experiment: Experiment, corpus: Corpus) -> None:
    """A tokenizer's training is not deterministic, so hosts with caches of their own may differ."""
    own = recipe_of(experiment), corpus.fingerprint
    require(
        not hosts.largest(own != hosts.by_first(lambda: own)),
        "The hosts differ in their config, text or tokenizer. Give all the same command, and for "
        "a trained tokenizer either one data.cache_dir or the path of its tokenizer.json.",
    )


def _on_host(build: Callable[[], Transformer]) -> Transformer:
    """The first weights are then alike on all hardware, and need not fit on one accelerator."""
    host = None
    with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out
        host = jax.local_devices(backend="cpu")[0]
    with jax.default_device(host):
        return build()
