"""Turns a config and its overrides into checked settings, a method and a model."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from posemb.config import presets, references, tokens
from posemb.config.masks import masked
from posemb.config.method_options import (
    checked_options,
    construct,
    derived_options,
    largest_option,
    wraps,
)
from posemb.config.plugin_options import EVALUATOR, MIXER, Find, find_plugin, load_plugins
from posemb.config.rules import completed
from posemb.config.schema import DEFAULTS, METHOD, STACKS, Choice, Model, Settings
from posemb.data.objectives import Objective
from posemb.data.sampler import Sampler
from posemb.data.tokenizers.base import ByteTokenizer, Tokenizer
from posemb.data.tokenizers.loading import load_tokenizer
from posemb.data.tokenizers.training import TRAINED
from posemb.errors import require
from posemb.mixers import Mixer
from posemb.models.config import ModelConfig
from posemb.models.parameters import count, parameters
from posemb.models.transformer import Transformer
from posemb.plugins import Plugin, name_of
from posemb.position import HOOKS, Position
from posemb.system import console, mesh

# Each use of the seed has its own stream, so that a method's draws cannot shift the other weights.
WEIGHTS_STREAM, METHOD_STREAM, STEP_STREAM, MIXER_STREAM = range(4)
COPIES = 4  # training holds each weight, its gradient and Adam's two moments
SMALL_TABLE = 1 << 24  # any machine has room for a table of this many values


def seed_key(seed: int, stream: int) -> jax.Array:
    return jax.random.fold_in(jax.random.key(seed), stream)


@dataclasses.dataclass(frozen=True)
class Experiment:
    settings: Settings  # with every default and option filled in
    plugins: dict[str, Plugin]  # keyed by role, as `plugin_options` defines it
    task: Sampler | None = None
    tokenizer: Tokenizer | None = None  # None until the corpus is prepared or the run is opened

    def with_settings(self, **changes: Any) -> "Experiment":
        """For changes, as `Settings.replace` takes them, on which no other key depends."""
        return dataclasses.replace(self, settings=self.settings.replace(**changes))

    def with_tokenizer(self, tokenizer: Tokenizer) -> "Experiment":
        reader = tokenizer.reading(self.settings.data.special_tokens)
        return dataclasses.replace(self, tokenizer=reader)

    @property
    def methods(self) -> dict[str, Plugin]:
        return {role: plugin for role, plugin in self.plugins.items() if role in STACKS}

    @property
    def evaluators(self) -> list[Plugin]:
        return [one for role, one in self.plugins.items() if role.startswith(EVALUATOR)]

    @property
    def method_name(self) -> str:
        """The method's name, or `encoder's/decoder's` if the two stacks use different methods."""
        return "/".join(dict.fromkeys(method.name for method in self.methods.values()))

    @property
    def objective(self) -> Objective:
        """Until the tokenizer is known, its lengths are right but its token ids are for bytes."""
        data, train, task = self.settings.data, self.settings.train, self.task
        tokenizer = self.tokenizer or ByteTokenizer()
        assert data.objective is not None
        sizes = (train.length, train.source_length or 0, data.mask_rate or 0, data.mean_span or 0)
        ids = (max(tokenizer.vocabulary_size, task.vocabulary if task else 0), tokenizer.specials)
        rows = bool(data.start_token), data.min_length
        architecture = self.settings.model.architecture
        return Objective(data.objective, architecture, *sizes, task, *ids, *rows)

    @property
    def as_evaluated(self) -> Objective:
        """The objective that scoring and generation follow, which `eval.start_token` can change."""
        return tokens.as_evaluated(self.objective, self.settings)

    @property
    def model_config(self) -> ModelConfig:
        name, given = self.settings.data.tokenizer, self.settings.model.vocabulary_size or 0
        if self.tokenizer is None and name in TRAINED:
            require(
                given,
                f"data.tokenizer={name} is made from the corpus, so its size is not known yet. Set "
                "model.vocabulary_size, or use posemb.train and then posemb.load.",
            )
            return self._with_vocabulary(given)
        needed = self.with_tokenizer(self.tokenizer or load_tokenizer(name)).objective.vocabulary
        require(
            not given or given >= needed,
            f"model.vocabulary_size={given} is below the {needed} tokens in use. Unset it.",
        )
        return self._with_vocabulary(given or needed)

    def _with_vocabulary(self, vocabulary: int) -> ModelConfig:
        return ModelConfig.of_model(self.settings.model, vocabulary, self.objective.classes)

    @property
    def model_name(self) -> str:
        mixer = self.settings.model.mixer
        return self.method_name + (f" with {name_of(mixer)}" if mixer else "")

    @property
    def least_parameters(self) -> int:
        """A lower bound on the number of parameters, computed without building the model."""
        model_config = self.model_config
        attention = 2 * (model_config.heads + model_config.kv_heads) * model_config.head_width
        feed_forward = (
            (3 if model_config.gated else 2)
            * model_config.feed_forward_width
            * (model_config.experts or 1)
        )
        stack = len(model_config.attention_blocks) * attention + model_config.layers * feed_forward
        return model_config.width * (model_config.vocabulary + len(self.methods) * stack)

    def build_position(self, stack: str) -> Position:
        objective, method = self.objective, self.methods[stack]
        widths = objective.widths
        length = widths.source if stack == "encoder" and widths.source else widths.tokens
        model_config = self._with_vocabulary(
            objective.vocabulary
        )  # positions do not depend on the vocabulary
        dims = model_config.dims(stack == "decoder" and objective.name != "prefix_lm", length)
        stream = seed_key(self.settings.seed, METHOD_STREAM)
        key = jax.random.fold_in(stream, STACKS.index(stack))
        options = self.settings.model.choice(stack).options

        def make() -> Position:
            with method.running():
                return construct(method.factory, dims, nnx.Rngs(key), options)

        # A user's constructor may need real arrays, so only built-ins are sized in advance.
        rows = 0 if method.code else max(largest_option(options), length)
        if rows * max(dims.width, dims.head_width) * dims.layers > SMALL_TABLE:
            number = count(parameters(nnx.eval_shape(make)))
            parts = mesh.mesh().size if self.settings.train.fsdp else 1
            mesh.require_room(
                4 * number * max(COPIES // parts, 1),
                f"{method.name}'s {number:,} parameters need",
                "Lower its options, train.length or model.width.",
            )
        position = make()
        require(
            dims.causal or position.bidirectional,
            f"{method.name} needs a causal mask ({position.causal_reason}), which "
            f"{'an encoder' if stack == 'encoder' else 'a prefix LM'} lacks. "
            "Choose another method.",
        )
        require(
            position.max_length is None or position.max_length >= length,
            f"{method.name} is defined up to {position.max_length} tokens. Lower train.length.",
        )
        require(
            not (self.settings.model.enhanced_mask_decoder and "embed" in position.hooks(0)),
            f"{method.name} adds absolute positions at the input, and the enhanced mask decoder is "
            "for models that do not. Unset model.enhanced_mask_decoder.",
        )
        require(
            not method.code or any(position.hooks(layer) for layer in range(dims.layers)),
            f"{method.name} overrides no hook, so it would do nothing. Check its methods' names "
            f"against {', '.join(HOOKS)}; or use nope.",
        )
        return position

    def build_mixers(self) -> dict[int, Mixer]:
        """Builds the mixer of each layer that has one."""
        if MIXER not in self.plugins:
            return {}
        plugin, model = self.plugins[MIXER], self.settings.model
        dims = self._with_vocabulary(1).dims(True, self.objective.widths.tokens)
        dims, mixers = dataclasses.replace(dims, layers=model.layers, copy_head=False), {}
        for layer in sorted(set(range(model.layers)) - set(model.attention_blocks)):
            key = jax.random.fold_in(seed_key(self.settings.seed, MIXER_STREAM), layer)
            with plugin.running():
                mixers[layer] = plugin.factory(dims, nnx.Rngs(key), **model.mixer_options)
        return mixers

    def abstract_model(self) -> Transformer:
        """Builds the model with shapes in place of weights, for weights that are loaded later."""
        positions = {stack: self.build_position(stack) for stack in self.methods}
        # A user's mixer is really built, since it may hold arrays that are not weights.
        own = self.build_mixers() if MIXER in self.plugins and self.plugins[MIXER].code else {}
        model = nnx.eval_shape(
            lambda: Transformer(
                self.model_config, positions, nnx.Rngs(0), own or self.build_mixers()
            )
        )
        for stack, position in positions.items():  # and so may a method
            getattr(model, stack).position = position
        for layer, mixer in own.items():
            model.stack.blocks[layer].mixer = mixer
        return model

    def build(self) -> Transformer:
        positions = {stack: self.build_position(stack) for stack in self.methods}
        rngs = nnx.Rngs(seed_key(self.settings.seed, WEIGHTS_STREAM))
        return Transformer(self.model_config, positions, rngs, self.build_mixers())


def resolve(
    config: Any, overrides: Mapping[str, Any] | None = None, find: Find = find_plugin
) -> Experiment:
    """Applies `config` over the defaults and `overrides` over both, then checks the result."""
    given, changes = presets.expanded(*references.layers(config, overrides))
    before, settings = Settings.of(given).model, Settings.of(given | changes)
    _refuse_idle_methods(before, settings.model)
    may_add_qk_norm = "qk_norm" not in settings.model.model_fields_set
    settings, plugins, task = load_plugins(completed(settings), find)
    changed = Settings.of(changes).model
    methods, chosen = {}, {}
    for stack, wanted in settings.model.choices.items():
        method = find(stack, wanted.spec)
        assert method is not None
        own = changed.position_options if settings.model.follows(stack) else {}
        own = own | getattr(changed, stack).position_options
        # If the config chose no method, a wrapper keeps its own default inner method.
        replaced = before.choice(stack)
        untouched = replaced == DEFAULTS.model.choice(stack)
        options = checked_options(
            method.name, method.factory, own, None if untouched else replaced, wanted.spec
        )
        inner = wraps(method.factory) and "inner" not in own and options["inner"]
        if untouched and METHOD in given and inner and inner != replaced.spec:
            console.note_once(f"{method.name} wraps {inner}. To keep RoPE, set its inner=rope.")
        methods[stack], chosen[stack] = method, Choice(method.spec, options)
    experiment = Experiment(settings, methods | plugins, task)
    for stack in chosen:
        experiment = _with_implied(_with_choices(experiment, chosen), stack, may_add_qk_norm)
        chosen = experiment.settings.model.choices
    return experiment


def _refuse_idle_methods(before: Model, now: Model) -> None:
    """`before` is the config's model, and `now` has the overrides too."""
    for stack in set(STACKS) - set(now.choices):
        require(
            getattr(now, stack) == getattr(DEFAULTS.model, stack),
            f"model.architecture={now.architecture} has no {stack}. Unset model.{stack}.*.",
        )
    idle = []
    if not any(map(now.follows, now.choices)):
        shared = ("position_embedding_type", "position_options")
        idle += [name for name in shared if getattr(now, name) != getattr(before, name)]
    if before.position_options and not any(map(before.follows, now.choices)):
        idle.append("position_options")
    require(
        not idle,
        f"Every stack has a type of its own, so model.{min(idle, default='')} would do nothing. "
        "Set it under model.encoder or model.decoder.",
    )


def _with_choices(experiment: Experiment, chosen: dict[str, Choice]) -> Experiment:
    """Writes the choices as runs store them: under `model` for one stack, per stack for two."""
    model = experiment.settings.model
    changes: dict[str, Any] = {"position_options": {}}
    for stack, (spec, options) in chosen.items():
        if len(chosen) == 1:
            changes = {"position_embedding_type": spec, "position_options": options}
            changes[stack] = getattr(DEFAULTS.model, stack)
        elif model.follows(stack):
            changes |= {"position_embedding_type": spec, stack: {"position_options": options}}
        else:
            changes[stack] = {"position_embedding_type": spec, "position_options": options}
    return experiment.with_settings(model=changes)


def _with_implied(experiment: Experiment, stack: str, may_add_qk_norm: bool) -> Experiment:
    """Adds the options that a stack's method works out for itself, and the keys that it needs."""
    position, choices = experiment.build_position(stack), experiment.settings.model.choices
    spec, options = choices[stack]
    if derived := derived_options(position, options):
        if span := _cross_span(experiment, stack):
            derived |= {name: span for name in derived if name.endswith("original_length")}
        experiment = _with_choices(experiment, choices | {stack: Choice(spec, options | derived)})
        require(
            derived_options(experiment.build_position(stack), dict.fromkeys(derived)) == derived,
            f"{experiment.methods[stack].name} stores something other than an option's value under "
            f"that option's name ({', '.join(derived)}). Rename the attribute.",
        )
    if position.needs_qk_norm and may_add_qk_norm:
        experiment = experiment.with_settings(model={"qk_norm": True})
    model = experiment.settings.model
    # `eval.mask=sinks` gives the same mask, to evaluation alone.
    if position.reads_sinks and model.sinks is None and experiment.settings.eval.mask != "sinks":
        length = max(experiment.objective.widths)
        experiment = experiment.with_settings(model=masked(model, "sinks", length))
    return experiment


def _cross_span(experiment: Experiment, stack: str) -> int | None:
    """The positions that training spans, if this stack's method also serves cross-attention."""
    alignment, widths = experiment.settings.model.cross_position, experiment.objective.widths
    if (alignment, stack) == ("after_source", "decoder"):
        return sum(widths)
    if (alignment, stack) == ("aligned", "encoder"):
        return max(widths)
    return None


def build(config: Any) -> Transformer:
    """Builds a model with freshly initialised weights, without reading data or writing files.

    Args:
        config: A ConfigDict, or a mapping with nested or dotted keys. Keys that it lacks take
            their defaults. `seed` decides the weights. With a tokenizer that is trained on the
            corpus, such as `bpe`, it must set `model.vocabulary_size`.

    Returns:
        An NNX module. For a decoder, `model(tokens[B, T])` gives `logits[B, T, V]`.
    """
    experiment = resolve(config)
    require(
        not experiment.settings.train.init_from,
        "posemb.build gives fresh weights. Unset train.init_from, or use posemb.load.",
    )
    least = experiment.least_parameters
    mesh.require_room(4 * least, f"Over {least:,} parameters need", "Lower the model's sizes.")
    return experiment.build()
