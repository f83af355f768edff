"""What makes two runs the same: the keys and code that decide the weights, and their label."""

import json
from collections.abc import Sequence
from typing import Any

from flax import nnx

from posemb.config import keys, lookup, stacks
from posemb.config.data_keys import SOURCE_KEYS
from posemb.config.experiment import Experiment
from posemb.config.options import construct, defaults, derived_options, owners
from posemb.config.schema import shapes_training
from posemb.data.corpus import Corpus, fingerprint
from posemb.plugins import name_of
from posemb.runs import compat
from posemb.user_code import UserCode


def training_code(experiment: Experiment) -> dict[str, UserCode]:
    """The code of the user's plug-ins that affect the weights, by role."""
    plugins = experiment.plugins.items()
    return {r: one.code for r, one in plugins if one.code and not r.startswith(lookup.EVALUATOR)}


def recipe_keys(flat: keys.Flat) -> keys.Flat:
    """The keys that decide the weights. Files count by their content, so they may move."""
    recipe = {
        key: value
        for key, value in flat.items()
        if shapes_training(key)
        and value is not None
        and key not in (*SOURCE_KEYS, "train.init_from")
        and not stacks.is_method_key(key)
    }
    if "train.optimizer" in recipe:
        recipe["train.optimizer"] = name_of(recipe["train.optimizer"])
    for stack, choice in stacks.choices(flat).items():
        recipe[stacks.type_key(stack)] = choice.spec.rpartition(":")[2]
        recipe |= keys.flatten(choice.options, stacks.options_prefix(stack))
    return json.loads(json.dumps(recipe))


def recipe_of(experiment: Experiment) -> keys.Flat:
    """The keys and code hashes that decide the weights. The corpus is not included."""
    codes = {f"{stack}.code": code.digest for stack, code in training_code(experiment).items()}
    return recipe_keys(experiment.flat) | codes


def differences(saved: keys.Flat, wanted: keys.Flat) -> str:
    before, now = compat.recorded(saved), compat.recorded(wanted)
    differing = (key for key in before | now if before.get(key) != now.get(key))
    return "; ".join(
        f"{key}: {saved.get(key)!r} there, {wanted.get(key)!r} here" for key in differing
    )


def label_of(
    experiment: Experiment,
    corpus: Corpus,
    parent: dict[str, Any] | None,
    extensions: Sequence[Any] = (),
) -> str:
    """The method, its chosen options, and a hash of all that decides the weights but the seed."""
    if parent and not experiment.settings.train.steps:
        # A published model's length, objective and tokenizer are not all settled by its files.
        objective, name = experiment.objective, parent["label"].rpartition(" #")[0]
        described = [parent["revision"], objective.length, objective.name, corpus.tokenizer.digest]
        return f"{name} #{fingerprint(described)[:8]}"
    origin = {"parent": parent["label"]} if parent else {}
    recipe = compat.recorded(recipe_keys(experiment.flat)) | {"seed": None} | origin
    codes = [code.digest for code in training_code(experiment).values()]
    inputs = [corpus.fingerprint, *codes, *map(json.dumps, extensions)]
    digest = fingerprint([json.dumps(recipe, sort_keys=True), *inputs])
    words = ["/".join(dict.fromkeys(_method_words(experiment, s) for s in experiment.methods))]
    if parent:
        words.append("fine-tuned")
    if extensions:
        words.append("extended")
    return f"{' '.join(words)} #{digest[:8]}"


def _method_words(experiment: Experiment, stack: str) -> str:
    """The method's name, and each option that has neither today's default nor an earlier one."""
    method, options = experiment.methods[stack], stacks.choice(experiment.flat, stack).options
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
