"""Scoring and greedy generation with a published model, against transformers, in float32.

    python experiments/benchmarks/gpt2.py [--model HuggingFaceTB/SmolLM2-135M-Instruct]

Generation includes reading the prompts. Neither side's time includes loading or compiling.
"""

import argparse
import functools

import common
import numpy as np
import torch
import transformers

import posemb
from posemb.benchmark.timing import median_seconds
from posemb.data.examples import Batch
from posemb.evaluation.scoring import Scorer
from posemb.models.generation import generate
from posemb.models.parameters import parameters

GPT2 = "openai-community/gpt2"
# Each has its rows, their length, and the tokens to generate after each, or 0 to score them.
CASES = ((1, 128, 0), (1, 1024, 0), (1, 64, 16), (1, 640, 16), (8, 64, 16))


def scored_by_posemb(model, score, ids: np.ndarray) -> float:
    batch = Batch(ids[:, :-1], ids[:, 1:], np.ones_like(ids[:, 1:], bool))
    return float(score(parameters(model), batch)[:, 0].mean())


@torch.inference_mode()
def scored_by_transformers(model, ids: np.ndarray) -> float:
    tokens = torch.tensor(ids).long()
    logits = model(tokens[:, :-1], use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).item()


def written_by_transformers(model, ids: np.ndarray, new: int) -> np.ndarray:
    tokens = torch.tensor(ids).long()
    config = transformers.GenerationConfig(max_new_tokens=new, do_sample=False, pad_token_id=0)
    model.generation_config = config  # which names no end token
    return model.generate(tokens, attention_mask=torch.ones_like(tokens))[:, -new:].numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GPT2, help="only the default's results are saved")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    common.keep_freed_memory()
    torch.set_flush_denormal(True)
    ours, _ = posemb.load(f"hf:{arguments.model}", {"model.dtype": "float32"})
    theirs = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    score, results = Scorer(ours, None).score, []
    for rows, length, new in CASES:
        size = (rows, length if new else length + 1)
        ids = np.random.default_rng(0).integers(ours.config.vocabulary, size=size, dtype=np.int32)
        calls = {
            "posemb": functools.partial(scored_by_posemb, ours, score, ids),
            "transformers": functools.partial(scored_by_transformers, theirs, ids),
        }
        if new:
            calls = {
                "posemb": functools.partial(generate, ours, ids, new),
                "transformers": functools.partial(written_by_transformers, theirs, ids, new),
            }
        seconds = median_seconds(calls, arguments.repeats)
        results.append(
            {"rows": rows, "length": length, "new_tokens": new}
            | {f"{side}_seconds": round(taken, 3) for side, taken in seconds.items()}
            | {"speedup": round(seconds["transformers"] / seconds["posemb"], 2)}
            | {"agree": np.allclose(*(call() for call in calls.values()), rtol=0, atol=1e-4)}
        )
    packages = ("jax", "torch", "transformers")
    (common.save if arguments.model == GPT2 else common.show)("gpt2", results, packages)


if __name__ == "__main__":
    main()
