"""An NNX model of your own that takes any position method, trains, and decodes from a cache.

python examples/nnx_model.py kerple
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import posemb

DIMS = posemb.Dims(
    width=32, heads=4, kv_heads=4, head_width=8, layers=2, causal=True, train_length=32, scale=0.35
)
TEXT = np.frombuffer(b"the quick brown fox jumps over a lazy dog. " * 8, np.uint8).astype(np.int32)


class Layer(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.LayerNorm(DIMS.width, rngs=rngs)
        self.qkv = nnx.LinearGeneral(DIMS.width, (3, DIMS.heads, DIMS.head_width), rngs=rngs)
        self.out = nnx.Linear(DIMS.width, DIMS.width, rngs=rngs)

    def project(self, x):
        """Only methods that reuse the layer's matrices, such as DeBERTa's, call this."""
        return jnp.unstack(self.qkv(x), axis=2)[:2]


class Model(nnx.Module):
    def __init__(self, method, rngs):
        self.position = posemb.build_method(method, DIMS, rngs)
        self.tokens = nnx.Embed(128, DIMS.width, rngs=rngs)
        self.layers = nnx.List([Layer(rngs) for _ in range(DIMS.layers)])
        self.head = nnx.Linear(DIMS.width, 128, rngs=rngs)

    def __call__(self, tokens, caches=None, key=None):
        """The logits, and the caches with these tokens added."""
        caches = list(caches or [None] * DIMS.layers)
        x = posemb.embed(self.position, self.tokens(tokens), key=key, cache=caches[0])
        for n, layer in enumerate(self.layers):
            h = layer.norm(x)
            q, k, v = jnp.unstack(layer.qkv(h), axis=2)
            if caches[n] is None:
                out = posemb.attend(self.position, q, k, v, h, n, project=layer.project, key=key)
            else:
                out, caches[n] = posemb.decode(
                    self.position, q, k, v, caches[n], h, n, project=layer.project
                )
            x += jax.nn.gelu(layer.out(out.reshape(x.shape)))
        return self.head(x), caches


def train(model, steps=200):
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
    rows = np.lib.stride_tricks.sliding_window_view(TEXT, DIMS.train_length + 1)[:43]

    @nnx.jit
    def step(model, optimizer, key):
        def loss(model):
            logits, _ = model(rows[:, :-1], key=key)
            return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()

        optimizer.update(model, nnx.grad(loss)(model))
        model.position.constrain()

    for key in jax.random.split(jax.random.key(0), steps):
        step(model, optimizer, key)


def generate(model, prompt, count):
    read = nnx.jit(lambda model, tokens, caches: model(tokens, caches))
    tokens, caches = jnp.array([list(prompt)]), [posemb.Cache(len(prompt) + count)] * DIMS.layers
    for _ in range(count):
        logits, caches = read(model, tokens, caches)
        tokens = logits[:, -1:].argmax(-1)
        prompt += bytes([tokens.item()])
    return prompt


def main(method="rope"):
    model = Model(method, nnx.Rngs(0))
    train(model)
    print(generate(model, b"the quick", 22).decode())


if __name__ == "__main__":
    main(*sys.argv[1:])
