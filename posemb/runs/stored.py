"""A run's checkpoints as a source of weights."""

import copy
import dataclasses
import functools
import os
from typing import Any, Literal

import jax.numpy as jnp

from posemb import mesh, pretrained
from posemb.config import keys, lookup, stacks
from posemb.config.experiment import Experiment
from posemb.config.keys import Flat
from posemb.config.lookup import Find
from posemb.config.values import fit
from posemb.data.corpus import Corpus, Trained
from posemb.data.tokenizers.base import Tokenizer
from posemb.errors import UsageError, require
from posemb.models.parameters import Parameters
from posemb.plugins import Plugin, UserCode, read_user_code
from posemb.runs.checkpoints import Checkpoints, checksums, read
from posemb.runs.corpus import read_trained, stored_tokenizer
from posemb.runs.folder import RunFolder
from posemb.runs.published import Published
from posemb.runs.weights import WeightSource


class Stored(WeightSource):
    def __init__(self, folder: RunFolder, use_stored_method: bool = False) -> None:
        self.folder, self.use_stored_method = folder, use_stored_method
        self.saved, self.code_digests = folder.config(), folder.provenance()["method_sha256"]
        self.saved["model.attention_backend"] = "auto"  # the choice was for the training's devices
        self._checksum = 0

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer, parent = stored_tokenizer(self.folder.path), self.folder.provenance()["parent"]
        if parent and not parent["config"]["train.steps"] and not tokenizer.metadata.generation:
            # Early fine-tuned runs did not store their published parent's generation settings.
            ids = {"bos_token_id": tokenizer.specials.start, "eos_token_id": tokenizer.specials.end}
            tokenizer.metadata = dataclasses.replace(tokenizer.metadata, generation=ids)
        return tokenizer

    @property
    def trained(self) -> Trained:
        return read_trained(self.folder.path)

    def corpus(self, experiment: Experiment) -> Corpus:
        corpus = super().corpus(experiment)
        require(
            corpus.fingerprint == self.folder.provenance()["corpus_fingerprint"],
            f"The corpus {experiment.settings.data.source} differs from the one this run was "
            "trained on, so its test split may hold training text. Point data.source to the "
            "original (for 'builtin', use the same Python version), or set data.eval_source to "
            "other text.",
        )
        return corpus

    def weights(self, like: Parameters, split: bool, dtype: Any = jnp.float32) -> Parameters:
        checkpoints, step = Checkpoints(self.folder.path), self.wanted_step
        items = {"parameters": mesh.like_weights(like, split)}
        found = read(checkpoints.path / str(step), items) if step else checkpoints.newest(items)
        if found is None:
            raise UsageError(f"{self.folder.path} has no checkpoint yet. Run `posemb train` first.")
        self.step, self._checksum = found.step, checksums(found.items)["parameters"]
        return found.items["parameters"]

    def identity(self) -> dict[str, Any]:
        """Call `weights` first, since it decides which step is used."""
        label = self.folder.provenance()["label"]
        unfinished = f" at step {self.step}" * (self.step != self.saved["train.steps"])
        revision = f"step {self.step}, checksum {self._checksum:08x}"
        return {"name": str(self.folder.path), "label": label + unfinished, "revision": revision}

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
        def is_named(role: str) -> bool:
            """Whether the user has asked for a plug-in other than the one that the run names."""
            if role.startswith(lookup.EVALUATOR):
                return "eval.protocols" in changes
            if role in keys.STACKS:
                before, now = (stacks.choice(c, role) for c in (self.saved, self.saved | changes))
                return now.spec != before.spec
            source = self.saved["data.source"]
            return role == lookup.TASK and changes.get("data.source", source) != source

        require(
            not self.use_stored_method or not all(map(is_named, self.code_digests)),
            "The stored copy is for a run's own user-written method, not for the one asked for.",
        )

        def find(role: str, spec: str) -> Plugin | None:
            if role == lookup.OPTIMIZER and not keys.under(changes, keys.OPTIMIZER_OPTIONS):
                return None  # trained weights need none
            own = ":" in spec and not is_named(role)
            return lookup.find(role, spec, self._trained_code(role, spec) if own else None)

        return find

    def _trained_code(self, role: str, spec: str) -> UserCode:
        """The code that the run was trained with. A run's folder may come from anyone."""
        stored, digest = self.folder.stored_code(role), self.code_digests.get(role)
        if self.use_stored_method:
            code = UserCode(stored, stored.read_bytes() if stored.is_file() else b"")
            require(
                code.digest == digest, f"{stored} is not the code that this run was trained with."
            )
            return code
        remedy = (
            f"To run the copy stored with the run, read {stored} first, then pass "
            "--use-stored-method (in Python, use_stored_method=True)."
        )
        try:
            original = read_user_code(spec)
        except UsageError as error:
            raise UsageError(f"{error} {remedy}") from None
        assert original is not None
        inside = original.path.resolve().is_relative_to(self.folder.path)
        require(not inside, f"{original.path} is part of the run's folder. {remedy}")
        require(original.digest == digest, f"{original.path} has changed since training. {remedy}")
        return original


def open_weights(spec: str | os.PathLike[str], use_stored_method: bool = False) -> WeightSource:
    """Opens `hf:NAME`, a checkpoint's folder, a run, or a folder of a published model's results."""
    if pretrained.is_checkpoint(spec):
        origin: WeightSource = Published(spec)
    else:
        folder = RunFolder(spec)
        if folder.config()["train.steps"]:
            return Stored(folder, use_stored_method)
        parent = folder.provenance()["parent"]
        origin = Published(parent["name"], parent["revision"])
    require(not use_stored_method, "A published model has no stored method. Remove that option.")
    return origin
