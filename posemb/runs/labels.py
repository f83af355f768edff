"""What makes two runs the same: the keys and code that decide the weights, and their label."""

import json
from collections.abc import Sequence
from typing import Any

from flax import nnx

from posemb.config.declaring import Change, Flat
from posemb.config.load import flatten
from posemb.config.method_options import construct, defaults, derived_options, owners
from posemb.config.plugin_options import EVALUATOR
from posemb.config.resolve import Experiment
from posemb.config.schema import Settings, change_of, is_method_key, method_key
from posemb.data.corpus import Corpus, fingerprint
from posemb.plugins import name_of
from posemb.runs import compat
from posemb.runs.provenance import Origin
from posemb.system.user_code import UserCode

DECIDING = (Change.NEVER, Change.FINE_TUNING, Change.VARIANT)


def training_code(experiment: Experiment) -> dict[str, UserCode]:
    """The code of the user's plug-ins that affect the weights, by role."""
    plugins = experiment.plugins.items()
    return {r: one.code for r, one in plugins if one.code and not r.startswith(EVALUATOR)}


def recipe_keys(settings: Settings) -> Flat:
    """The keys that decide the weights. Files count by their content, so they may move."""
    mixer = settings.model.mixer
    portable = settings.replace(
        model={"mixer": mixer and name_of(mixer)},
        train={"init_from": None, "optimizer": name_of(settings.train.optimizer)},
    )
    recipe = {
        key: value
        for key, value in portable.flat.items()
        if value is not None and change_of(key) in DECIDING and not is_method_key(key)
    }
    for stack, choice in settings.model.choices.items():
        recipe[method_key(stack)] = name_of(choice.spec)
        recipe |= flatten(choice.options, f"model.{stack}.position_options.")
    return json.loads(json.dumps(recipe))


def recipe_of(experiment: Experiment) -> Flat:
    """The keys and code hashes that decide the weights. The corpus is not included."""
    codes = {f"{stack}.code": code.digest for stack, code in training_code(experiment).items()}
    return recipe_keys(experiment.settings) | codes


def differences(saved: Flat, wanted: Flat) -> str:
    before, now = compat.recorded(saved), compat.recorded(wanted)
    differing = (key for key in before | now if before.get(key) != now.get(key))
    return "; ".join(
        f"{key}: {saved.get(key)!r} there, {wanted.get(key)!r} here" for key in differing
    )


def label_of(
    experiment: Experiment,
    corpus: Corpus,
    parent: Origin | None,
    extensions: Sequence[Any] = (),
) -> str:
    """The method, its options and any mixer, and a hash of all else that decides but the seed."""
    if parent and not experiment.settings.train.steps:
        # A published model's length, objective and tokenizer are not all settled by its files.
        objective, name = experiment.objective, parent.label.rpartition(" #")[0]
        described = [parent.revision, objective.length, objective.name, corpus.tokenizer.digest]
        return f"{name} #{fingerprint(described)[:8]}"
    origin = {"parent": parent.label} if parent else {}
    recipe = compat.recorded(recipe_keys(experiment.settings)) | {"seed": None} | origin
    codes = [code.digest for code in training_code(experiment).values()]
    inputs = [corpus.fingerprint, *codes, *map(json.dumps, extensions)]
    digest = fingerprint([json.dumps(recipe, sort_keys=True), *inputs])
    words = ["/".join(dict.fromkeys(_method_words(experiment, s) for s in experiment.methods))]
    if mixer := experiment.settings.model.mixer:
        words.append(f"mixer={name_of(mixer)}")
    if parent:
        words.append("fine-tuned")
    if extensions:
        words.append("extended")
    return f"{' '.join(words)} #{digest[:8]}"


def _method_words(experiment: Experiment, stack: str) -> str:
    """The method's name, and each option that has neither today's default nor an earlier one."""
    method, options = experiment.methods[stack], experiment.settings.model.choice(stack).options
    today = defaults(method.factory, options)
    earlier = {
        name: compat.earlier_defaults(owner).get(name.rpartition(".")[2], today[name])
        for name, owner in owners(method.factory, options).items()
    }
    # An option whose default has always followed from the sizes is never shown.
    shown = {name: v for name, v in options.items() if earlier[name] not in (None, v)}
    if unset := {name: None for name in shown if today[name] is None}:
        dims = experiment.build_position(stack).dims
        today |= derived_options(
            construct(method.factory, dims, nnx.Rngs(0), options | unset), options | unset
        )
    return " ".join([method.name, *(f"{k}={v}" for k, v in shown.items() if v != today[k])])
