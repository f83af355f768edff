"""Creates a run's folder, and guards it against being continued as a different run."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from etils import epath

from posemb.config.declaring import Flat, nest
from posemb.config.load import read_config
from posemb.config.plugin_options import find_plugin
from posemb.config.resolve import Experiment, resolve
from posemb.config.rules import default_warmup
from posemb.config.schema import SOURCE, SOURCES, STACKS, Settings
from posemb.data.corpus import Corpus
from posemb.errors import require
from posemb.evaluation.plan import Plan
from posemb.plugins import Plugin
from posemb.runs import compat
from posemb.runs.corpus import write_record
from posemb.runs.labels import differences, label_of, recipe_keys, training_code
from posemb.runs.metrics import Metrics
from posemb.runs.provenance import Origin, Provenance, environment
from posemb.runs.results import RESULTS, STAGES, TABLES, TOKEN_LOSSES
from posemb.system import console, hosts, storage
from posemb.system.user_code import UserCode, read_user_code

CHECKPOINTS = "checkpoints"
CODE_SUFFIX = ".py.txt"  # not .py, so that nothing imports a copy


class RunFolder:
    def __init__(self, workdir: str | os.PathLike[str]) -> None:
        self.path = storage.locate(workdir)
        self.config_path = self.path / "config.json"
        self.provenance_path = self.path / "provenance.json"

    def stored_code(self, role: str) -> epath.Path:
        return self.path / f"{role}{'_method' if role in STACKS else ''}{CODE_SUFFIX}"

    @property
    def holds_run(self) -> bool:
        return self.config_path.is_file()

    def read(self) -> tuple[Settings, Provenance]:
        require(self.holds_run, f"{self.path} holds no run. Name a folder made by `posemb train`.")
        settings = Settings.of(compat.config(read_config(self.config_path), self.config_path))
        provenance = self.provenance()
        require(
            not provenance.outside,
            f"{self.path} holds only the results of posemb.evaluate_model, and no weights. Call "
            "that again, or choose another workdir.",
        )
        if settings.train.steps in (extension["from_steps"] for extension in provenance.extensions):
            # It was killed between the two writes of an extension.
            settings = settings.replace(train={"steps": provenance.steps})
        edits = differences(provenance.recipe, recipe_keys(settings))
        require(
            not edits,
            f"{self.config_path} was edited after the run began ({edits}). "
            "Undo that, and give a changed config a workdir of its own.",
        )
        return settings, provenance

    def settings(self) -> Settings:
        return self.read()[0]

    def provenance(self) -> Provenance:
        return Provenance.read(self.path)

    def stages(self) -> list[Flat]:
        """What decided the weights of the run's ancestors, and then its own."""
        settings, provenance = self.read()
        text = {key: settings.get(key) for key in (SOURCE, SOURCES)}
        own = provenance.recipe | text | {"corpus": provenance.corpus_fingerprint}
        return [*provenance.earlier_stages, own]

    def resolve(self, config: Flat, overrides: Flat) -> Experiment:
        """Resolves a config for training here. An extended run keeps its original warm-up."""
        wanted = Settings.of(config | overrides).train
        if self.holds_run and wanted.warmup_steps is None:
            saved, provenance = self.read()
            first = (
                provenance.extensions[0]["from_steps"]
                if provenance.extensions
                else provenance.steps
            )
            if wanted.steps > first and saved.train.warmup_steps == default_warmup(first):
                config = config | {"train.warmup_steps": saved.train.warmup_steps}
        return resolve(config, overrides, self.find)

    def code_outside(self, spec: str) -> UserCode | None:
        """Reads a user's code, but never from the run's folder, which may come from anyone."""
        code = read_user_code(spec)
        require(
            not (code and code.path.resolve().is_relative_to(self.path)),
            f"The file in {spec} is inside the workdir. Move one of them.",
        )
        return code

    def find(self, role: str, spec: str) -> Plugin:
        """Load a plug-in to train here."""
        return find_plugin(role, spec, self.code_outside(spec))

    def check(self, experiment: Experiment, corpus: Corpus) -> None:
        """Refuse, changing nothing, unless this experiment may start or resume here."""
        for source in map(Path, experiment.settings.data.weights):
            require(
                not (source.is_absolute() and self.path.is_relative_to(source.resolve())),
                "The workdir is inside the corpus. Move one of them.",
            )
        self.check_empty_or_run()
        if not self.holds_run:
            return
        saved, provenance = self.read()
        steps = min(saved.train.steps, experiment.settings.train.steps)  # they may be raised
        wanted = experiment.settings.replace(train={"steps": steps})
        changed = differences(recipe_keys(saved), recipe_keys(wanted))
        require(
            not changed,
            f"{self.path} holds a run with a different config ({changed}). "
            f"Choose another workdir, or resume that run with --config {self.config_path}.",
        )
        for role, code in training_code(experiment).items():
            require(
                compat.is_recorded_code(code, provenance.method_sha256.get(role)),
                f"The {'method' if role in STACKS else role}'s code has changed since this "
                f"run began, in {code.path} or a module that it imports. Restore it from the "
                f"*{CODE_SUFFIX} files in {self.path}, or choose another workdir.",
            )
        was, now = saved.train.keep_checkpoints, experiment.settings.train.keep_checkpoints
        require(
            now == "all" or (was != "all" and now >= was),
            f"This run has train.keep_checkpoints={was}, and {now} would delete some. Set it as it "
            "was; you can delete checkpoints' folders yourself.",
        )
        require(
            provenance.corpus_fingerprint == corpus.fingerprint,
            f"The corpus {experiment.settings.data.described} differs from the one this run began "
            f"with, which was read from {saved.data.described}. Choose another workdir, or "
            "restore that corpus.",
        )

    def check_empty_or_run(self) -> None:
        require(not self.path.is_file(), f"The workdir {self.path} is a file. Name a folder.")
        others = {path.name for path in storage.children(self.path)} - {STAGES}
        require(
            self.holds_run or not others or self._was_being_created(others),
            f"{self.path} holds other files and no run. Choose a new or empty workdir.",
        )
        self.check_links()

    def check_links(self) -> None:
        """A link to a folder would let the run's sender choose where a command writes."""
        for path in storage.children(self.path):
            require(
                path.name == CHECKPOINTS or not (os.path.islink(path) and path.is_dir()),
                f"{path} is a link to another folder. Replace it with a copy.",
            )

    def check_stored_text(self, settings: Settings, plan: Plan, overrides: Flat) -> None:
        """Refuses a stored data.eval_source, unless the run shows that it was made with that text.

        Otherwise the run's sender could have any file of the reader's scored into the run.
        """
        if not settings.data.eval_source or "data.eval_source" in overrides:
            return
        scored = {row["targets"] for row in RESULTS.read(self.path)}
        on_text = [p.series for p in plan.protocols.values() if p.evaluator.reads_data]
        require(
            plan.setup.data is None
            or plan.setup.data.fingerprint == self.provenance().eval_fingerprint
            or any(series.fingerprint in scored for series in on_text),
            f"{settings.data.eval_source} is not known to be the text that this run was "
            "evaluated on. To score it all the same, give it as data.eval_source.",
        )

    def check_parent(self, parent: Origin | None) -> None:
        """Refuses a parent other than the run's own. Weights identify it, so it may have moved."""
        was = self.provenance().parent if self.holds_run else parent
        described = [p and f"{p.label} ({p.revision})" for p in (was, parent)]
        require(
            described[0] == described[1],
            f"{self.path} began from {described[0] or 'fresh weights'}, not from "
            f"{described[1] or 'fresh weights'}. Choose another workdir.",
        )

    def _was_being_created(self, names: set[str]) -> bool:
        """Whether these are just the files that `begin` writes before config.json."""
        early = {self.provenance_path.name, "tokenizer", "corpus"}
        early |= {name for name in names if name.endswith(CODE_SUFFIX)}
        return self.provenance_path.name in names and names <= early and bool(self.provenance())

    def keep_earlier(self, steps: int, checkpoints: Iterable[int]) -> None:
        """Copies the run, with these checkpoints, to at_STEPS_steps/ before it trains on."""

        def copy_all() -> None:
            if (kept / self.config_path.name).exists():
                return
            names = [Metrics(self.path).path.name, "tokenizer", "corpus"]
            names += [f"{CHECKPOINTS}/{step}" for step in checkpoints]
            names += [p.name for p in storage.children(self.path) if p.name.endswith(CODE_SUFFIX)]
            for path in (*(self.path / n for n in names), self.provenance_path, self.config_path):
                if path.exists():
                    self._copy(path, kept)

        kept = self._earlier(steps)
        hosts.on_host_zero(copy_all)

    def _earlier(self, steps: int) -> epath.Path:
        return self.path / f"at_{steps}_steps"

    def _copy(self, path: epath.Path, folder: epath.Path) -> None:
        """Copies a file or subfolder of the run to the same place in `folder`."""
        require(not os.path.islink(path), f"{path} is a link. Replace it with a copy.")
        if path.is_dir():
            for child in path.iterdir():
                self._copy(child, folder)
        else:
            storage.write_here(folder / path.relative_to(self.path), path.read_bytes())

    def extend(
        self, experiment: Experiment, corpus: Corpus, step: int, seamless: bool, figures: list[str]
    ) -> None:
        """Record a raised train.steps. It is `seamless` if no step so far would have differed."""
        provenance = self.provenance()
        before, after = provenance.steps, experiment.settings.train.steps

        def set_results_aside() -> None:
            paths = [self.path / name for name in [*figures, *(table.name for table in TABLES)]]
            for path in (*storage.children(self.path / TOKEN_LOSSES), *paths):
                if path.exists():
                    self._copy(path, self._earlier(before))
                    path.unlink()

        hosts.on_host_zero(set_results_aside)
        extensions = provenance.extensions
        extensions.append({"from_steps": before, "at_step": step, "seamless": seamless})
        provenance.recipe["train.steps"] = after
        provenance.label = label_of(
            experiment, corpus, provenance.parent, [e for e in extensions if not e["seamless"]]
        )
        provenance.write(self.path)
        how = "the same as" if seamless else "unlike"
        console.note(
            f"{self.path.name}: continuing from {before} to {after} steps. The schedule will be "
            f"{how} a fresh run's."
        )

    def begin(
        self,
        experiment: Experiment,
        corpus: Corpus,
        launch: dict[str, Any] | None = None,
        eval_fingerprint: str | None = None,
        **facts: Any,
    ) -> None:
        """Record the run, or this launch of it. config.json comes last and marks it as whole.

        `facts` are fields of a new run's `Provenance`.
        """
        if self.holds_run:
            provenance = self.provenance()
        else:
            label, recipe = (
                label_of(experiment, corpus, facts.get("parent")),
                recipe_keys(experiment.settings),
            )
            provenance = Provenance(label, compat.recorded(recipe), _wandb_id(), **facts)
            provenance.corpus_fingerprint = corpus.fingerprint
        codes = {role: one.code for role, one in experiment.plugins.items() if one.code}
        provenance.method_sha256 |= {role: code.digest for role, code in codes.items()}
        provenance.eval_fingerprint = eval_fingerprint
        if launch:
            provenance.launches.append(launch | environment())
        provenance.write(self.path)
        for role, code in codes.items():
            storage.write_bytes(self.stored_code(role), code.content)
            for module, content in code.imports:
                storage.write_bytes(self.path / f"{role}.imports.{module}{CODE_SUFFIX}", content)
        write_record(self.path, experiment.settings, corpus)
        self._write_config(experiment.settings.flat)

    def check_outside(self, label: str, seed: int) -> None:
        self.check_empty_or_run()
        if self.holds_run:
            was = self.provenance()
            require(
                (was.label, was.recipe["seed"]) == (label, seed),
                f"{self.path} holds {was.label} with seed {was.recipe['seed']}, not {label} "
                f"with seed {seed}. Choose another workdir.",
            )

    def begin_outside(self, label: str, settings: Settings) -> None:
        """Sets the folder up for `evaluate_model`, which knows only a model's name and length."""
        recipe = {"seed": settings.seed, "train.length": settings.train.length, "train.steps": 0}
        Provenance(label, recipe, _wandb_id(), outside=True).write(self.path)
        known = {
            key: v for key, v in settings.flat.items() if not key.startswith(("model.", "train."))
        }
        self._write_config(known | recipe)

    def _write_config(self, flat: Flat) -> None:
        storage.write_json(self.config_path, {compat.VERSION_KEY: compat.FORMAT} | nest(flat))


def _wandb_id() -> str:
    """A trial of `wandb agent` must report under the id that the agent gave it."""
    given = os.environ.get("WANDB_SWEEP_ID") and os.environ.get("WANDB_RUN_ID")
    return hosts.on_host_zero(lambda: given or os.urandom(8).hex())
