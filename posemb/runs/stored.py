"""A run's checkpoints as a source of weights."""

import copy
import dataclasses
import functools
import os
from typing import Any, Literal

import jax.numpy as jnp

from posemb import pretrained
from posemb.config.declaring import Flat
from posemb.config.plugin_options import EVALUATOR, OPTIMIZER, TASK, Find, find_plugin
from posemb.config.resolve import Experiment
from posemb.config.schema import STACKS, Settings
from posemb.config.values import fit
from posemb.data.corpus import Corpus, Trained
from posemb.data.tokenizers.base import Tokenizer
from posemb.errors import UsageError, require
from posemb.models.parameters import Parameters
from posemb.plugins import Plugin
from posemb.runs import compat, trust
from posemb.runs.checkpoints import Checkpoints, checksums, read
from posemb.runs.corpus import read_trained, stored_tokenizer
from posemb.runs.folder import RunFolder
from posemb.runs.metrics import Metrics, tokens_per_step
from posemb.runs.provenance import Origin
from posemb.runs.published import Published
from posemb.runs.weights import WeightSource
from posemb.system import mesh
from posemb.system.user_code import UserCode, absolute, read_copy, read_user_code


class Stored(WeightSource):
    def __init__(self, folder: RunFolder, use_stored_method: bool = False) -> None:
        self.folder, self.use_stored_method = folder, use_stored_method
        saved, self.provenance = folder.read()
        self.code_digests = self.provenance.method_sha256
        # The backend was chosen for the training's devices. With its own cache, the run's sender
        # could have files written anywhere.
        self.saved = saved.replace(model={"attention_backend": "auto"}, data={"cache_dir": None})
        self._checksum = 0

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer, parent = stored_tokenizer(self.folder.path), self.provenance.parent
        metadata, specials = tokenizer.metadata, tokenizer.specials
        generation = compat.generation(
            metadata.generation, parent.config if parent else None, specials.start, specials.end
        )
        tokenizer.metadata = dataclasses.replace(metadata, generation=generation)
        return tokenizer

    @property
    def trained(self) -> Trained:
        return read_trained(self.folder.path)

    def corpus(self, experiment: Experiment) -> Corpus:
        corpus = super().corpus(experiment)
        require(
            corpus.fingerprint == self.provenance.corpus_fingerprint,
            f"The corpus {experiment.settings.data.described} differs from the one this run was "
            "trained on, so its test split may hold training text. Point data.source to the "
            "original (for 'builtin', use the same Python version), or set data.eval_source to "
            "other text.",
        )
        return corpus

    def weights(self, like: Parameters, split: bool, dtype: Any = jnp.float32) -> Parameters:
        checkpoints, step = Checkpoints(self.folder.path), self.wanted_step
        items = {"parameters": mesh.like_weights(like, split)}
        checkpoint = (
            read(checkpoints.path / str(step), items) if step else checkpoints.newest(items)
        )
        if checkpoint is None:
            raise UsageError(f"{self.folder.path} has no checkpoint yet. Run `posemb train` first.")
        self.step, self._checksum = checkpoint.step, checksums(checkpoint.items)["parameters"]
        return checkpoint.items["parameters"]

    def identity(self) -> Origin:
        """Call `weights` first, since it decides which step is used."""
        unfinished = "" if self.step == self.saved.train.steps else f" at step {self.step}"
        revision = f"step {self.step}, checksum {self._checksum:08x}"
        budget = self.provenance.budget(
            self.step or 0, tokens_per_step(Metrics(self.folder.path).read())
        )
        label, ends = self.provenance.label + unfinished, self.provenance.stage_ends
        return Origin(
            str(self.folder.path), label, revision, None, *budget, ends, self.folder.stages()
        )

    def at(self, step: int | str) -> list[WeightSource]:
        step = fit("--step", step, int | Literal["all"])
        steps = Checkpoints(self.folder.path).steps()
        require(
            step in steps or (step == "all" and steps),
            f"{self.folder.path} has no checkpoint of step {step}. It keeps "
            f"{', '.join(map(str, steps)) or 'none'}; train.keep_checkpoints keeps more.",
        )
        origins = {number: copy.copy(self) for number in steps if step in (number, "all")}
        for number, origin in origins.items():
            origin.wanted_step = number
        return [*origins.values()]

    def finder(self, changes: Flat) -> Find:
        given, wanted = Settings.of(changes), Settings.of(self.saved.flat | changes)

        def is_named(role: str) -> bool:
            """Whether the user has asked for a plug-in other than the one that the run names."""
            if role.startswith(EVALUATOR):
                return given.eval.protocols is not None
            if role in STACKS:
                return wanted.model.choice(role).spec != self.saved.model.choice(role).spec
            return role == TASK and wanted.data.source != self.saved.data.source

        allowed = {spec for _, spec in trust.code_in(changes)}
        require(
            not self.use_stored_method or not all(map(is_named, self.code_digests)),
            "The stored copy is for a run's own user-written method, not for the one asked for.",
        )

        def find(role: str, spec: str) -> Plugin | None:
            if role == OPTIMIZER and not given.train.optimizer_options:
                return None  # trained weights need none
            is_allowed = absolute(spec) in allowed
            if ":" not in spec or (is_named(role) and is_allowed):
                return find_plugin(role, spec)
            code = self._trained_code(role, spec)
            if not (self.use_stored_method or is_allowed):
                trust.require_own(code, self._remedy(role))
            self.code_digests[role] = code.digest
            return find_plugin(role, spec, code)

        return find

    def _trained_code(self, role: str, spec: str) -> UserCode:
        """Reads the code that the run was trained with, from its copy or else from its original."""
        stored, digest = self.folder.stored_code(role), self.code_digests.get(role)
        if self.use_stored_method:
            require(stored.is_file(), f"{stored} is missing. Restore it from a copy.")
            code = read_copy(stored, spec)
            require(
                compat.is_recorded_code(code, digest),
                f"{stored}, with the modules that it imports, is not the code that this run was "
                "trained with. Restore any such module from its copy beside that file.",
            )
            return code
        remedy = self._remedy(role)
        try:
            original = read_user_code(spec)
        except UsageError as error:
            raise UsageError(f"{error} {remedy}") from None
        assert original is not None
        inside = original.path.resolve().is_relative_to(self.folder.path)
        require(not inside, f"{original.path} is part of the run's folder. {remedy}")
        require(
            compat.is_recorded_code(original, digest),
            f"{original.path}, or a module that it imports, has changed since training. {remedy}",
        )
        return original

    def _remedy(self, role: str) -> str:
        return (
            f"To run the copy stored with the run, read {self.folder.stored_code(role)} first, "
            "then pass --use-stored-method (in Python, use_stored_method=True)."
        )


def open_weights(spec: str | os.PathLike[str], use_stored_method: bool = False) -> WeightSource:
    """Opens `hf:NAME`, a checkpoint's folder, a run, or a folder of a published model's results."""
    if pretrained.is_checkpoint(spec):
        origin: WeightSource = Published(spec)
    else:
        folder = RunFolder(spec)
        if folder.settings().train.steps:
            return Stored(folder, use_stored_method)
        origin = Published.recorded_in(folder)
    require(not use_stored_method, "A published model has no stored method. Remove that option.")
    return origin
