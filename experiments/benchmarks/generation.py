"""Greedy generation with the cache, against a full pass for every new token.

    python experiments/benchmarks/generation.py

The cached time includes reading the prompt. Recomputing gets its best case: one compiled pass
over the context alone, in which only the last token goes through the final layer and the head.
Both sides run in turn within one process, so read the ratio.
"""

import argparse

import common
import numpy as np

import posemb
from posemb.attention import device
from posemb.benchmark.timing import median_seconds
from posemb.models.generation import generate
from posemb.models.parameters import parameters, rebuilder

SIZES = {"model.width": 256, "model.layers": 4, "model.heads": 4}
CASES = (("rope", None), ("alibi", None), ("xpos", None), ("rope", 256))


def measure(method: str, window: int | None, context: int, new: int, repeats: int) -> dict:
    model = posemb.build(SIZES | {"model.position_embedding_type": method, "model.window": window})
    prompt = np.random.default_rng(0).integers(256, size=(1, context), dtype=np.int32)
    rebuild, values = rebuilder(model), parameters(model)
    full_pass = device.jit(lambda values, ids: rebuild(values).score(ids, ids[:, -1:]).nats)
    calls = {
        "cached": lambda: generate(model, prompt, new),
        "recomputed": lambda: full_pass(values, prompt),
    }
    seconds = median_seconds(calls, repeats)
    cached, recomputed = seconds["cached"] / new, seconds["recomputed"]
    return {
        "cached_ms_per_token": round(1e3 * cached, 2),
        "recomputed_ms_per_token": round(1e3 * recomputed, 2),
        "speedup": round(recomputed / cached, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    context, new = arguments.context, arguments.new_tokens
    common.keep_freed_memory()
    rows = [
        {"method": method, "window": window, "context": context, "new_tokens": new}
        | measure(method, window, context, new, arguments.repeats)
        for method, window in CASES
    ]
    common.save("generation", rows, ("jax",))


if __name__ == "__main__":
    main()
