"""One run: its checks, its training from wherever it has got to, and its evaluation."""

import contextlib
import functools
import hashlib
import json
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from posemb.attention import backends
from posemb.config.plugin_options import MIXER
from posemb.config.resolve import Experiment
from posemb.config.schema import Settings
from posemb.data.batches import TrainingBatches
from posemb.data.cache import fingerprint
from posemb.data.corpus import Corpus
from posemb.data.examples import Batch
from posemb.errors import DivergedError, needing_memory, require
from posemb.evaluation.examples import batches_of
from posemb.evaluation.runner import Measurer
from posemb.evaluation.scoring import Scorer
from posemb.experiment.backend_checks import backends_for, check_attention
from posemb.experiment.plan import plan_evaluation, plan_validation, unscored
from posemb.experiment.recording import scorer_of
from posemb.experiment.request import Request
from posemb.experiment.session import Session
from posemb.models import mixer_check
from posemb.models.cache_check import warn_if_undecodable
from posemb.models.gradient_coverage import warn_if_unreached
from posemb.models.parameters import Parameters, count, parameters
from posemb.models.transformer import Transformer
from posemb.report.plots.pictures import IN_A_RUN, drawn_in
from posemb.runs import trust
from posemb.runs.checkpoints import Checkpoints, Saver, require_storable
from posemb.runs.folder import RunFolder
from posemb.runs.labels import recipe_of
from posemb.runs.metrics import Metrics
from posemb.runs.provenance import Origin
from posemb.runs.results import Row
from posemb.runs.scaling import dropped_scaling, require_scaling_kept
from posemb.runs.variants import variants_of
from posemb.system import console, cores, hosts, mesh
from posemb.training import memory, parallel
from posemb.training.loop import Loop, Unlogged
from posemb.training.optimizer import decay_start
from posemb.training.prefetch import Prefetcher
from posemb.training.step import State


