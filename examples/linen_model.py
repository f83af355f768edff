"""A Linen model of your own that takes any position method, trains, and decodes from a cache.

python examples/linen_model.py kerple
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import posemb

DIMS = posemb.Dims(
    width=32, heads=4, kv_heads=4, head_width=8, layers=2, causal=True, train_length=32, scale=0.35
)
TEXT = np.frombuffer(b"the quick brown fox jumps over a lazy dog. " * 8, np.uint8).astype(np.int32)


class Model(nn.Module):
    attention: posemb.linen.Attention

    @nn.compact
    def __call__(self, tokens, caches=None, key=None):
        """The logits, and the caches with these tokens added."""
        caches = list(caches or [None] * DIMS.layers)
        x = self.attention.embed(nn.Embed(128, DIMS.width)(tokens), key=key, cache=caches[0])
        for n in range(DIMS.layers):
            h, qkv = nn.LayerNorm()(x), nn.DenseGeneral((3, DIMS.heads, DIMS.head_width))
            q, k, v = jnp.unstack(qkv(h), axis=2)

            def project(x, qkv=qkv):
                """Only methods that reuse the layer's matrices, such as DeBERTa's, call this."""
                return jnp.unstack(qkv.clone(parent=None).apply(qkv.variables, x), axis=2)[:2]

            if caches[n] is None:
                out = self.attention(q, k, v, h, n, project=project, key=key)
            else:
                out, caches[n] = self.attention.decode(q, k, v, caches[n], h, n, project=project)
            x += nn.gelu(nn.Dense(DIMS.width)(out.reshape(x.shape)))
        return nn.Dense(128)(x), caches


def train(model, steps=200):
    optimizer = optax.adam(1e-2)
    rows = np.lib.stride_tricks.sliding_window_view(TEXT, DIMS.train_length + 1)[:43]

    def loss(params, key):
        logits, _ = model.apply({"params": params}, rows[:, :-1], key=key)
        return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()

    @jax.jit
    def step(params, state, key):
        updates, state = optimizer.update(jax.grad(loss)(params, key), state)
        return model.attention.constrain(optax.apply_updates(params, updates)), state

    params = jax.jit(model.init)(jax.random.key(0), rows[:, :-1])["params"]
    state = optimizer.init(params)
    for key in jax.random.split(jax.random.key(0), steps):
        params, state = step(params, state, key)
    return params


def generate(model, params, prompt, count):
    read = jax.jit(model.apply)
    tokens, caches = jnp.array([list(prompt)]), [posemb.Cache(len(prompt) + count)] * DIMS.layers
    for _ in range(count):
        logits, caches = read({"params": params}, tokens, caches)
        tokens = logits[:, -1:].argmax(-1)
        prompt += bytes([tokens.item()])
    return prompt


def main(method="rope"):
    model = Model(posemb.linen.Attention(method, DIMS))
    print(generate(model, train(model), b"the quick", 22).decode())


if __name__ == "__main__":
    main(*sys.argv[1:])
