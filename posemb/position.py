"""The interface that every position method implements."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from posemb import products
from posemb.errors import UsageError

HOOKS = (
    "positions",
    "embed",
    "mix_tokens",
    "aux_outputs",
    "encode",
    "score",
    "bias",
    "weights",
    "mix",
    "constrain",
)
# A form restates a hook in terms that a kernel can take. Its name starts with the hook's.
FORMS = (
    "score_as_gates",
    "score_as_reflections",
    "score_as_bias",
    "bias_as_slopes",
    "bias_as_product",
    "weights_as_sticks",
)
# `pairwise` gives these hooks the forms `score_as_pairs` and `mix_as_pairs`, which have no code.
BY_PAIRS = ("score", "mix")
DECLARATIONS = (
    "bidirectional",
    "causal_reason",
    "max_length",
    "shift_invariant",
    "length_dependent",
    "reads_positions",
    "reads_sinks",
    "needs_qk_norm",
)

Queries = Float[Array, "batch queries heads head_width"]
Keys = Float[Array, "batch keys kv_heads key_width"]
Values = Float[Array, "batch keys kv_heads value_width"]
Outputs = Float[Array, "batch queries heads value_width"]
Scores = Float[Array, "batch heads queries keys"]
Hidden = Float[Array, "batch length width"]
PerToken = Int[Array, "#batch length"]
Distances = Int[Array, "*shape"]
Bias = Float[Array, "heads *shape"]
LogGates = Float[Array, "batch length heads"]
Reflections = tuple[Keys, Float[Array, "batch keys kv_heads"]]  # w and b of I - b w w'
Channels = Float[Array, "#batch length heads channels"]
Extras = Any  # None, or a pytree of [batch, length, ...] arrays
Encoded = tuple[  # q and k may have grown wider
    Float[Array, "batch queries heads encoded_width"],
    Float[Array, "batch keys kv_heads encoded_width"],
    Extras,
]
State = Any  # None at first, then a pytree whose shapes do not depend on the number of tokens
Mixed = tuple[Queries, Float[Array, "batch keys kv_heads mixed_width"], Values, State]
AuxOutputs = dict[str, Float[Array, "batch length"]]
Project = Callable[[Hidden], tuple[Queries, Keys]]


@dataclasses.dataclass(frozen=True)
class Dims:
    """The sizes of the stack of layers that a position method or a mixer serves.

    Each receives them when it is built, and keeps them as `self.dims`.
    """

    width: int
    """The width of the token embeddings, and of each attention layer's input."""
    heads: int
    """The number of query heads."""
    kv_heads: int
    """The number of key and value heads. It divides `heads`."""
    head_width: int
    """The number of channels in each head."""
    layers: int
    """The number of layers, all of which one instance of the method serves. A copy head counts."""
    causal: bool
    """Whether each token sees only itself and earlier tokens."""
    train_length: int
    """The training length, from which many methods work out their defaults."""
    scale: float
    """The factor on every product of q and k, usually `head_width ** -0.5`."""
    copy_head: bool = False
    """Whether the last of the `layers` is a copy head."""

    @property
    def blocks(self) -> int:
        """The number of layers, leaving out a copy head."""
        return self.layers - self.copy_head


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class At:
    """Says where each token is.

    Every field but `layer` is an integer array of shape `[batch, tokens]`, or `[1, tokens]` when
    all rows are alike. Take positions from here and never from an array's shape, because rows may
    be padded or packed, and a decoding step holds only the new tokens.
    """

    position: PerToken
    """The token's position: what `Position.positions` returned, which by default is `index`."""
    index: PerToken
    """The token's index in its document, counted from 0."""
    count: PerToken
    """The number of keys that the token sees under the mask. It is 1 for padding."""
    length: PerToken
    """The length of the token's document, unless the model's caller fixed another."""
    segment: PerToken
    """The number of the token's document within its row, counted from 1. Padding has 0."""
    layer: int = dataclasses.field(default=0, kw_only=True, metadata={"static": True})
    """The current layer, as a Python int counted from 0."""


