"""One Transformer layer, for every family and architecture. The residual stream is float32."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from posemb.attention.cache import LayerCache
from posemb.attention.cross import Memory
from posemb.attention.dropout import NO_DROPOUT, Dropout
from posemb.attention.hooks import Weighed
from posemb.attention.layout import Layout
from posemb.errors import located, require
from posemb.mixers import Mixer
from posemb.models.attention import Attention, Aux, Last
from posemb.models.config import ModelConfig
from posemb.models.experts import Experts
from posemb.models.layers import FeedForward, Norm
from posemb.models.parameters import parameters, rebuilder
from posemb.position import At, Hidden, Position, State
from posemb.system import mesh

Role = Literal["single", "encoder", "decoder"]  # a stack's part in its model
BALANCE = "experts/balance"


class Output(NamedTuple):
    states: Last
    cache: LayerCache
    aux: Aux  # the method's outputs, and under BALANCE the experts' load-balancing loss


def deep_norm_constants(layers: int, role: Role) -> tuple[float, float]:
    """Returns DeepNet's alpha and beta (Wang et al. 2022, arXiv 2203.00555), for equal depths."""
    if role == "encoder":
        return 0.81 * layers ** (5 / 16), 0.87 * layers ** (-5 / 16)
    branches = (3 if role == "decoder" else 2) * layers
    return branches**0.25, (4 * branches) ** -0.25


def mixed(mixer: Mixer, x: Hidden, at: At, state: State) -> tuple[Hidden, State]:
    """Calls a mixer, and checks the shapes of what it returns."""
    out, where = mixer(x, at, state), located(mixer.__call__)
    require(
        isinstance(out, tuple) and len(out) == 2 and jnp.shape(out[0]) == x.shape,
        f"{where} must return an array in the shape of x, here {x.shape}, and then its state.",
    )
    require(
        state is None or jax.tree.map(jnp.shape, state) == jax.tree.map(jnp.shape, out[1]),
        f"{where} must return a state of one shape, however many tokens it is given.",
    )
    return out


class Block(nnx.Module):
    def __init__(
        self, config: ModelConfig, rngs: nnx.Rngs, role: Role, mixer: Mixer | None = None
    ) -> None:
        """A `mixer` takes the place of self-attention, between the same norms."""
        self.config, self.alpha, self.mixer = config, 1.0, mixer
        # As in GPT-2, outputs start smaller in deeper models, so that their sum does not grow.
        gains = 1.0, (2 * config.layers) ** -0.5
        if config.norm_placement == "deep":
            self.alpha, beta = deep_norm_constants(config.layers, role)
            gains = beta, beta

        def norms() -> tuple[Norm | None, Norm | None]:
            dtype = "float32" if config.norm_follows_sum else None
            return (
                None if config.norm_placement == "output" else Norm(config, dtype=dtype),
                Norm(config) if config.norm_placement in ("sandwich", "output") else None,
            )

        self.attention_norm, self.attention_output_norm = norms()
        if mixer is None:
            self.attention = Attention(config, rngs, *gains)
        else:
            self.mixer_shapes = tuple(x.shape for x in jax.tree.leaves(parameters(mixer)))
        if role == "decoder":
            self.cross_attention_norm, self.cross_attention_output_norm = norms()
            self.cross_attention = Attention(config, rngs, *gains, cross=True)
        self.feed_forward_norm, self.feed_forward_output_norm = norms()
        self.feed_forward = (Experts if config.experts else FeedForward)(config, rngs, *gains)

    def __call__(
        self,
        x: Hidden,
        keys_from: Hidden | None = None,
        *,
        method: Position,
        layout: Layout,
        last: int,
        memory: Memory | None = None,
        dropout: Dropout = NO_DROPOUT,
        cache: LayerCache | None = None,
    ) -> Output:
        """Returns the new states of the `last` tokens. `keys_from` replaces x for k and v."""
        norm, layer, entering = self.attention_norm, layout.at.layer, x[:, -last:]
        query_input = self._read(x, norm)
        key_input = query_input if keys_from is None else self._read(keys_from, norm)
        if self.mixer is None:
            out, cache, aux = self.attention.self_attention(
                query_input, key_input, method, layout, last, dropout.fold_in(0), cache
            )
        else:
            whole = self._with_whole_weights(self.mixer)
            out, state = mixed(whole, query_input, layout.at, cache and cache.state)
            out, cache, aux = out[:, -last:], LayerCache(None, state), {}
        x = self._add(entering, out, norm, self.attention_output_norm, dropout.fold_in(1))
        parallel = self.config.parallel_residual
        if memory is not None:
            norm = self.cross_attention_norm
            query_input = self._read(entering if parallel else x, norm)
            out = self.cross_attention.cross_attention(
                query_input, memory, layer, dropout.fold_in(2)
            )
            x = self._add(x, out, norm, self.cross_attention_output_norm, dropout.fold_in(3))
        norm = self.feed_forward_norm
        read = self._read(entering if parallel else x, norm)
        if isinstance(self.feed_forward, Experts):
            out, aux[BALANCE] = self.feed_forward(read, layout.at.segment[:, -last:] != 0)
        else:
            out = self.feed_forward(read)
        x = self._add(x, out, norm, self.feed_forward_output_norm, dropout.fold_in(4))
        return Output(x, cache, aux)

    def weighed(self, x: Hidden, method: Position, layout: Layout, last: int) -> Weighed:
        return self.attention.weighed(self._read(x, self.attention_norm), method, layout, last)

    def _with_whole_weights(self, mixer: Mixer) -> Mixer:
        """Under FSDP, gathers what a mixer's own layers would not know to."""
        parts, tree = jax.tree.flatten(parameters(mixer))
        whole = [
            mesh.whole(x, size, x.dtype) for x, size in zip(parts, self.mixer_shapes, strict=True)
        ]
        return rebuilder(mixer)(jax.tree.unflatten(tree, whole))

    def _read(self, x: Hidden, norm: Norm | None) -> Hidden:
        return norm(x) if norm and not self.config.norm_follows_sum else x.astype(self.config.dtype)

    def _add(
        self, x: Last, branch: Last, norm: Norm | None, output_norm: Norm | None, dropout: Dropout
    ) -> Last:
        branch = dropout(output_norm(branch) if output_norm else branch).astype(jnp.float32)
        if self.config.residual_scale != 1:
            branch *= self.config.residual_scale
        return (
            norm(self.alpha * x + branch) if norm and self.config.norm_follows_sum else x + branch
        )
