"""Causal attention on a GPU, beside cuDNN, PyTorch's FlexAttention and its fused attention.

    python experiments/benchmarks/gpu.py

It needs JAX and PyTorch, both built for CUDA. Every time is given over that of bias-free cuDNN at
the same length, and each peer must agree with ours before it is timed. `--rehearse` goes through
the same steps at a tiny size on a CPU, where FlexAttention has no backward pass, and saves nothing.
"""

import argparse
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU

import common
import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from posemb.attention.probe import TOLERANCE, relative_error
from posemb.benchmark import suite
from posemb.benchmark.attention import Layer
from posemb.benchmark.timing import median_seconds
from posemb.config.load import read_config
from posemb.methods.alibi import slopes

METHODS = ("nope", "alibi", "kerple", "relative", "fox")
LONGEST_DENSE_BIAS = 4096
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def tensor(x: jax.Array, learned: bool = False) -> torch.Tensor:
    dtype = getattr(torch, x.dtype.name)
    return torch.tensor(np.asarray(x, np.float32)).to(DEVICE, dtype).requires_grad_(learned)


def score_mod(layer: Layer, backward: bool) -> tuple[Any, list[torch.Tensor]]:
    """FlexAttention's form of the method, and what it learns. It gets its terms ready made."""
    if layer.name == "alibi":
        slope = tensor(slopes(layer.heads))
        return lambda s, b, h, i, j: s - slope[h] * (i - j), []
    if layer.name == "fox":
        gates = jax.nn.log_sigmoid(
            layer.inputs["x"] @ layer.method.gate[0] + layer.method.offset[0]
        )
        at_query, at_key = (tensor(gates.cumsum(1).mT, backward) for _ in range(2))
        return lambda s, b, h, i, j: s + (at_query[b, h, i] - at_key[b, h, j]), [at_query, at_key]
    if layer.name == "nope":
        return None, []
    table = tensor(layer.method.bias(jnp.arange(layer.length), 0), backward)
    return lambda s, b, h, i, j: s + table[h, (i - j).abs()], [table]


def torch_call(side: str, layer: Layer, backward: bool) -> Callable[[], torch.Tensor]:
    q, k, v = (tensor(layer.inputs[name].swapaxes(1, 2), backward) for name in "qkv")
    modify, learned = score_mod(layer, backward)
    if side == "flex":
        sizes = (None, None, layer.length, layer.length)
        blocks = create_block_mask(lambda b, h, i, j: i >= j, *sizes, device=DEVICE)
        compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
        attend = functools.partial(compiled, q, k, v, modify, blocks)
    else:
        i, heads = (torch.arange(n, device=DEVICE) for n in (layer.length, layer.heads))

        def attend() -> torch.Tensor:
            bias = None
            if modify:  # a sliding view of one row, whose gradient needs no scatter
                row = modify(0, 0, heads[:, None], i, 0).to(q.dtype)
                signed = torch.nn.functional.pad(row, (layer.length - 1, 0), value=-torch.inf)
                bias = signed.unfold(1, layer.length, 1).flip(2)[None]
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, bias, is_causal=not modify
            )

    def call() -> torch.Tensor:
        out = attend()
        if backward:
            torch.autograd.grad(out, (q, k, v, *learned), q)
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return out

    return call


def measure(layers: list[Layer], backward: bool, repeats: int) -> list[dict[str, object]]:
    calls, failures = {}, {}
    for layer in layers:
        sides = ["pallas", *filter(layer.serves, ["cudnn"]), "tiles", "flex"]
        dense_bias = layer.name != "fox" and layer.length <= LONGEST_DENSE_BIAS
        expected = layer.call("tiles", backward=False)()
        for side in sides + ["sdpa"] * (layer.name == "nope" or dense_bias):
            try:
                if side in ("flex", "sdpa"):
                    call = torch_call(side, layer, backward)
                    found = call().detach().transpose(1, 2).float().cpu().numpy()
                else:
                    call = layer.call(side, backward)
                    found = call()["output"] if backward else call()
                if not (error := relative_error(found, expected)) <= TOLERANCE:
                    raise ValueError(f"its output is off by {error:.1e}")
                calls[layer.name, side] = call
            except Exception as error:
                failures[layer.name, side] = f"failed: {error}".partition("\n")[0]
    seconds = median_seconds(calls, repeats)
    unit = seconds.get(("nope", "cudnn"))
    return [
        {"method": key[0], "side": key[1], "length": layers[0].length}
        | {"passes": "both" if backward else "forward", "status": failures.get(key, "ok")}
        | {"ms": round(1000 * seconds[key], 3) if key in seconds else ""}
        | {"over_cudnn": round(seconds[key] / unit, 2) if unit and key in seconds else ""}
        for key in (*calls, *failures)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[4096, 8192, 16384])
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    if not arguments.rehearse and (jax.default_backend(), DEVICE) != ("gpu", "cuda"):
        parser.error("JAX and PyTorch must both see a GPU. Without one, pass --rehearse.")
    torch._dynamo.config.recompile_limit = 1000  # each method, length and pass is a variant
    save = common.show if arguments.rehearse else common.save
    lengths, heads, tokens = (
        ([128], 2, 128) if arguments.rehearse else (arguments.lengths, 12, 32768)
    )
    repeats, rows = 1 if arguments.rehearse else arguments.repeats, []
    for length in lengths:
        sizes = {"rows": max(tokens // length, 1), "heads": heads, "kv_heads": heads}
        for backward in (False, True):
            rows += measure([Layer(name, length, **sizes) for name in METHODS], backward, repeats)
            save("gpu_attention", rows, ("jax", "torch"))
    config = read_config(Path(__file__).parents[2] / "configs" / "gpu.py")
    small = (
        {"model.layers": 1, "model.width": 48, "train.batch_size": 1} if arguments.rehearse else {}
    )
    save("gpu_step", suite.bench(config, small, "rope,kerple", "512", "train", repeats), ("jax",))


if __name__ == "__main__":
    main()