class Job:
    """A training run and its evaluation. The constructor checks the request and writes nothing."""

    def __init__(self, request: Request, corpus: Corpus) -> None:
        experiment, folder = request.experiment.with_tokenizer(corpus.tokenizer), request.folder
        settings, train = experiment.settings, experiment.settings.train
        assert folder is not None
        folder.check(experiment, corpus)
        require_storable(folder.path)
        if request.parent is None:
            folder.check_parent(None)
        corpus = request.after_parent(corpus)
        _require_hosts_alike(experiment, corpus)
        self.request = request
        self.parent, self.variants = request.parent, variants_of(experiment, settings.model)
        for variant in self.variants:
            require_scaling_kept(settings, variant.experiment)
        if self.parent and (dropped := dropped_scaling(self.parent.settings, experiment)):
            console.note_once(f"Warning: {dropped} Fine-tuning has to make up for that.")
        self.experiment, self.folder, self.corpus = experiment, folder, corpus
        self.checkpoints = Checkpoints(folder.path)
        self.batches = TrainingBatches(
            corpus, experiment.objective, train.batch_size, settings.seed, train.data_order or 0
        )
        scored = experiment if request.is_scored else unscored(experiment)
        self.plan = plan_evaluation(scored, corpus, corpus.trained_digests)
        self.validation = plan_validation(experiment, corpus)

    @functools.cached_property
    def model(self) -> Transformer:
        return self.experiment.abstract_model()

    @functools.cached_property
    def stepper(self) -> parallel.OnMesh:
        return parallel.stepper(self.model, self.experiment)

    @property
    def flops_per_step(self) -> float:
        """The backward pass counts as two forward passes, and remat as nothing."""
        widths, rows = self.experiment.objective.widths, self.experiment.settings.train.batch_size
        return 3.0 * self.model.flops(*widths) * rows

    @property
    def is_trained(self) -> bool:
        folder, steps = self.folder, self.experiment.settings.train.steps
        return self.checkpoints.latest() == steps and folder.holds_run

    def check_devices(self) -> None:
        """Runs the checks that depend on the devices and need no compilation."""
        parallel.check_batch(self.experiment.settings)
        memory.check_weights(self.experiment)
        require(
            all(self.model.supports(*examples.widths) for examples in self.validation.values()),
            f"{self.experiment.method_name} is not defined up to train.validation_lengths. "
            "Lower them.",
        )
        if self.experiment.settings.model.attention_backend != "auto":
            backends_for(self.model, self.batches(0, slice(1)))
            backends_for(self.model, self.validation["validation_loss"].batch(0, 1))
        for variant in self.variants:
            check_attention(variant.experiment, self.plan)

    def inheritance(self) -> tuple[Parameters | None, Origin | None]:
        """The parent's weights and record, if the run is still to start from them."""
        if not (self.parent and self.parent.source):
            return None, None
        first, parent = self.parent.weights_for(self.experiment)
        self.folder.check_parent(parent)
        return first, parent

    @property
    def weights_key(self) -> str:
        """Changes with anything that decides the weights, but for those of a parent."""
        inputs = self.corpus.fingerprint, self.experiment.settings.train.init_from
        return fingerprint([json.dumps(recipe_of(self.experiment), sort_keys=True), *inputs])

    @property
    def validation_key(self) -> str:
        """The fingerprint of the targets behind the validation loss."""
        digest = hashlib.sha256()
        for batch in batches_of(self.validation["validation_loss"]):
            digest.update(np.asarray(batch.targets[batch.scored], "<i4").tobytes())
        return digest.hexdigest()[:16]

    @needing_memory("Training", memory.REMEDY)
    def run(self) -> list[Row]:
        """Trains as far as is needed, then evaluates."""
        with self._trained() as (values, session):
            rows = session.measure(
                self.variants, self.plan, functools.partial(scorer_of, values=values)
            )
            session.show(rows, self.plan)
        return rows

    @needing_memory("Training", memory.REMEDY)
    def validation_loss(self) -> float:
        """Trains as far as is needed, then scores the validation targets."""
        with self._trained() as (values, _):
            loss = self._validate(values)["validation_loss"]
        if loss is None:
            raise DivergedError("The validation loss is not finite. Lower train.learning_rate.")
        return loss

    @contextlib.contextmanager
    def _trained(self) -> Iterator[tuple[Parameters, Session]]:
        """Yields the final weights, while it holds the folder's lock."""
        settings, folder = self.experiment.settings, self.folder
        console.note_once(f"Devices: {mesh.describe()}.")
        # Before the folder exists, so that a faulty method or parent leaves nothing behind.
        self.check_devices()
        first, parent = self.inheritance()
        if (self.checkpoints.latest() or 0) < settings.train.steps:
            self.require_sound_mixer()
            self.compiled_step  # noqa: B018
            warn_if_undecodable(self.model)
            warn_if_unreached(self.model)
            self.try_metrics(first)
        with Session(folder) as session:
            folder.check(self.experiment, self.corpus)  # another command may have come first
            state, unlogged = self._resume_point() or self.first_state(first)
            del first
            done = int(state.step)
            unfinished = done < settings.train.steps
            launch = self._launch(done) if unfinished else None
            self._record(count(state.parameters), launch, parent)
            session.start(settings, training=unfinished, reuse=not unfinished)
            try:
                if unfinished:
                    state = self._train(state, unlogged, session)
            except DivergedError:
                session.record_divergence(self.variants, self.plan)
                raise
            values = state.parameters
            del state  # frees the optimiser's state, to make room for long windows
            yield values, session

    def record_diverged_parent(self) -> None:
        """Stores the run as diverged, so that a report cannot average the surviving seeds alone."""
        assert self.parent is not None
        settings = self.experiment.settings
        before = RunFolder(str(settings.train.init_from))
        parent = Origin(
            name=str(before.path),
            label=before.provenance().label,
            revision="diverged",
            config=self.parent.config,
            flops=None,
            stages=before.stages(),
        )
        with Session(self.folder) as session:
            self._record(count(parameters(self.model)), {"step": 0}, parent)
            session.start(settings)
            session.record_divergence(self.variants, self.plan)
            metrics = Metrics(self.folder.path)
            metrics.rewind(-1)
            metrics.append({"step": 0, "status": "non_finite"})
            metrics.flush()

    def _launch(self, step: int) -> dict[str, Any]:
        spread = {"cores": cores.count(), "batch_parts": self.stepper.parts}
        return {"step": step, "attention": self.compiled_step[1]} | spread

    def _record(
        self, parameters: int, launch: dict[str, Any] | None, parent: Origin | None
    ) -> None:
        for experiment in (self.experiment, *(variant.experiment for variant in self.variants)):
            for plugin in experiment.plugins.values():
                if plugin.code:
                    trust.remember(plugin.code.digest)
        text = self.plan.setup.data
        scored = None if text is None else text.fingerprint
        self.folder.begin(
            self.experiment,
            self.corpus,
            launch,
            scored,
            parameters=parameters,
            parent=parent,
            flops_per_step=self.flops_per_step,
            given=sorted({*self.request.given, *self.request.earlier_keys}),
            preset=Settings.of(self.request.given).model.preset,
        )

    def require_sound_mixer(self) -> None:
        """Refuses a user's mixer that would train well and then give wrong numbers."""
        plugin = self.experiment.plugins.get(MIXER)
        if plugin and plugin.code:
            with plugin.running():
                problem = mixer_check.problem_of(self.model.stack.mixers[0])
            require(not problem, f"{problem}. `posemb mixers --check FILE.py:Class` tests it.")

    def try_metrics(self, inherited: Parameters | None) -> None:
        """Runs users' metrics on the initial weights, so that a mistake shows before training."""
        names = [n for n, one in self.plan.protocols.items() if one.plugin.code and one.has_metrics]
        if names:
            scorer = scorer_of(self.experiment, inherited or self._fresh_weights())
            for name in names:
                Measurer(scorer, self.plan).measure(name, self.plan.setup.lengths[0])

    @functools.cached_property
    def _scorer(self) -> Scorer:
        settings = self.experiment.settings
        return Scorer(self.model, settings.eval.memory_mib, settings.train.fsdp)

    def _validate(self, values: Parameters) -> dict[str, float | None]:
        losses = {
            n: self._scorer(values, one).by_example.loss for n, one in self.validation.items()
        }
        return {name: loss if math.isfinite(loss) else None for name, loss in losses.items()}

    def _fresh_weights(self) -> Parameters:
        """Built on the CPU, so they are the same on all hardware and need not fit on one device."""
        host = None
        with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out
            host = jax.local_devices(backend="cpu")[0]
        with jax.default_device(host):
            values = parameters(self.experiment.build())
        return mesh.place_weights(values, self.experiment.settings.train.fsdp)

    def first_state(self, inherited: Parameters | None) -> tuple[State, Unlogged]:
        return self.stepper.start(inherited or self._fresh_weights()), Unlogged()

    @property
    def feed(self) -> Prefetcher:
        settings = self.experiment.settings

        def batch_at(step: int) -> Batch:
            sizes = settings.train.batch_size, settings.model.sequence_shards
            return mesh.own_rows(functools.partial(self.batches, step), *sizes)

        return Prefetcher(batch_at, self.stepper.steps_per_call, self.stepper.place)

    @functools.cached_property
    def compiled_step(self) -> tuple[Any, dict[str, str]]:
        """The compiled training step, and the attention backend of each kind of layer in it."""
        with backends.recording() as used:
            compiled = self.stepper.compile(self.feed.stacked(range(1))[1])
        if compiled:
            needed = memory.planned_bytes(compiled) * self.stepper.parts
            mesh.require_room(needed, "A training step needs", memory.REMEDY)
        return compiled, used

    def _resume_point(self) -> tuple[State, Unlogged] | None:
        """The checkpoint to go on from. If train.steps was raised, this records the extension."""
        train, like = self.experiment.settings.train, self.stepper.like
        steps_before = self.folder.provenance().steps if self.folder.holds_run else train.steps
        extended = steps_before < train.steps
        alike_until = decay_start(train.replace(steps=steps_before))
        rewinds = extended and train.schedule == "wsd" and alike_until in self.checkpoints.steps()
        if extended and (stored := self.checkpoints.steps()):
            rewound = [step for step in stored if rewinds and step > alike_until]
            self.folder.keep_earlier(steps_before, rewound or stored[-1:])
        saved = self.checkpoints.resume(
            {"parameters": like.parameters, "moments": like.moments},
            until=alike_until if rewinds else None,
        )
        done = saved.step if saved else 0
        if extended:
            figures = hosts.on_host_zero(
                lambda: [p.name for p in drawn_in(self.folder.path, IN_A_RUN)]
            )
            self.folder.extend(self.experiment, self.corpus, done, done <= alike_until, figures)
        if saved is None:
            return None
        console.note(f"{self.folder.path.name}: {done} of {train.steps} steps are done.")
        step = mesh.place_weights(np.int32(done), split=False)
        return State(step, **saved.items), Unlogged(**saved.notes["unlogged"])

    def _train(self, state: State, unlogged: Unlogged, session: Session) -> State:
        train, path = self.experiment.settings.train, self.folder.path
        console.note(
            f"{path.name}: {self.experiment.model_name}, {count(state.parameters):,} "
            f"parameters, {self.batches.describe(train.steps)}."
        )
        # A longer run can go on from where this one's decay begins.
        milestones = tuple(filter(None, [train.schedule == "wsd" and decay_start(train)]))
        with Saver(path, train.keep_checkpoints, milestones) as saver:
            loop = Loop(
                title=path.name,
                train=train,
                tokens_per_step=train.batch_size * sum(self.experiment.objective.widths),
                stepper=self.stepper,
                feed=self.feed,
                validate=self._validate,
                verify_lock=session.verify_lock,
                saver=saver,
                metrics=Metrics(path),
                log_step=session.tracker.log_step,
            )
            return loop.run(state, unlogged)


def _require_hosts_alike(experiment: Experiment, corpus: Corpus) -> None:
    """A tokenizer's training is not deterministic, so hosts with caches of their own may differ."""
    own = recipe_of(experiment), corpus.fingerprint
    require(
        not hosts.largest(own != hosts.on_host_zero(lambda: own)),
        "The hosts differ in their config, text or tokenizer. Give all the same command, and for "
        "a trained tokenizer either one data.cache_dir or the path of its tokenizer.json.",
    )
