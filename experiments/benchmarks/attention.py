"""Causal attention, forward and backward, against JAX's and PyTorch's own: 8 heads of 64.

    python experiments/benchmarks/attention.py

Each side builds the bias inside the timed call and returns its gradient. The peers get it both
by lookup and by sliding a row of values, and every side must agree with ours before it is timed.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import common
import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx

import posemb
from posemb.attention import device
from posemb.attention.tile_schedule import toeplitz
from posemb.benchmark.timing import median_seconds
from posemb.config.method_options import find_method

HEADS, WIDTH = 8, 64
FORMS = ("lookup", "sliding")


def jax_peer(form: str, method: posemb.Position, *qkv: jax.Array) -> jax.Array:
    length, bias = qkv[0].shape[1], None
    if "bias" in method.hooks(0):
        row = method.bias(jnp.maximum(jnp.arange(1 - length, length), 0), 0)
        index = jnp.arange(length)[:, None] - jnp.arange(length) + length - 1
        bias = (toeplitz(row) if form == "sliding" else row[:, index])[None]
    return jax.nn.dot_product_attention(*qkv, bias=bias, is_causal=True)


def torch_peer(form: str, method: posemb.Position, arrays: np.ndarray) -> Callable[[], Any]:
    """The peer is handed the bias per distance ready made, which costs it next to nothing."""
    q, k, v = (torch.tensor(x).transpose(1, 2).contiguous().requires_grad_() for x in arrays)
    length, biased = q.shape[2], "bias" in method.hooks(0)
    row = torch.tensor(np.array(method.bias(jnp.arange(length), 0)), requires_grad=True)
    index = torch.arange(length)[:, None] - torch.arange(length) + length - 1

    def call() -> Any:
        bias = None
        if biased:
            signed = torch.nn.functional.pad(row, (length - 1, 0), value=-torch.inf)
            bias = signed.unfold(1, length, 1).flip(2) if form == "sliding" else signed[:, index]
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, bias, is_causal=not biased)
        grads = torch.autograd.grad(out.square().sum(), (q, k, v, row)[: 3 + biased])
        return None, grads[0].transpose(1, 2).numpy()

    return call


def gradients(attend: Callable[..., jax.Array], *arguments: Any) -> Any:
    loss = jax.grad(lambda *a: jnp.square(attend(*a)).sum(), (0, 1, 2, 3))
    return device.jit(loss).lower(*arguments).compile()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()
    common.keep_freed_memory()
    torch.set_flush_denormal(True)
    dims = posemb.Dims(HEADS * WIDTH, HEADS, HEADS, WIDTH, 1, True, arguments.length, WIDTH**-0.5)
    arrays = (
        np.random.default_rng(0).normal(size=(3, 1, arguments.length, HEADS, WIDTH)).astype("f")
    )
    qkv = [jnp.asarray(x) for x in arrays]
    calls, scratch = {}, {}
    for name in ("nope", "relative", "kerple"):
        method = find_method(name).factory(dims, nnx.Rngs(0))
        forms = FORMS if name != "nope" else ("",)
        sides = {("posemb", ""): posemb.attend}
        sides |= {("jax", form): functools.partial(jax_peer, form) for form in forms}
        for side, attend in sides.items():
            compiled = gradients(attend, method, *qkv)
            calls[name, *side] = functools.partial(compiled, method, *qkv)
            scratch[name, *side] = round(compiled.memory_analysis().temp_size_in_bytes / 2**20)
        calls |= {(name, "torch", form): torch_peer(form, method, arrays) for form in forms}
    for key, call in calls.items():
        np.testing.assert_allclose(call()[1], calls[key[0], "posemb", ""]()[1], atol=2e-3)
    seconds = median_seconds(calls, arguments.repeats)
    rows = [
        dict(zip(("method", "side", "bias_form"), key, strict=True))
        | {"ms": round(1000 * taken), "scratch_mib": scratch.get(key, "")}
        | {"time_over_posemb": round(taken / seconds[key[0], "posemb", ""], 2)}
        for key, taken in seconds.items()
    ]
    common.save("attention", rows, ("jax", "torch"))


if __name__ == "__main__":
    main()
