"""Turns a config and its overrides into checked settings, a method and a model."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx

from posemb import console
from posemb.config import keys, lookup
from posemb.config.keys import METHOD, OPTIONS, Flat
from posemb.config.lookup import Method
from posemb.config.settings import Settings
from posemb.config.validation import completed
from posemb.config.values import fit
from posemb.data.tokenizer import ByteTokenizer
from posemb.errors import require, suggest
from posemb.models.shape import Shape
from posemb.models.transformer import Transformer
from posemb.position import Dims, Position

# Each use of the seed has its own stream, so that a method's draws cannot shift the other weights.
WEIGHTS_STREAM, METHOD_STREAM, STEP_STREAM = range(3)


def seed_key(seed: int, stream: int) -> jax.Array:
    return jax.random.fold_in(jax.random.key(seed), stream)


@dataclasses.dataclass(frozen=True)
class Experiment:
    settings: Settings  # with every default and option filled in
    method: Method

    @property
    def flat(self) -> Flat:
        return keys.flatten(self.settings)

    @property
    def shape(self) -> Shape:
        names = {field.name for field in dataclasses.fields(Shape)}
        sizes = {k: v for k, v in vars(self.settings.model).items() if k in names}
        return Shape(ByteTokenizer.vocabulary_size, **sizes)

    def build_position(self) -> Position:
        settings = self.settings
        dims = self.shape.dims(causal=True, train_length=settings.train.length)
        rngs = nnx.Rngs(seed_key(settings.seed, METHOD_STREAM))
        return construct(self.method.cls, dims, rngs, settings.model.position_options)

    def build(self) -> Transformer:
        rngs = nnx.Rngs(seed_key(self.settings.seed, WEIGHTS_STREAM))
        return Transformer(self.shape, self.build_position(), rngs)


def construct(cls: type[Position], dims: Dims, rngs: nnx.Rngs, options: Flat) -> Position:
    position = cls(dims, rngs, **options)
    require(
        hasattr(position, "dims"),
        f"{cls.__name__}.__init__ must call super().__init__(dims, rngs).",
    )
    return position


def resolve(
    config: Any,
    overrides: Mapping[str, Any] | None = None,
    find: Callable[[str], Method] = lookup.find_method,
) -> Experiment:
    """The defaults, then `config`, then `overrides`. Every way into posemb comes through here."""
    base, changes = keys.flatten(Settings()) | keys.checked(config), keys.checked(overrides or {})
    spec = (base | changes)[METHOD]
    method = find(spec)
    if spec != base[METHOD]:
        dropped = sorted(keys.options_of(base).keys() - lookup.options(method.cls).keys())
        if dropped:
            console.note(
                f"Dropped the options that {method.name} does not take: {', '.join(dropped)}."
            )
        base = {k: v for k, v in base.items() if k.removeprefix(OPTIONS) not in dropped}
    flat = completed(base | changes | {METHOD: method.spec})
    options = checked_options(method.name, method.cls, keys.options_of(flat))

    def with_options(options: Flat) -> Experiment:
        return Experiment(keys.to_settings(flat | keys.flatten(options, OPTIONS)), method)

    position = with_options(options).build_position()
    require(
        position.max_length is None or position.max_length >= flat["train.length"],
        f"{method.name} is defined up to {position.max_length} tokens. Lower train.length.",
    )
    # An option left at None takes what the method worked out and stored under the same name.
    for name, value in options.items():
        if value is None and isinstance(
            worked_out := getattr(position, name, None), int | float | str | tuple
        ):
            options[name] = worked_out
    return with_options(options)


def checked_options(name: str, cls: type[Position], given: Flat) -> Flat:
    """Every option of the method: the given ones, checked, and the defaults of the rest."""
    known = lookup.options(cls)
    for option in given:
        require(option in known, f"{name} takes no option {option!r}. {suggest(option, known)}")
    options = {}
    for option, parameter in known.items():
        value = given.get(option, parameter.default)
        require(value is not parameter.empty, f"{name} needs {OPTIONS}{option}. Set it.")
        if value is not None or parameter.default is not None:
            value = fit(OPTIONS + option, value, parameter.annotation)
        options[option] = value
    return options


def build(config: Any) -> Transformer:
    """A model with fresh weights: `model(tokens[B, T])` gives `logits[B, T, V]`."""
    return resolve(config).build()
