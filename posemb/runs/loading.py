"""Opens a saved run, with overrides on top of its config."""

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from posemb import console
from posemb.config import keys, lookup, stacks
from posemb.config.data_keys import FREE_DATA_KEYS, SOURCE_KEYS
from posemb.config.experiment import Experiment, resolve
from posemb.config.model_keys import VARIANT_KEYS
from posemb.config.settings import FREE_PREFIXES, Settings
from posemb.config.validation import completed
from posemb.data import tfds
from posemb.data.tokenizers.base import Tokenizer
from posemb.errors import UsageError, require
from posemb.models.parameters import parameters, rebuilder
from posemb.models.transformer import Transformer
from posemb.runs.checkpoints import Checkpoints
from posemb.runs.corpus import require_same_tokenizer, stored_tokenizer
from posemb.runs.folder import RunFolder

CHANGEABLE = (*VARIANT_KEYS, *FREE_DATA_KEYS, *FREE_PREFIXES, *SOURCE_KEYS)


@dataclasses.dataclass(frozen=True)
class Run:
    folder: RunFolder
    experiment: Experiment
    model: Transformer
    variant: str = ""


def open_run(
    workdir: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    use_stored_method: bool = False,
) -> Run:
    folder = RunFolder(workdir)
    saved, changes = folder.config(), keys.checked(overrides or {})
    wanted = completed(saved | changes)
    for key in changes:
        require(
            key.startswith(CHANGEABLE) or stacks.is_method_key(key) or wanted[key] == saved[key],
            f"{key} was fixed when this run was trained. Remove the override, or train a new run.",
        )
    digests = folder.provenance()["method_sha256"]

    def is_named(stack: str) -> bool:
        """Whether the user has asked for a method other than the one that the run names."""
        return stacks.choice(wanted, stack).spec != stacks.choice(saved, stack).spec

    require(
        not use_stored_method or not all(map(is_named, digests)),
        "The stored copy is for a run's own user-written method, which is not the one asked for.",
    )

    def find(stack: str, spec: str) -> lookup.Method:
        if is_named(stack) or ":" not in spec:
            return lookup.find_method(spec)
        code = _trained_code(folder, stack, spec, digests.get(stack), use_stored_method)
        return lookup.find_method(spec, code)

    tokenizer = stored_tokenizer(folder.path)
    if wanted["data.tokenizer"] != saved["data.tokenizer"]:
        require_same_tokenizer(folder.path, tokenizer, wanted["data.tokenizer"])
    experiment = resolve(saved, changes, find).with_tokenizer(tokenizer)
    checkpoints = Checkpoints(folder.path)
    step = checkpoints.latest()
    if step is None:
        raise UsageError(f"{folder.path} has no checkpoint yet. Run `posemb train` on it first.")
    fresh = experiment.build()
    model = rebuilder(fresh)(checkpoints.restore(step, "parameters", parameters(fresh)))
    variant = _changed(saved, experiment, digests) + text_variant(experiment.settings)
    if step < experiment.settings.train.steps:
        console.note(f"This run is unfinished: using step {step} of {saved['train.steps']}.")
        variant.append(f"step={step}")
    return Run(folder, experiment, model, " ".join(variant))


def _trained_code(
    folder: RunFolder, stack: str, spec: str, digest: str | None, stored: bool
) -> lookup.UserCode:
    """The code that the run was trained with. A run's folder may come from anyone."""
    copy = folder.stored_method(stack)
    if stored:
        code = lookup.UserCode(copy, copy.read_bytes() if copy.is_file() else b"")
        require(code.digest == digest, f"{copy} is not the code that this run was trained with.")
        return code
    remedy = (
        f"To run the copy stored with the run, read {copy} first, then pass --use-stored-method "
        "(in Python, use_stored_method=True)."
    )
    try:
        original = lookup.read_user_code(spec)
    except UsageError as error:
        raise UsageError(f"{error} {remedy}") from None
    assert original is not None
    inside = original.path.resolve().is_relative_to(folder.path)
    require(not inside, f"{original.path} is part of the run's folder. {remedy}")
    require(original.digest == digest, f"{original.path} has changed since training. {remedy}")
    return original


def _changed(saved: keys.Flat, now: Experiment, digests: dict[str, str]) -> list[str]:
    """How what is measured differs from the run as it was trained."""
    flat, by_stack = now.flat, {}
    for stack, before in stacks.choices(saved).items():
        method, words = now.methods[stack], []
        digest = method.code and method.code.digest
        if method.name != before.spec.rpartition(":")[2] or digest != digests.get(stack):
            words.append(method.name + (f"#{digest[:8]}" if digest else ""))
        known = lookup.options(method.cls)
        for name, value in stacks.choice(flat, stack).options.items():
            was = before.options.get(name, known[name].default)
            if was != value and was != json.loads(json.dumps(value)):  # JSON has no tuples
                words.append(f"{name}={value}")
        by_stack[stack] = words
    first, *others = by_stack.values()
    alike = all(words == first for words in others)
    words = first if alike else [f"{stack}.{w}" for stack, ws in by_stack.items() for w in ws]
    return words + [
        f"{k.removeprefix('model.')}={flat[k]}" for k in VARIANT_KEYS if flat[k] != saved[k]
    ]


def text_variant(settings: Settings) -> list[str]:
    """Names any text but the test split, however it was asked for."""
    source = settings.data.eval_source
    if source and source.startswith(tfds.PREFIX):
        return [f"eval_source={source}", f"eval_split={settings.data.eval_split or 'test'}"]
    if source:
        return [f"eval_source={Path(source).name}"]
    return [] if settings.eval.split == "test" else [f"split={settings.eval.split}"]


def load(
    workdir: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    use_stored_method: bool = False,
) -> tuple[Transformer, Tokenizer]:
    """A saved run's model and tokenizer. `overrides` maps dotted `model.*` keys to values."""
    for key in keys.checked(overrides or {}):
        require(key.startswith("model."), f"{key} has no effect on a loaded model. Remove it.")
    run = open_run(workdir, overrides, use_stored_method)
    assert run.experiment.tokenizer is not None
    return run.model, run.experiment.tokenizer
