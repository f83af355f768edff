"""One layer's attention on random inputs, on any backend."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from posemb.attention import backends, device
from posemb.attention.dispatch import Choice, cross_attention, self_attention
from posemb.attention.layout import lay_out
from posemb.attention.masks import Mask, find_documents, visible_across
from posemb.attention.spec import Spec
from posemb.config.method_options import find_method
from posemb.models.parameters import parameters, rebuilder
from posemb.position import Dims, Outputs, Position

CAUSAL = Mask(causal=True)


@dataclasses.dataclass(frozen=True)
class Layer:
    name: str  # the method's name
    length: int
    mask: Mask = CAUSAL
    rows: int = 2
    heads: int = 4
    kv_heads: int = 4
    width: int = 64
    dtype: str = "bfloat16"
    packed: bool = False
    source_length: int = 0  # for cross attention

    @functools.cached_property
    def method(self) -> Position:
        sizes = self.heads * self.width, self.heads, self.kv_heads, self.width, 1
        dims = Dims(*sizes, self.mask.causal, self.length, self.width**-0.5)
        return find_method(self.name).factory(dims, nnx.Rngs(0))

    @functools.cached_property
    def spec(self) -> Spec:
        hooks = self.method.hooks(0) | self.method.kernel_forms(0)
        lengths, cross = (self.length, self.source_length or self.length), self.source_length > 0
        heads = tuple(x.shape[2:] for x in jax.eval_shape(self._encoded))
        return Spec(self.mask, hooks, *lengths, heads, self.dtype, self.packed, cross=cross)

    def _encoded(self) -> tuple[jax.Array, ...]:
        """Returns q, k and v after `encode`, which may widen q and k."""
        q, k = (jnp.zeros((1, 1, heads, self.width)) for heads in (self.heads, self.kv_heads))
        at = lay_out(self.method, self.mask, q.shape).at
        return *self.method.encode(q, k, q.reshape(1, 1, -1), at)[:2], k

    def serves(self, backend: str) -> bool:
        return not backends.refusal(backend, self.spec)

    def describe(self) -> str:
        kind = f"{self.spec.kind} packed" if self.packed else self.spec.kind
        words = f"{self.name} {kind}, {self.length} tokens"
        return f"{words}, {self.heads}/{self.kv_heads} heads of {self.width}, {self.dtype}"

    @functools.cached_property
    def inputs(self) -> dict[str, Any]:
        random, keys = np.random.default_rng(0), self.source_length or self.length
        shapes = {
            "q": (self.length, self.heads, self.width),
            "k": (keys, self.kv_heads, self.width),
            "v": (keys, self.kv_heads, self.width),
            "x": (self.length, self.heads * self.width),
        }
        return {"parameters": parameters(self.method)} | {
            name: jnp.asarray(random.standard_normal((self.rows, *shape), np.float32), self.dtype)
            for name, shape in shapes.items()
        }

    def _segments(self, length: int) -> jax.Array | None:
        """Gives each row two documents and some padding, with boundaries that differ by row."""
        place = np.arange(length) / length + np.arange(self.rows)[:, None] / (8 * self.rows)
        return jnp.asarray((1 + (place > 0.3)) * (place < 0.97)) if self.packed else None

    def forward(self, backend: Choice, inputs: dict[str, Any]) -> Outputs:
        method = rebuilder(self.method)(inputs["parameters"])
        q, k, v, x = (inputs[name] for name in "qkvx")
        layout = lay_out(method, self.mask, q.shape, self._segments(self.length))
        with device.true_precision(q.dtype):
            if not self.source_length:
                return self_attention(method, q, k, v, x, layout, None, backend)
            source = find_documents(self._segments(self.source_length), self.source_length)
            visible = visible_across(layout.documents, source)
            return cross_attention(method.dims, q, k, v, visible, backend)

    def both_passes(self, backend: Choice, inputs: dict[str, Any]) -> dict[str, Any]:
        """Returns the output and the gradient of every input."""
        out, pull_back = jax.vjp(functools.partial(self.forward, backend), inputs)
        return {"output": out} | pull_back(inputs["q"].astype(out.dtype))[0]

    def lowered(self, backend: Choice, backward: bool) -> Any:
        function = self.both_passes if backward else self.forward
        return device.jit(functools.partial(function, backend)).lower(self.inputs)

    def call(self, backend: Choice, backward: bool) -> Callable[[], Any]:
        return functools.partial(self.lowered(backend, backward).compile(), self.inputs)
