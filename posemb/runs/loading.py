"""Opens a saved run, with overrides on top of its config."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from posemb import console
from posemb.config import keys, lookup
from posemb.config.experiment import Experiment, resolve
from posemb.config.keys import METHOD, OPTIONS
from posemb.config.settings import FREE_PREFIXES
from posemb.data.tokenizer import ByteTokenizer
from posemb.errors import UsageError, require
from posemb.models.parameters import parameters, rebuilder
from posemb.models.transformer import Transformer
from posemb.runs.checkpoints import Checkpoints
from posemb.runs.folder import RunFolder

# Overrides of these change what is measured, so they name a variant.
VARIANT_KEYS = (METHOD, OPTIONS, "model.window", "model.dtype", "data.eval_source", "eval.split")
# data.source may say where the same corpus is now.
CHANGEABLE = (*VARIANT_KEYS, *FREE_PREFIXES, "data.source")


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
    for key, value in changes.items():
        require(
            key.startswith(CHANGEABLE) or value == saved[key],
            f"{key} was fixed when this run was trained. Remove the override, or train a new run.",
        )
    digest = folder.provenance()["method_sha256"]
    require(
        not use_stored_method or (digest and METHOD not in changes),
        "The stored copy is for a run's own user-written method, which is not the one asked for.",
    )

    def find(spec: str) -> lookup.Method:
        if METHOD in changes or ":" not in spec:
            return lookup.find_method(spec)
        return lookup.find_method(spec, _trained_code(folder, spec, digest, use_stored_method))

    experiment = resolve(saved, changes, find)
    checkpoints = Checkpoints(folder.path)
    step = checkpoints.latest()
    if step is None:
        raise UsageError(f"{folder.path} has no checkpoint yet. Run `posemb train` on it first.")
    fresh = experiment.build()
    model = rebuilder(fresh)(checkpoints.restore(step, "parameters", parameters(fresh)))
    variant = _changed(saved, experiment, changes, digest)
    if step < experiment.settings.train.steps:
        console.note(f"This run is unfinished: using step {step} of {saved['train.steps']}.")
        variant.append(f"step={step}")
    return Run(folder, experiment, model, " ".join(variant))


def _trained_code(folder: RunFolder, spec: str, digest: str, stored: bool) -> lookup.UserCode:
    """The code that the run was trained with. A run's folder may come from anyone."""
    copy = folder.stored_method_path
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


def _changed(
    saved: keys.Flat, now: Experiment, changes: keys.Flat, digest: str | None
) -> list[str]:
    words = []
    code = now.method.code
    if now.method.name != saved[METHOD].rpartition(":")[2] or (code and code.digest) != digest:
        words.append(now.method.name + (f"#{code.digest[:8]}" if code else ""))
    for key in sorted(changes):
        value = now.flat[key]
        if key != METHOD and key.startswith(VARIANT_KEYS) and _differ(value, saved.get(key)):
            shown = Path(value).name if key == "data.eval_source" and value else value
            words.append(f"{key.rpartition('.')[2]}={shown}")
    return words


def _differ(value: Any, saved: Any) -> bool:
    return value != (tuple(saved) if isinstance(saved, list) else saved)


def load(
    workdir: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    use_stored_method: bool = False,
) -> tuple[Transformer, ByteTokenizer]:
    """A saved run's model and tokenizer. `overrides` maps dotted `model.*` keys to values."""
    for key in keys.checked(overrides or {}):
        require(key.startswith("model."), f"{key} has no effect on a loaded model. Remove it.")
    return open_run(workdir, overrides, use_stored_method).model, ByteTokenizer()
