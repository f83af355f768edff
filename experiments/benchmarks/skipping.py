"""What skipping by the bound gains under a decaying bias, and what it costs under any other.

    python experiments/benchmarks/skipping.py scoring --runs runs/demo/alibi runs/demo/fox \\
        --lengths 65536 --against ../older_checkout
    python experiments/benchmarks/skipping.py fused --lengths 16384 65536
    python experiments/benchmarks/skipping.py cost
    python experiments/benchmarks/skipping.py decoding

`scoring` times a stored run on one window of Python's own source. `--against` also times another
checkout, which must be able to open the run. `fused` times ALiBi's attention, with 8 heads of 64,
against PyTorch's fused attention with no bias. `cost` and `decoding` time one layer's attention
with skipping and without it. Compiling is never timed.
"""

import argparse
import contextlib
import functools
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import common
import jax
import numpy as np
from flax import nnx

import posemb
from posemb.attention import device
from posemb.benchmark.attention import Layer
from posemb.benchmark.timing import median_seconds

Row = dict[str, object]
ROOT = Path(__file__).parents[2]
LEAST_SECONDS = 10  # a machine's speed drifts, so a quick side is timed as long as a slow one


def score_once(run: str, length: int, out: str) -> None:
    """Runs in a process of its own, under either checkout. It saves the losses and the time."""
    common.keep_freed_memory()
    model, tokenizer = posemb.load(run)
    graph, state = nnx.split(model)
    ids: list[int] = []
    for path in sorted(Path(sysconfig.get_paths()["stdlib"]).glob("*.py")):
        if len(ids) <= length:
            ids.extend(tokenizer.encode(path.read_text()))
    tokens = np.asarray(ids[: length + 1], np.int32)[None]
    if tokens.size <= length:
        sys.exit(f"Python's source has only {tokens.size:,} tokens.")

    def losses(state: Any, tokens: jax.Array) -> jax.Array:
        scored = nnx.merge(graph, state).score(tokens=tokens[:, :-1], targets=tokens[:, 1:])
        return scored.nats

    compiled = device.jit(losses).lower(state, tokens).compile()
    nats = np.asarray(compiled(state, tokens))  # also warms up
    began, calls = time.perf_counter(), 0
    while time.perf_counter() - began < LEAST_SECONDS:
        jax.block_until_ready(compiled(state, tokens))
        calls += 1
    np.savez(out, seconds=(time.perf_counter() - began) / calls, nats=nats)


def scored_by(checkout: Path, run: Path, length: int) -> dict[str, np.ndarray]:
    with tempfile.TemporaryDirectory() as folder:
        out = f"{folder}/scored.npz"
        code = f"import skipping; skipping.score_once({str(run.resolve())!r}, {length}, {out!r})"
        paths = os.pathsep.join(str(path.resolve()) for path in (checkout, Path(__file__).parent))
        environment = os.environ | {"PYTHONPATH": paths}
        subprocess.run([sys.executable, "-c", code], cwd=folder, env=environment, check=True)
        return dict(np.load(out))


def scoring(arguments: argparse.Namespace) -> Iterator[Row]:
    for run in arguments.runs:
        for length in arguments.lengths:
            ours = scored_by(ROOT, run, length)
            row: Row = {"run": run.name, "length": length, "seconds": f"{ours['seconds']:.2f}"}
            if arguments.against:
                other = scored_by(arguments.against, run, length)
                row["other_seconds"] = f"{other['seconds']:.2f}"
                row["times_faster"] = f"{other['seconds'] / ours['seconds']:.1f}"
                row["worst_nats_apart"] = f"{np.abs(other['nats'] - ours['nats']).max():.1e}"
            yield row


