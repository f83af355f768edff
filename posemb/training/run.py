"""`posemb.train`: check everything, then train or resume, then evaluate."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from posemb import console
from posemb.config.experiment import Experiment, resolve
from posemb.data.batches import TrainingBatches
from posemb.data.corpus import Corpus
from posemb.errors import DivergedError
from posemb.evaluation.plan import plan_evaluation, plan_validation
from posemb.evaluation.run import Evaluation
from posemb.evaluation.scoring import Scorer
from posemb.models.parameters import count, rebuilder
from posemb.runs.checkpoints import Checkpoints
from posemb.runs.corpus import prepare_corpus
from posemb.runs.folder import RunFolder
from posemb.runs.loading import Run, text_variant
from posemb.runs.metrics import Metrics
from posemb.runs.results import Row
from posemb.runs.tracking import Tracker
from posemb.training.feed import Feed
from posemb.training.loop import Loop
from posemb.training.step import State, initial_state, make_step, repeated, steps_per_call


def train(
    config: Any, workdir: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None
) -> list[Row]:
    """Train, then evaluate, and return the result rows. Called again, it resumes."""
    folder = RunFolder(workdir)
    experiment = resolve(config, overrides, folder.find_method)
    return Job(experiment, folder, prepare_corpus(experiment.settings, folder.path)).run()


class Job:
    """Making one checks the request and writes nothing."""

    def __init__(self, experiment: Experiment, folder: RunFolder, corpus: Corpus) -> None:
        settings, train = experiment.settings, experiment.settings.train
        experiment = experiment.with_tokenizer(corpus.tokenizer)
        folder.check(experiment, corpus)
        self.experiment, self.folder, self.corpus = experiment, folder, corpus
        self.batches = TrainingBatches(
            corpus, experiment.objective, train.batch_size, settings.seed
        )
        self.plan = plan_evaluation(settings, corpus, corpus.trained_digests)
        self.validation = plan_validation(settings, corpus)

    def run(self) -> list[Row]:
        settings, folder = self.experiment.settings, self.folder
        model, checkpoints = self.experiment.build(), Checkpoints(folder.path)
        state, done = initial_state(model), checkpoints.latest() or 0
        widths = self.experiment.objective.widths
        unfinished = done < settings.train.steps
        if done:
            values = checkpoints.restore(done, "parameters", state.parameters)
            moments = checkpoints.restore(done, "moments", state.moments)
            state = State(jnp.int32(done), values, moments)
            console.note(f"{folder.path.name}: {done} of {settings.train.steps} steps are done.")
        if unfinished:
            feed = Feed(self.batches, steps_per_call(model, settings.train.batch_size, widths))
            # Compiled before the folder exists, so that a faulty method leaves nothing behind.
            steps = repeated(make_step(model, settings.train, settings.seed))
            steps = steps.lower(state, feed.stacked(range(1))[1], 1).compile()
            console.note(
                f"{folder.path.name}: {self.experiment.method_name}, {count(state.parameters):,} "
                f"parameters, {self.batches.describe(settings.train.steps)}."
            )
        folder.begin(self.experiment, self.corpus, count(state.parameters), done)
        provenance = folder.provenance()
        run_id = provenance["wandb_id"] if unfinished else None
        run = Run(folder, self.experiment, model, " ".join(text_variant(settings)))
        with Tracker(folder.path, settings, provenance["label"], run_id) as tracker:
            if unfinished:
                state = self._train(run, state, steps, feed, tracker)
            run = dataclasses.replace(run, model=rebuilder(model)(state.parameters))
            del model, state  # the first weights and the moments leave room for long windows
            return Evaluation(run, self.plan).finish(tracker, reuse=not unfinished)

    def _train(self, run: Run, state: State, steps: Any, feed: Feed, tracker: Tracker) -> State:
        settings, path = self.experiment.settings, self.folder.path
        scorer = Scorer(run.model, settings.eval.memory_mib)
        loop = Loop(
            title=path.name,
            train=settings.train,
            tokens_per_step=settings.train.batch_size * sum(self.experiment.objective.widths),
            take_steps=steps,
            feed=feed,
            validate=lambda values: scorer(values, self.validation).by_example.loss,
            checkpoints=Checkpoints(path),
            metrics=Metrics(path),
            tracker=tracker,
        )
        try:
            return loop.run(state)
        except DivergedError:
            Evaluation(run, self.plan).record_divergence()
            raise