@dataclasses.dataclass(frozen=True)
class Strip:
    """Some consecutive queries and their keys, as `score`, `weights` and `mix` receive them.

    A strip holds every key that its queries see, oldest first. It may also hold hidden keys, so
    consult `mask`, and sum along a row over the visible keys only. Under a window with sinks, the
    keys need not be consecutive tokens. For a `pairwise` method, it may hold only some of the keys.
    """

    q: Queries
    """The queries that `encode` returned, as `[batch, queries, heads, width]`."""
    k: Keys
    """The keys that `encode` returned, as `[batch, keys, kv_heads, width]`."""
    v: Values
    """The values, as `[batch, keys, kv_heads, width]`."""
    extras: Extras
    """The extras that `encode` returned, for the keys' tokens."""
    q_extras: Extras
    """The extras that `encode` returned, for the queries' tokens."""
    mask: Bool[Array, "#batch 1 queries keys"]
    """True where a query sees a key, as `[batch or 1, 1, queries, keys]`."""
    q_at: At
    """Where the queries are. `q_at.layer` is the current layer."""
    k_at: At
    """Where the keys are."""
    project: Project | None = None
    """A function that gives the layer's q and k for any `[batch, tokens, width]` input."""
    _on_tiles: bool = False  # where only reverse-mode gradients are taken
    # On a tile of consecutive positions, the first query's position less the first key's.
    # `dataclasses.replace` resets it, so it cannot outlive the positions that it describes.
    _offset: Int[Array, ""] | None = dataclasses.field(default=None, init=False)

    @property
    def distance(self) -> Int[Array, "#batch queries keys"]:
        """Query minus key position, as `[batch or 1, queries, keys]`. Hidden pairs have 0."""
        difference = self.q_at.position[:, :, None] - self.k_at.position[:, None, :]
        return jnp.where(self.mask[:, 0], difference, 0)

    def by_distance(
        self,
        vectors: Float[Array, "batch tokens heads width"],
        table: Float[Array, "rows *heads width"],
        row: Callable[[Distances], Distances] = lambda distance: distance,
        of_keys: bool = False,
    ) -> Scores:
        """Multiplies each query's vector by a table's row for its distance from each key.

        On tiles of consecutive positions it needs no lookup for each pair, so it is faster than
        indexing by `distance`. `shaw` is an example.

        Args:
            vectors: One vector for each query and head, as `[batch, queries, heads, width]`.
            table: `[rows, width]`, or `[rows, heads, width]` to give each head its own.
            row: A function from integer distances, which may be negative, to rows. A row below 0
                or past the table's end gives a product of 0. By default it is the distance itself.
            of_keys: Whether the vectors belong to the keys instead.

        Returns:
            The products, as `[batch, heads, queries, keys]`. Those of hidden pairs mean nothing.
        """
        queries, keys = self.mask.shape[2:]
        table = table if table.ndim == 3 else table[:, None]
        if self._offset is None:
            rows = _or_past(row(self.distance), len(table))[:, None]
            per_row = self._products(vectors, table[None])
            terms = jnp.take_along_axis(per_row, rows.mT if of_keys else rows, 3, fill_value=0)
        else:
            steps = jnp.arange(queries + keys)
            rows = row(self._offset + (steps - keys if of_keys else queries - steps))
            table = jnp.take(table, _or_past(rows, len(table)), axis=0, fill_value=0)
            terms = products.reverse_skewed(self._products(vectors, table[None]))
        return terms.mT if of_keys else terms

    def _products(self, a: Array, b: Array) -> Float[Array, "batch heads a_tokens b_tokens"]:
        """Both are [batch, tokens, heads, width], but `b` may share its rows or heads."""
        # Unlike `broadcast_to`, this also gives `b` the sharding of `a`, which explicit axes need.
        b = per_query_head(b, a.shape[2]) + jnp.zeros_like(a[:, :1], b.dtype)
        return products.reverse_inner(a, b) if self._on_tiles else products.inner(a, b)


def _or_past(rows: Distances, count: int) -> Distances:
    """Moves negative rows past the end, since JAX would count them from there."""
    return jnp.where(rows < 0, count, rows)


class Frozen(nnx.Param):
    """A parameter that is saved in checkpoints but not trained, such as a fixed random draw.

    Read it through `jax.lax.stop_gradient`, as `fope` does.
    """


