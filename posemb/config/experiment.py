"""Turns a config and its overrides into checked settings, a method and a model."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from posemb import console, mesh
from posemb.config import keys, limits, lookup, plugin_options, presets, references, stacks, tokens
from posemb.config.keys import Flat
from posemb.config.masks import sized_mask
from posemb.config.options import checked_options, construct, derived_options
from posemb.config.schema import Settings
from posemb.config.validation import completed
from posemb.data.objectives import Objective
from posemb.data.sampler import Sampler
from posemb.data.tokenizers.base import ByteTokenizer, Tokenizer
from posemb.data.tokenizers.loading import load_tokenizer
from posemb.data.tokenizers.training import TRAINED
from posemb.errors import require
from posemb.models.config import ModelConfig
from posemb.models.parameters import count, parameters
from posemb.models.transformer import Transformer
from posemb.plugins import Plugin
from posemb.position import HOOKS, Position

# Each use of the seed has its own stream, so that a method's draws cannot shift the other weights.
WEIGHTS_STREAM, METHOD_STREAM, STEP_STREAM = range(3)
COPIES = 4  # training holds each weight, its gradient and Adam's two moments
SMALL_TABLE = 1 << 24  # any machine has room for a table of this many values


def seed_key(seed: int, stream: int) -> jax.Array:
    return jax.random.fold_in(jax.random.key(seed), stream)


@dataclasses.dataclass(frozen=True)
class Experiment:
    settings: Settings  # with every default and option filled in
    plugins: dict[str, Plugin]  # keyed by role, as `lookup` defines it
    task: Sampler | None = None
    tokenizer: Tokenizer | None = None  # None until the corpus is prepared or the run is opened

    def with_tokenizer(self, tokenizer: Tokenizer) -> "Experiment":
        reader = tokenizer.reading(self.settings.data.special_tokens)
        return dataclasses.replace(self, tokenizer=reader)

    @property
    def methods(self) -> dict[str, Plugin]:
        return {role: plugin for role, plugin in self.plugins.items() if role in keys.STACKS}

    @property
    def evaluators(self) -> list[Plugin]:
        return [one for role, one in self.plugins.items() if role.startswith(lookup.EVALUATOR)]

    @property
    def flat(self) -> Flat:
        return keys.flatten(self.settings)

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
    def shape(self) -> ModelConfig:
        name, given = self.settings.data.tokenizer, self.settings.model.vocabulary_size or 0
        if self.tokenizer is None and name in TRAINED:
            require(
                given,
                f"data.tokenizer={name} is made from the corpus, so its size is not known yet. Set "
                "model.vocabulary_size, or use posemb.train and then posemb.load.",
            )
            return self._shape(given)
        needed = self.with_tokenizer(self.tokenizer or load_tokenizer(name)).objective.vocabulary
        require(
            not given or given >= needed,
            f"model.vocabulary_size={given} is below the {needed} tokens in use. Unset it.",
        )
        return self._shape(given or needed)

    def _shape(self, vocabulary: int) -> ModelConfig:
        names = {field.name for field in dataclasses.fields(ModelConfig)}
        sizes = {k: v for k, v in vars(self.settings.model).items() if k in names and v is not None}
        return ModelConfig(vocabulary, classes=self.objective.classes, **sizes)

    @property
    def least_parameters(self) -> int:
        """A lower bound on the number of parameters, computed without building the model."""
        shape = self.shape
        attention = 2 * (shape.heads + shape.kv_heads) * shape.head_width
        feed_forward = (3 if shape.gated else 2) * shape.feed_forward_width * (shape.experts or 1)
        blocks = len(self.methods) * shape.layers * (attention + feed_forward)
        return shape.width * (shape.vocabulary + blocks)

    def build_position(self, stack: str) -> Position:
        objective, method = self.objective, self.methods[stack]
        widths = objective.widths
        length = widths.source if stack == "encoder" and widths.source else widths.tokens
        shape = self._shape(objective.vocabulary)  # positions do not depend on the vocabulary
        dims = shape.dims(stack == "decoder" and objective.name != "prefix_lm", length)
        stream = seed_key(self.settings.seed, METHOD_STREAM)
        key = jax.random.fold_in(stream, keys.STACKS.index(stack))
        options = stacks.choice(self.flat, stack).options

        def make() -> Position:
            with method.running():
                return construct(method.factory, dims, nnx.Rngs(key), options)

        # A user's constructor may need real arrays, so only built-ins are sized in advance.
        rows = 0 if method.code else max(limits.largest_option(options), length)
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

    def abstract_model(self) -> Transformer:
        """Builds the model with shapes in place of weights, for weights that are loaded later."""
        positions = {stack: self.build_position(stack) for stack in self.methods}
        model = nnx.eval_shape(lambda: Transformer(self.shape, positions, nnx.Rngs(0)))
        for stack, position in positions.items():  # a method may hold arrays that are not weights
            getattr(model, stack).position = position
        return model

    def build(self) -> Transformer:
        positions = {stack: self.build_position(stack) for stack in self.methods}
        rngs = nnx.Rngs(seed_key(self.settings.seed, WEIGHTS_STREAM))
        return Transformer(self.shape, positions, rngs)


def resolve(
    config: Any, overrides: Mapping[str, Any] | None = None, find: lookup.Find = lookup.find
) -> Experiment:
    """Applies `config` over the defaults and `overrides` over both, then checks the result."""
    given, changes = presets.expanded(*references.layers(config, overrides))
    base = keys.flatten(Settings()) | given
    stacks.refuse_idle_keys(base, changes)
    flat, plugins, task = plugin_options.load_plugins(completed(base | changes), find)
    methods, chosen = {}, {}
    for stack, wanted in stacks.choices(flat).items():
        method = find(stack, wanted.spec)
        assert method is not None
        own = stacks.given_options(changes, stack, stacks.follows(flat, stack))
        # If the config chose no method, a wrapper keeps its own default inner method.
        before = stacks.choice(base, stack)
        untouched = before == stacks.Choice(Settings().model.position_embedding_type, {})
        options = checked_options(
            method.name, method.factory, own, None if untouched else before, wanted.spec
        )
        inner = lookup.wraps(method.factory) and "inner" not in own and options["inner"]
        if untouched and keys.METHOD in given and inner and inner != before.spec:
            console.note_once(f"{method.name} wraps {inner}. To keep RoPE, set its inner=rope.")
        methods[stack], chosen[stack] = method, stacks.Choice(method.spec, options)

    def experiment() -> Experiment:
        settings = keys.to_settings(stacks.with_choices(flat, chosen))
        return Experiment(settings, methods | plugins, task)

    for stack, choice in chosen.items():
        position = experiment().build_position(stack)
        if derived := derived_options(position, choice.options):
            if span := _cross_span(experiment(), stack):
                derived |= {name: span for name in derived if name.endswith("original_length")}
            choice.options.update(derived)
            rebuilt = experiment().build_position(stack)
            require(
                derived_options(rebuilt, dict.fromkeys(derived)) == derived,
                f"{methods[stack].name} stores something other than an option's value under that "
                f"option's name ({', '.join(derived)}). Rename the attribute.",
            )
        if position.needs_qk_norm and "model.qk_norm" not in given | changes:
            flat["model.qk_norm"] = True
        # `eval.mask=sinks` gives the same mask, to evaluation alone.
        if position.reads_sinks and flat["model.sinks"] is None and flat["eval.mask"] != "sinks":
            flat |= sized_mask("sinks", flat, max(experiment().objective.widths))
    return experiment()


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
