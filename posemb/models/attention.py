"""A layer's attention module, for both self-attention and cross-attention."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from posemb.attention.cache import LayerCache, cached_attention
from posemb.attention.cross import Memory
from posemb.attention.dispatch import attend_sides, aux_means, encoded_sides
from posemb.attention.dropout import Dropout
from posemb.attention.hooks import KeySide, QuerySide, Weighed, take, weigh
from posemb.attention.layout import Layout
from posemb.attention.shards import ShardLayout, attend_shards
from posemb.attention.softmax import Softmax
from posemb.models.config import ModelConfig
from posemb.models.kv_shift import KVShift, Unshifted
from posemb.models.layers import INIT_DEVIATION, Linear, Norm
from posemb.position import Hidden, Keys, Position, Queries, Values

Last = Float[Array, "batch last width"]
Aux = dict[str, Float[Array, " batch"]]


def _spare_key(rngs: nnx.Rngs, use: int) -> Array:
    """Derives a key without advancing `rngs`, so an option changes no other initial weight."""
    return jax.random.fold_in(nnx.clone(rngs).params(), use)


class Attention(nnx.Module):
    def __init__(
        self,
        config: ModelConfig,
        rngs: nnx.Rngs,
        inner_gain: float,
        outer_gain: float,
        cross: bool = False,
    ) -> None:
        self.config, self.backend = config, config.attention_backend
        wide, narrow = config.heads * config.head_width, config.kv_heads * config.head_width
        biased = config.biases in ("qkv", "all")
        self.query = Linear(config, config.width, wide, rngs, biased=biased)
        self.key = Linear(config, config.width, narrow, rngs, biased=biased)
        self.value = Linear(config, config.width, narrow, rngs, inner_gain, biased)
        biased = config.biases in ("not_qkv", "all")
        self.output = Linear(config, wide, config.width, rngs, outer_gain, biased)
        together = config.qk_norm == "all_heads"
        self.query_norm, self.key_norm = (
            Norm(config, width if together else config.head_width) if config.qk_norm else None
            for width in (wide, narrow)
        )
        self.shift = KVShift(config, _spare_key(rngs, 0)) if config.kv_shift and not cross else None
        spare = nnx.Rngs(_spare_key(rngs, 2))
        self.gate = Linear(config, config.width, wide, spare) if config.output_gate else None
        is_normed = config.output_gate == "normed"
        self.head_norm = Norm(config, config.head_width) if is_normed else None
        self.sink = (
            nnx.Param(INIT_DEVIATION * jax.random.normal(_spare_key(rngs, 1), (config.heads,)))
            if config.learned_sinks
            else None
        )

    def self_attention(
        self,
        query_input: Hidden,
        x: Hidden,
        method: Position,
        layout: Layout,
        last: int,
        dropout: Dropout,
        cache: LayerCache | None,
    ) -> tuple[Last, LayerCache, Aux]:
        """Returns the output, the cache with these tokens, and the method's auxiliary outputs."""
        q = self._queries(query_input)
        k, v, unshifted = self._shifted_keys(x, layout, cache.unshifted if cache else None)
        softmax = self._softmax(q)
        if cache is None:
            queries, keys, state = encoded_sides(method, q, k, v, x, layout, softmax=softmax)
            if isinstance(layout, ShardLayout):
                out = attend_shards(method, queries, keys, layout, self.backend, self._project)
            else:
                out = attend_sides(
                    method, queries, keys, layout, last, self.backend, self._project, dropout
                )
            cache = LayerCache(keys, state)
        else:
            out, cache = cached_attention(method, q, k, v, x, layout, cache, self._project, softmax)
        cache = cache._replace(unshifted=unshifted)
        out = self._merge(out[:, -last:], query_input[:, -last:])
        return out, cache, aux_means(method, q, k, x, layout.at)

    def weighed(self, x: Hidden, method: Position, layout: Layout, last: int) -> Weighed:
        """Returns the logits and weights of the `last` queries, for diagnostics."""
        q, (k, v, _) = self._queries(x), self._shifted_keys(x, layout)
        queries, keys, _ = encoded_sides(method, q, k, v, x, layout, softmax=self._softmax(q))
        return weigh(method, take(queries, x.shape[1] - last, last), keys, self._project)

    def cross_attention(
        self, query_input: Last, memory: Memory, layer: int, dropout: Dropout
    ) -> Last:
        method = memory.methods[layer]
        keys = memory.encoded[layer] if memory.encoded else self.source_keys(memory, layer)
        q, extras, (at, _) = self._queries(query_input), None, memory.places(layer)
        at, visible = jax.tree.map(lambda x: x[:, -q.shape[1] :], (at, memory.visible))
        if "encode" in method.hooks(layer):
            # `encode` needs q and k of the same tokens. The compiler drops the unused k.
            q, _, extras = method.encode(q, self._project(query_input)[1], query_input, at)
        queries = QuerySide(q, extras, at, visible, self._softmax(q))
        out = attend_sides(method, queries, keys, None, None, self.backend, self._project, dropout)
        return self._merge(out, query_input)

    def source_keys(self, memory: Memory, layer: int) -> KeySide:
        x, (_, at) = memory.states, memory.places(layer)
        (k, v), extras, method = self._keys(x), None, memory.methods[layer]
        if "encode" in method.hooks(layer):
            _, k, extras = method.encode(self._queries(x), k, x, at)
        return KeySide(k, v, extras, at)

    def _keys(self, x: Hidden) -> tuple[Keys, Values]:
        return self._heads(x, self.key, self.key_norm), self._heads(x, self.value)

    def _shifted_keys(
        self, x: Hidden, layout: Layout, before: Unshifted | None = None
    ) -> tuple[Keys, Values, Unshifted | None]:
        if self.shift is None:
            return *self._keys(x), None
        norms_last = self.config.kv_shift == "gated"  # as in FoX Pro
        k = self._heads(x, self.key, None if norms_last else self.key_norm)
        v = self._heads(x, self.value)
        if isinstance(layout, ShardLayout):
            before = layout.shards.token_before(k), layout.shards.token_before(v)
        k, v, unshifted = self.shift(k, v, x, layout.at, before)
        return self._normed(k, self.key_norm) if norms_last else k, v, unshifted

    def _softmax(self, q: Queries) -> Softmax:
        if self.sink is None:
            return Softmax(self.config.attention_softcap)
        sink = jnp.broadcast_to(self.sink[...].astype(jnp.float32), (1, *q.shape[1:3]))
        return Softmax(self.config.attention_softcap, sink)

    def _project(self, x: Hidden) -> tuple[Queries, Keys]:
        return self._queries(x), self._heads(x, self.key, self.key_norm)

    def _queries(self, x: Hidden) -> Queries:
        return self._heads(x, self.query, self.query_norm)

    def _heads(self, x: Hidden, linear: Linear, norm: Norm | None = None) -> Array:
        y, limit = linear(x), self.config.clip_qkv
        y = y if limit is None else jnp.clip(y, -limit, limit)
        return self._normed(y.reshape(*x.shape[:2], -1, self.config.head_width), norm)

    def _normed(self, heads: Array, norm: Norm | None) -> Array:
        if norm and self.config.qk_norm == "all_heads":
            return norm(heads.reshape(*heads.shape[:2], -1)).reshape(heads.shape)
        return norm(heads) if norm else heads

    def _merge(self, heads: Float[Array, "batch last heads head_width"], x: Last) -> Last:
        """The gate acts on what a backend returned, so it rules none out."""
        out = (self.head_norm(heads) if self.head_norm else heads).reshape(*heads.shape[:2], -1)
        return self.output(out * jax.nn.sigmoid(self.gate(x)) if self.gate else out)