class KernelForms(nnx.Module):
    """Restates a method's `score`, `bias` or `weights` in a form that a faster backend can take.

    Every `Position` has these methods, and none needs to define one. The hook remains the
    definition: `posemb.testing.check` compares the two, and a form is no longer used once a
    subclass or a wrapper overrides its hook.
    """

    def score_as_gates(self, extras: Extras, at: At) -> LogGates:
        """Define this if `score` adds log gates to the usual logit, as in `fox`.

        Each pair must get the sum of the finite log gates of the tokens after the key, up to and
        including the query. The method can then run on tiles, the GPU kernel and splash.

        Returns:
            The log gates, as `[batch, tokens, heads]`.
        """
        raise NotImplementedError

    def score_as_reflections(self, extras: Extras, at: At) -> Reflections:
        """Define this if `score` passes q through a chain of reflections, as in `path`.

        Each token, from the query's own back to the one after the key, must multiply q by I - b w
        wᵀ. The method can then run on tiles.

        Returns:
            w, shaped like k, and b, as `[batch, tokens, kv_heads]`.
        """
        raise NotImplementedError

    def score_as_bias(self, strip: Strip) -> Float[Array, "#batch heads queries keys"]:
        """Define this if `score` adds a term that reads only positions and the mask, as in `fire`.

        The method can then run on cuDNN.

        Returns:
            The term, as `[1, heads, queries, keys]`.
        """
        raise NotImplementedError

    def bias_as_slopes(self, layer: int) -> Float[Array, " heads"]:
        """Define this if `bias` is -slope x distance for all distances from 0 up, as in `alibi`.

        The method can then run on splash.

        Returns:
            The slopes, as `[heads]`.
        """
        raise NotImplementedError

    def bias_as_product(self, at: At) -> tuple[Channels, Channels]:
        """Define this if `bias` is a constant plus an inner product, as in `sandwich`.

        The method can then run on splash.

        Returns:
            The queries' and the keys' factors, each as `[batch, tokens, heads, channels]`.
        """
        raise NotImplementedError

    def weights_as_sticks(self, strip: Strip, scores: Scores) -> Scores:
        """Define this if each key takes a share of what later keys left, as in `stick_breaking`.

        The shares must treat each pair alone. The method can then run on tiles, which stop once
        every query's stick is spent.

        Returns:
            The logarithm of the share that each key passes on, in the shape of `scores`. It is
            never above 0, and it is 0 for a hidden key.
        """
        raise NotImplementedError


