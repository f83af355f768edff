"""Scoring windows of 1,024 tokens with GPT-2, against transformers, which must be installed.

python experiments/benchmarks/gpt2.py
"""

import common
import numpy as np
import torch
import transformers

import posemb
from posemb.benchmark.timing import median_seconds
from posemb.data.examples import Batch
from posemb.evaluation.scoring import Scorer
from posemb.models.parameters import parameters

NAME, LENGTH, REPEATS = "openai-community/gpt2", 1024, 5

common.keep_freed_memory()
ids = np.random.default_rng(0).integers(50257, size=(1, LENGTH + 1), dtype=np.int32)
ours, _ = posemb.load(f"hf:{NAME}")
score, values = Scorer(ours, None).score, parameters(ours)
batch = Batch(ids[:, :-1], ids[:, 1:], np.ones((1, LENGTH), bool))
theirs, tokens = (
    transformers.AutoModelForCausalLM.from_pretrained(NAME),
    torch.tensor(ids[0]).long(),
)


@torch.inference_mode()
def with_transformers() -> float:
    logits = theirs(tokens[None, :-1], use_cache=False).logits[0]
    return torch.nn.functional.cross_entropy(logits, tokens[1:]).item()


calls = {
    "posemb": lambda: float(score(values, batch)[0, 0].mean()),
    "transformers": with_transformers,
}
rows = [
    {"side": side, "seconds_per_window": round(seconds, 3), "loss": round(calls[side](), 4)}
    for side, seconds in median_seconds(calls, REPEATS).items()
]
common.save("gpt2", rows, ("jax", "torch", "transformers"))