def fused_call(layer: Layer, backward: bool) -> Callable[[], Any]:
    import torch

    torch.set_flush_denormal(True)
    arrays = (torch.tensor(np.asarray(layer.inputs[name])) for name in "qkv")
    q, k, v = (x.transpose(1, 2).contiguous().requires_grad_(backward) for x in arrays)

    def call() -> Any:
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return torch.autograd.grad(out, (q, k, v), q.detach()) if backward else out

    return call


def fused(arguments: argparse.Namespace) -> Iterator[Row]:
    for length in arguments.lengths:
        layer = Layer("alibi", length, rows=1, heads=8, kv_heads=8, dtype="float32")
        for backward in (False, True) if length <= 16384 else (False,):
            calls = {"posemb": layer.call("auto", backward), "torch": fused_call(layer, backward)}
            ours, theirs = median_seconds(calls, arguments.repeats).values()
            yield {"length": length, "passes": 1 + backward} | compared(ours, theirs)


def compared(ours: float, other: float) -> Row:
    times = {"ms": round(1000 * ours, 1), "other_ms": round(1000 * other, 1)}
    return times | {"times_faster": round(other / ours, 2)}


def with_and_without(build: Callable[[], Callable[[], Any]], repeats: int) -> Row:
    calls, compiling = {}, {}
    for name in ("compile_s", "other_compile_s"):
        with contextlib.ExitStack() as patches:
            for switch in ("skipping.worthwhile", "chunks.suit") if calls else ():
                patches.enter_context(mock.patch(f"posemb.attention.{switch}", return_value=False))
            began = time.process_time()
            calls[name] = build()
            compiling[name] = round(time.process_time() - began, 1)
    return compared(*median_seconds(calls, repeats).values()) | compiling


def cost(arguments: argparse.Namespace) -> Iterator[Row]:
    for name in arguments.methods or ("kerple", "alibi"):
        for length in arguments.lengths:
            layer, backward = Layer(name, length, rows=1, dtype="float32"), length <= 4096
            build = functools.partial(layer.call, "auto", backward)
            row = {"method": name, "length": length, "passes": 1 + backward}
            yield row | with_and_without(build, arguments.repeats)


def decoding_steps(layer: Layer, steps: int = 64) -> Callable[[], Any]:
    """Decodes `steps` tokens into a cache that they fill."""
    inputs, read = [layer.inputs[name] for name in "qkvx"], layer.length - steps

    def step(cache: posemb.Cache, tokens: list[jax.Array]) -> tuple[posemb.Cache, jax.Array]:
        out, cache = posemb.decode(layer.method, *tokens[:3], cache, tokens[3])
        return cache, out

    start = jax.jit(lambda tokens: step(posemb.Cache(layer.length), tokens)[0])
    cache = start([x[:, :read] for x in inputs])
    later = [x[:, read:, None].swapaxes(0, 1) for x in inputs]
    compiled = device.jit(lambda cache: jax.lax.scan(step, cache, later)[1]).lower(cache).compile()
    return functools.partial(compiled, cache)


def decoding(arguments: argparse.Namespace) -> Iterator[Row]:
    for name in arguments.methods or ("kerple", "alibi", "fox"):
        for length in arguments.lengths:
            layer = Layer(name, length, rows=1, heads=8, kv_heads=8, dtype="float32")
            build = functools.partial(decoding_steps, layer)
            yield {"method": name, "length": length} | with_and_without(build, arguments.repeats)


def main() -> None:
    works = {work.__name__: work for work in (scoring, fused, cost, decoding)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=works)
    parser.add_argument("--lengths", type=int, nargs="+", default=[16384])
    parser.add_argument("--methods", nargs="+")
    parser.add_argument("--runs", type=Path, nargs="+", default=[])
    parser.add_argument("--against", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.work == "scoring" and not arguments.runs:
        parser.error("scoring needs --runs.")
    common.keep_freed_memory()
    packages = ("jax", "torch") if arguments.work == "fused" else ("jax",)
    common.save(f"skipping_{arguments.work}", list(works[arguments.work](arguments)), packages)


if __name__ == "__main__":
    main()
