"""What may differ from a model as it was trained, and the words that name the difference."""

import dataclasses
from pathlib import Path

from posemb.config import keys, stacks, tokens
from posemb.config.experiment import Experiment, resolve
from posemb.config.keys import Flat
from posemb.config.lookup import find_method
from posemb.config.masks import sized_mask
from posemb.config.model_keys import VARIANT_KEYS
from posemb.config.options import differences
from posemb.config.schema import Settings
from posemb.data import tfds
from posemb.errors import UsageError, require
from posemb.models.parameters import named, parameters
from posemb.plugins import Plugin
from posemb.runs.checkpoints import require_fit

MASK = "eval.mask"


@dataclasses.dataclass(frozen=True)
class Variant:
    experiment: Experiment
    name: str  # empty for the model as it was trained


def varies_the_model(key: str) -> bool:
    return key in VARIANT_KEYS or key == MASK or stacks.is_method_key(key)


def variants_of(
    asked: Experiment, saved: Flat, digests: dict[str, str] | None = None
) -> list[Variant]:
    """The model as asked for, then each of `eval.variants`. All take the same weights.

    `saved` and `digests` are the config and users' code as trained.
    """
    digests = _digests(asked) if digests is None else digests
    base = _masked(asked)
    found = [Variant(base, " ".join(_changed(saved, base, digests)))]
    shapes = named(parameters(base.abstract_model())) if asked.settings.eval.variants else {}
    for name, changes in _listed(asked.settings).items():
        try:
            experiment = _masked(_with(asked, changes))
            require_fit(named(parameters(experiment.abstract_model())), shapes)
        except UsageError as error:
            raise UsageError(f"eval.variants.{name}: {error}") from None
        words = _changed(saved, experiment, digests)
        require(
            _changed(base.flat, experiment, _digests(base)),
            f"eval.variants.{name} changes nothing: the plain model is always scored. Remove it.",
        )
        found.append(
            Variant(experiment, " ".join(words if words[:1] == [name] else [f"{name}:", *words]))
        )
    return found


def _digests(experiment: Experiment) -> dict[str, str]:
    return {stack: m.code.digest for stack, m in experiment.methods.items() if m.code}


def _listed(settings: Settings) -> dict[str, Flat]:
    listed: dict[str, Flat] = {}
    for dotted, value in settings.eval.variants.items():
        name, _, key = dotted.partition(".")
        require(key, f"eval.variants.{name} must hold config keys, such as {name}.{keys.METHOD}.")
        listed.setdefault(name, {})[key] = value
    for name, changes in listed.items():
        listed[name] = keys.checked(changes)
        for key in listed[name]:
            require(
                varies_the_model(key),
                f"eval.variants.{name} cannot set {key}. Variants are scored on the same targets, "
                "so they may change only the method, its options, the mask and the precision.",
            )
    return listed


def _with(experiment: Experiment, changes: Flat) -> Experiment:
    def find(role: str, spec: str) -> Plugin | None:
        own = experiment.plugins.get(role)
        return own if role not in keys.STACKS or (own and own.spec == spec) else find_method(spec)

    return dataclasses.replace(
        resolve(experiment.flat, changes, find), tokenizer=experiment.tokenizer
    )


def _masked(experiment: Experiment) -> Experiment:
    """Replaces `eval.mask` by the `model.*` keys that it stands for."""
    mask = experiment.settings.eval.mask
    if mask is None:
        return experiment
    changes = sized_mask(mask, experiment.flat, max(experiment.objective.widths))
    require(changes, f"eval.mask={mask} adds nothing to this model's own mask. Unset eval.mask.")
    return _with(experiment, changes | {MASK: None})


def _changed(saved: Flat, now: Experiment, digests: dict[str, str]) -> list[str]:
    flat, by_stack = now.flat, {}
    for stack, before in stacks.choices(saved).items():
        method, words = now.methods[stack], []
        require(
            _has_pose(before) or not _has_pose(stacks.choice(flat, stack)),
            "pose acts only in training, so it would change nothing here. Fine-tune under it with "
            "train.init_from, or choose another model.position_embedding_type.",
        )
        digest = method.code and method.code.digest
        if method.name != before.spec.rpartition(":")[2] or digest != digests.get(stack):
            words.append(method.name + (f"#{digest[:8]}" if digest else ""))
        by_stack[stack] = words + differences(before, stacks.choice(flat, stack), method.factory)
    first, *others = by_stack.values()
    alike = all(words == first for words in others)
    words = first if alike else [f"{stack}.{w}" for stack, ws in by_stack.items() for w in ws]
    return words + [
        f"{k.removeprefix('model.')}={flat[k]}" for k in VARIANT_KEYS if flat[k] != saved.get(k)
    ]


def _has_pose(choice: stacks.Choice) -> bool:
    return "pose" in (choice.spec, *choice.options.values())


def mask_of(settings: Settings) -> str:
    """Describes the attention mask in words. It is empty if every token is visible."""
    model = settings.model
    names = ("window", "global_window", "sinks", "mask_block")
    sizes = {name: getattr(model, name) for name in names}
    layers = [] if model.window_layers == "all" else [f"window_layers={model.window_layers}"]
    return " ".join([*(f"{name}={size}" for name, size in sizes.items() if size), *layers])


def text_variant(settings: Settings) -> list[str]:
    """The words that a variant's name gets for other text, a start token or task options."""
    source, words = (
        settings.data.eval_source,
        ["start_token"] if tokens.adds_start(settings) else [],
    )
    words += [f"task.{name}={value}" for name, value in sorted(settings.eval.task_options.items())]
    if source and source.startswith(tfds.PREFIX):
        return [f"eval_source={source}", f"eval_split={settings.data.eval_split or 'test'}", *words]
    if source:
        return [f"eval_source={Path(source).name}", *words]
    return words if settings.eval.split == "test" else [f"split={settings.eval.split}", *words]