class Position(KernelForms):
    """The base class of every position method.

    Subclass it and override any of its hooks. Most methods override one, and with none this is
    NoPE. The hooks are called in this order:

    - once per stack of layers: `positions`, `embed`
    - in each layer: `mix_tokens` and `aux_outputs`, `encode`, `score`, `bias`, `weights`, `mix`
    - after each optimiser step: `constrain`

    Attention chooses its backend from the hooks that are overridden. A method that needs only
    `embed`, `mix_tokens`, `encode` and `bias` runs on a fused GPU kernel with no more work. One
    that overrides `score`, `weights` or `mix` runs in strips, which is slower, or in tiles if it is
    `pairwise`. On a TPU a `bias` runs in tiles.

    If your hook has one of the `KernelForms`, also define that method to reach a faster backend.

    A subclass is built as `Method(dims, rngs, **options)`:

    - The constructor's keywords after `dims` and `rngs` are the method's options, and are checked
      against their annotations. Raise `posemb.UsageError` for a bad one, and a command exits with
      code 2 and your message.
    - An option that defaults to `None` can be worked out from `dims`. Store the result in an
      attribute of the same name, and the run's `config.json` records it.
    - Only `nnx.Param` values are trained and saved, and they get no weight decay. For values that
      are saved but not trained, use `posemb.position.Frozen`.
    - One instance serves all layers, so index per-layer parameters with the layer's number.
    - An attribute may not have a hook's name.

    The attributes below declare what the method can do. Set them on the class or on the instance.
    `posemb.testing.check` tests what they claim about the method's results.

    Args:
        dims: The sizes of the stack, which are kept as `self.dims`.
        rngs: The random streams for initialising parameters.
    """

    bidirectional: bool = True
    """Whether the method works without a causal mask, as in an encoder or a prefix LM."""
    causal_reason: str = "it declares bidirectional = False"
    """If `bidirectional` is false, the reason that an error message gives to the user."""
    max_length: int | None = None
    """The longest document that the method handles. Longer ones are scored `unsupported`."""
    shift_invariant: bool = False
    """Whether adding a constant to all positions leaves the result unchanged."""
    length_dependent: bool = False
    """Whether a document's length affects its earlier tokens, as reading `At.length` does."""
    reads_positions: bool = True
    """Whether positions affect the result. If not, `randomized` and `pose` refuse to wrap it."""
    reads_sinks: bool = False
    """Whether the method acts on a mask's sinks. If `model.sinks` is unset, it gets such a mask."""
    needs_qk_norm: bool = False
    """Whether the method assumes logits of unit variance. A new model then gets `model.qk_norm`."""
    pairwise: bool = False
    """Whether `score` treats each pair of a query and a key alone, so that tiles can call it.

    It may combine a pair's heads, but not read along a row, as a sum over keys does. If the class
    overrides `mix`, that must add up each pair's weight times a vector. A subclass that overrides
    either hook must declare this again.
    """

    def __init__(self, dims: Dims, rngs: nnx.Rngs) -> None:
        self.dims = dims

    def __setattr__(self, name: str, value: Any) -> None:
        if name in HOOKS:
            raise UsageError(
                f"{type(self).__name__} stores an attribute named {name!r}, which would hide "
                f"the hook of that name. Rename it, for example to '{name}_table'."
            )
        super().__setattr__(name, value)

    @classmethod
    def idle_options(cls, options: Mapping[str, Any]) -> Collection[str]:
        """Returns the options that have no effect beside these, and so are not inherited."""
        return ()

    def hooks(self, layer: int) -> frozenset[str]:
        """Returns the names of the hooks in use at this layer, which decide attention's backend."""
        return own_hooks(type(self), Position)

    def kernel_forms(self, layer: int) -> frozenset[str]:
        """Returns the names of the `KernelForms` that hold at this layer, with `pairwise`'s."""
        return own_forms(type(self), Position) | own_pairwise_forms(self, Position)

    def positions(self, index: PerToken, key: PRNGKeyArray | None) -> PerToken:
        """Chooses each token's position, once per stack. `pose` is an example.

        Args:
            index: Each token's index in its document, as `[batch or 1, tokens]`.
            key: A random key that is new at each training step, or `None` outside training.

        Returns:
            Integer positions in the shape of `index`. Later hooks read them as `At.position`.
        """
        return index

    def embed(self, x: Hidden, at: At) -> Hidden:
        """Changes the token embeddings, once per stack. `sinusoidal` is an example.

        Treat each token separately. A method that mixes tokens here can train, but cannot generate.

        Args:
            x: The token embeddings, as `[batch, tokens, width]`.
            at: Where the tokens are.

        Returns:
            The new embeddings, in the same shape.
        """
        return x

    def mix_tokens(
        self, q: Queries, k: Keys, v: Values, x: Hidden | None, at: At, state: State
    ) -> Mixed:
        """Lets each token use earlier ones, in each layer before `encode`.

        A decoding step shows a hook only the new tokens. So anything that a token takes from
        earlier ones, such as a convolution over keys or a running angle, belongs here, where a
        state is carried from step to step. `posemb.shift` and `posemb.cumsum` do this within each
        document. `selective_rope` is an example.

        Args:
            q: The queries, as `[batch, tokens, heads, head_width]`.
            k: The keys, as `[batch, tokens, kv_heads, head_width]`.
            v: The values, shaped like `k`.
            x: The attention layer's input, as `[batch, tokens, width]`. It is `None` if a caller of
                `posemb.attend` left it out.
            at: Where the tokens are.
            state: `None` at first. While decoding, the state that the previous call returned.

        Returns:
            `q, k, v, state`. The arrays keep their shapes, except that you may append channels to k
            for `encode` to split off, as `path` does. The state is any pytree whose shapes do not
            depend on the number of tokens.
        """
        return q, k, v, state

    def aux_outputs(self, q: Queries, k: Keys, x: Hidden | None, at: At) -> AuxOutputs:
        """Returns named `[batch, tokens]` arrays to log, in each layer during training.

        It gets the same arguments as `mix_tokens`. Each output is averaged over a row's real
        tokens, then over the layers, and then over rows, weighted by their number of targets. It is
        logged as `aux/NAME`. An output named `loss` is also added to what training minimises, but
        never to a reported loss or perplexity.
        """
        return {}

    def encode(self, q: Queries, k: Keys, x: Hidden | None, at: At) -> Encoded:
        """Changes the queries and keys, in each layer. `rope` is an example.

        Treat each token separately. A method that mixes tokens here can train, but cannot generate;
        use `mix_tokens` for that.

        Args:
            q: The queries, as `[batch, tokens, heads, head_width]`.
            k: The keys, as `[batch, tokens, kv_heads, head_width]`.
            x: The attention layer's input, as in `mix_tokens`.
            at: Where the tokens are.

        Returns:
            `q, k, extras`. q and k may be wider than before. `extras` is `None` or a pytree of
            `[batch, tokens, ...]` arrays, which later hooks read from their `Strip`.
        """
        return q, k, None

    def bias(self, distance: Distances, layer: int) -> Bias:
        """Computes a term to add to the scaled logits, in each layer. `alibi` is an example.

        Args:
            distance: Query position minus key position, as integers of any shape. Under a causal
                mask it is never negative.
            layer: The current layer, as a Python int.

        Returns:
            The bias, as `[heads, *distance.shape]`.
        """
        return jnp.zeros((self.dims.heads, *distance.shape), jnp.float32)

    def score(self, strip: Strip) -> Scores:
        """Computes a strip's scaled logits, before the bias and the mask. `xpos` is an example.

        Returns:
            Float32 logits, as `[batch, heads, queries, keys]`. By default they are the products of
            q and k, times `dims.scale`.
        """
        return strip._products(strip.q, strip.k) * self.dims.scale

    def weights(self, strip: Strip, scores: Scores) -> Scores:
        """Turns a strip's logits into attention weights. `stick_breaking` is an example.

        Args:
            strip: The queries and keys. This hook must apply `strip.mask`.
            scores: The result of `score` plus any bias, as `[batch, heads, queries, keys]`.

        Returns:
            Weights of the same shape. By default they are the masked softmax, with all zeros for a
            query that sees no key.
        """
        scores = jnp.where(strip.mask, scores, -jnp.inf)
        peak = jax.lax.stop_gradient(scores.max(-1, keepdims=True))
        unnormalised = jnp.exp(scores - jnp.where(peak == -jnp.inf, 0, peak))
        total = unnormalised.sum(-1, keepdims=True)
        return unnormalised / jnp.where(total == 0, 1, total)

    def mix(self, strip: Strip, weights: Scores) -> Outputs:
        """Combines a strip's values by their attention weights. `shaw` is an example.

        Returns:
            The output, as `[batch, queries, heads, width]`. By default it is the weighted sum.
        """
        v = per_query_head(strip.v, weights.shape[1])
        return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v)

    def constrain(self) -> None:
        """Puts parameters back in their range, by assigning to them after each optimiser step.

        `kerple` is an example. In a training loop of your own, call it yourself.
        """


