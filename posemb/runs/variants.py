"""What may differ from a model as it was trained, and the words that name the difference."""

import dataclasses
from pathlib import Path

from posemb.config import tokens
from posemb.config.declaring import Change, Flat
from posemb.config.load import checked
from posemb.config.masks import masked
from posemb.config.method_options import differences, find_method
from posemb.config.resolve import Experiment, resolve
from posemb.config.schema import METHOD, STACKS, Choice, Hyperparameters, Model, Settings
from posemb.data import hub, tfds
from posemb.data.sources import short_names
from posemb.errors import UsageError, require
from posemb.models.parameters import named, parameters
from posemb.plugins import Plugin
from posemb.runs.checkpoints import require_fit
from posemb.runs.overrides import VARIANT, check_overrides


@dataclasses.dataclass(frozen=True)
class Variant:
    experiment: Experiment
    name: str  # empty for the model as it was trained


def variants_of(
    experiment: Experiment, trained: Model, digests: dict[str, str] | None = None
) -> list[Variant]:
    """The model as asked for, then each of `eval.variants`. All take the same weights.

    `digests` are those of users' code as it was trained.
    """
    digests = _digests(experiment) if digests is None else digests
    base, listed = _masked(experiment), _listed(experiment.settings)
    variants = [Variant(base, " ".join(_changed(trained, base, digests)))]
    shapes = named(parameters(base.abstract_model())) if listed else {}
    for name, changes in listed.items():
        try:
            check_overrides(changes, VARIANT)
            varied = _masked(_with(experiment, changes))
            require_fit(named(parameters(varied.abstract_model())), shapes)
        except UsageError as error:
            raise UsageError(f"eval.variants.{name}: {error}") from None
        words = _changed(trained, varied, digests)
        require(
            _changed(base.settings.model, varied, _digests(base)),
            f"eval.variants.{name} changes nothing: the plain model is always scored. Remove it.",
        )
        words = words if words[:1] == [name] else [f"{name}:", *words]
        variants.append(Variant(varied, " ".join(words)))
    return variants


def _digests(experiment: Experiment) -> dict[str, str]:
    return {stack: m.code.digest for stack, m in experiment.methods.items() if m.code}


def _listed(settings: Settings) -> dict[str, Flat]:
    listed: dict[str, Flat] = {}
    for dotted, value in settings.eval.variants.items():
        name, _, key = dotted.partition(".")
        require(key, f"eval.variants.{name} must hold config keys, such as {name}.{METHOD}.")
        listed.setdefault(name, {})[key] = value
    return {name: checked(changes) for name, changes in listed.items()}


def _with(experiment: Experiment, changes: Flat) -> Experiment:
    def find(role: str, spec: str) -> Plugin | None:
        own = experiment.plugins.get(role)
        return own if role not in STACKS or (own and own.spec == spec) else find_method(spec)

    return dataclasses.replace(
        resolve(experiment.settings, changes, find), tokenizer=experiment.tokenizer
    )


def _masked(experiment: Experiment) -> Experiment:
    """Replaces `eval.mask` by the `model.*` keys that it stands for."""
    mask = experiment.settings.eval.mask
    if mask is None:
        return experiment
    model = masked(experiment.settings.model, mask, max(experiment.objective.widths))
    require(
        model != experiment.settings.model,
        f"eval.mask={mask} adds nothing to this model's own mask. Unset eval.mask.",
    )
    return experiment.with_settings(model=model, eval={"mask": None})


def _changed(trained: Model, now: Experiment, digests: dict[str, str]) -> list[str]:
    model, by_stack = now.settings.model, {}
    for stack, before in trained.choices.items():
        method, words = now.methods[stack], []
        require(
            _has_pose(before) or not _has_pose(model.choice(stack)),
            "pose acts only in training, so it would change nothing here. Fine-tune under it with "
            "train.init_from, or choose another model.position_embedding_type.",
        )
        digest = method.code and method.code.digest
        if method.name != before.spec.rpartition(":")[2] or digest != digests.get(stack):
            words.append(method.name + (f"#{digest[:8]}" if digest else ""))
        by_stack[stack] = words + differences(before, model.choice(stack), method.factory)
    first, *others = by_stack.values()
    alike = all(words == first for words in others)
    words = first if alike else [f"{stack}.{w}" for stack, ws in by_stack.items() for w in ws]
    return words + [
        f"{name}={model.get(name)}"
        for name, key in Hyperparameters.declared().items()
        if key.change == Change.VARIANT and model.get(name) != trained.get(name)
    ]


def _has_pose(choice: Choice) -> bool:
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
    source = settings.data.eval_source
    words = ["start_token"] if tokens.adds_start(settings) else []
    words += [f"task.{name}={value}" for name, value in sorted(settings.eval.task_options.items())]
    if source and (source.startswith(tfds.PREFIX) or hub.is_dataset(source)):
        return [f"eval_source={source}", f"eval_split={settings.data.eval_split or 'test'}", *words]
    if source:
        return [f"eval_source={Path(source).name}", *words]
    if only := settings.eval.only_source:
        locations = list(settings.data.weights)
        words.append(f"eval_source=held-out {short_names(locations)[locations.index(only)]}")
    return words if settings.eval.split == "test" else [f"split={settings.eval.split}", *words]
