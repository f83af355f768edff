"""The base of the methods that modify another one."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from posemb.errors import require
from posemb.methods._building import construct, inner_class
from posemb.position import (
    DECLARATIONS,
    At,
    AuxOutputs,
    Bias,
    Channels,
    Dims,
    Distances,
    Encoded,
    Extras,
    Hidden,
    Keys,
    LogGates,
    Mixed,
    Outputs,
    PerToken,
    Position,
    Queries,
    Reflections,
    Scores,
    State,
    Strip,
    Values,
    hook_of,
    own_forms,
    own_hooks,
    own_pairwise_forms,
)

Inner = str | type[Position]


@dataclasses.dataclass(frozen=True)
class _Skeleton:
    """A module without its arrays, and the names of the attributes that held them."""

    graph: Any
    names: tuple[str, ...]


class Wrapper(Position):
    """The base class of methods that modify another method.

    A wrapper takes on its inner method's declarations, and forwards every hook that it does not
    override, so it stays on the inner method's backend. In a hook that you do override, `super()`
    reaches the inner method.

    The inner method's parameters become the wrapper's own attributes. A checkpoint therefore has
    the same paths with the wrapper as without it, and the wrapper cannot use those names.

    Args:
        dims: The sizes of the stack.
        rngs: The random streams for initialising parameters.
        inner: The name of a built-in method, or a subclass of `Position`. A config can give only a
            name, because a run keeps one file of code for each stack. To wrap a method of your own,
            subclass the wrapper in the same file and pass the class.
        inner_options: The inner method's options. In a config they are `inner_options.NAME`.
    """

    def __init__(
        self,
        dims: Dims,
        rngs: nnx.Rngs,
        inner: Inner = "rope",
        inner_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(dims, rngs)
        method = construct(inner_class(inner), dims, rngs, inner_options or {})
        for name in DECLARATIONS:
            setattr(self, name, getattr(method, name))
        graph, state = nnx.split(method)
        for name, value in state.raw_mapping.items():
            self._require_free(name, not hasattr(self, name))
            setattr(self, name, nnx.data(value))
        self._skeleton = _Skeleton(graph, tuple(state))

    def __setattr__(self, name: str, value: Any) -> None:
        if "_skeleton" in vars(self) and name in vars(self):
            self._require_free(name, name not in self._skeleton.names)
        super().__setattr__(name, value)

    def _require_free(self, name: str, free: bool) -> None:
        require(
            free,
            f"{type(self).__name__} and its inner method both use the name {name!r}. "
            "Choose another inner method, or rename the attribute.",
        )

    @property
    def inner(self) -> Position:
        """The inner method. It shares its parameters with the wrapper."""
        state = nnx.State({name: getattr(self, name) for name in self._skeleton.names})
        return nnx.merge(self._skeleton.graph, state)

    def serving(self, layer: int) -> Position:
        """Returns the method that a layer's hooks go to. Override it to vary that by layer."""
        return self.inner

    def hooks(self, layer: int) -> frozenset[str]:
        # The inner method chooses the positions of all layers, whichever method serves them.
        of_all = self.inner.hooks(layer) & {"positions"}
        return self.serving(layer).hooks(layer) | of_all | own_hooks(type(self), Wrapper)

    def kernel_forms(self, layer: int) -> frozenset[str]:
        served, own = self.serving(layer), own_hooks(type(self), Wrapper)
        inner = served.kernel_forms(layer)
        # The wrapper's hook calls the inner one, so both must treat each pair alone.
        pairwise = {
            form
            for form in own_pairwise_forms(self, Wrapper)
            if form in inner or hook_of(form) not in served.hooks(layer)
        }
        forwarded = {form for form in inner if hook_of(form) not in own}
        return own_forms(type(self), Wrapper) | pairwise | forwarded

    def positions(self, index: PerToken, key: PRNGKeyArray | None) -> PerToken:
        return self.inner.positions(index, key)

    def embed(self, x: Hidden, at: At) -> Hidden:
        return self.inner.embed(x, at)

    def mix_tokens(
        self, q: Queries, k: Keys, v: Values, x: Hidden | None, at: At, state: State
    ) -> Mixed:
        return self.serving(at.layer).mix_tokens(q, k, v, x, at, state)

    def aux_outputs(self, q: Queries, k: Keys, x: Hidden | None, at: At) -> AuxOutputs:
        return self.serving(at.layer).aux_outputs(q, k, x, at)

    def encode(self, q: Queries, k: Keys, x: Hidden | None, at: At) -> Encoded:
        return self.serving(at.layer).encode(q, k, x, at)

    def bias(self, distance: Distances, layer: int) -> Bias:
        return self.serving(layer).bias(distance, layer)

    def score(self, strip: Strip) -> Scores:
        return self.serving(strip.q_at.layer).score(strip)

    def weights(self, strip: Strip, scores: Scores) -> Scores:
        return self.serving(strip.q_at.layer).weights(strip, scores)

    def mix(self, strip: Strip, weights: Scores) -> Outputs:
        return self.serving(strip.q_at.layer).mix(strip, weights)

    def constrain(self) -> None:
        self.inner.constrain()

    def score_as_gates(self, extras: Extras, at: At) -> LogGates:
        return self.serving(at.layer).score_as_gates(extras, at)

    def score_as_reflections(self, extras: Extras, at: At) -> Reflections:
        return self.serving(at.layer).score_as_reflections(extras, at)

    def score_as_bias(self, strip: Strip) -> Float[Array, "#batch heads queries keys"]:
        return self.serving(strip.q_at.layer).score_as_bias(strip)

    def bias_as_slopes(self, layer: int) -> Float[Array, " heads"]:
        return self.serving(layer).bias_as_slopes(layer)

    def bias_as_product(self, at: At) -> tuple[Channels, Channels]:
        return self.serving(at.layer).bias_as_product(at)

    def weights_as_sticks(self, strip: Strip, scores: Scores) -> Scores:
        return self.serving(strip.q_at.layer).weights_as_sticks(strip, scores)


def innermost(method: Position) -> Position:
    return innermost(method.inner) if isinstance(method, Wrapper) else method


class Spreading(Wrapper):
    """The base of the wrappers that give their inner method positions beyond the input's length."""

    def require_reach(self, option: str, positions: int) -> None:
        inner, length = self.inner, self.dims.train_length
        name = type(inner).__name__
        require(
            positions >= length,
            f"{option}={positions} is below the training length {length}. Raise it.",
        )
        require(
            inner.reads_positions,
            f"{name} reads no positions, so moving them would do nothing. Choose another inner.",
        )
        require(
            "positions" not in inner.hooks(0),
            f"{name} already chooses the positions. Choose another inner.",
        )
        require(
            not inner.length_dependent,
            f"{name} scales with the input's length, but these positions go far beyond it. "
            "Give it a fixed factor under inner_options, or choose another inner.",
        )
        require(
            (inner.max_length or positions) >= positions,
            f"{name} is defined for {inner.max_length} positions, but {option} is {positions}. "
            f"Enlarge its table under inner_options, or lower {option}.",
        )