def own_hooks(cls: type, base: type) -> frozenset[str]:
    """Returns the hooks that `cls` overrides, relative to `base`."""
    return frozenset(name for name in HOOKS if getattr(cls, name) is not vars(base)[name])


def own_forms(cls: type, base: type) -> frozenset[str]:
    """Returns the forms that `cls` defines, unless a subclass has since changed their hook."""
    return frozenset(form for form in FORMS if _covers(cls, base, form, hook_of(form)))


def own_pairwise_forms(method: Position, base: type) -> frozenset[str]:
    """As `own_forms`, for the hooks that the method's `pairwise` speaks of."""
    cls, on_instance = type(method), "pairwise" in vars(method)
    return frozenset(
        f"{hook}_as_pairs"
        for hook in own_hooks(cls, base).intersection(BY_PAIRS)
        if method.pairwise and (on_instance or _covers(cls, base, "pairwise", hook))
    )


def _covers(cls: type, base: type, name: str, hook: str) -> bool:
    """Whether a hook was overridden below `base`, and only by classes that `name` speaks for.

    Those are the class that last defined `name`, and its own ancestors. A second parent is not
    among them, nor is a subclass that changes the hook or one of its forms.
    """
    own = cls.__mro__[: cls.__mro__.index(base)]
    owner = next(one for one in cls.__mro__ if name in vars(one))
    changing = [one for one in own if hook in map(hook_of, vars(one))]
    return any(hook in vars(one) for one in own) and all(one in owner.__mro__ for one in changing)


def hook_of(form: str) -> str:
    return form.partition("_as_")[0]


def per_query_head(
    x: Float[Array, "batch keys kv_heads width"], heads: int
) -> Float[Array, "batch keys heads width"]:
    """Repeat each key or value head for the query heads that share it."""
    return x if x.shape[2] == heads else jnp.repeat(x, heads // x.shape[2], axis=2)


def per_head(values: Float[Array, " heads"], distance: Distances) -> Float[Array, "heads ..."]:
    """Shape one value per head so that it broadcasts against distances."""
    return values.reshape(-1, *[1] * distance.ndim)
