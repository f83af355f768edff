"""Whole training steps against x-transformers: width 256, 4 layers, 4 heads, float32.

    python experiments/benchmarks/training.py

Both sides have 256 tokens, a feed-forward width of 4x without biases, and AdamW with clipping.
The peer runs eagerly and through torch.compile, with its fused attention wherever it allows that.
The first run spends most of its time in torch.compile, which keeps a cache for later ones.
"""

import argparse
import itertools
from collections.abc import Callable

import common
import torch
import torch._functorch.config
from x_transformers import Decoder, TransformerWrapper

from posemb.benchmark import work
from posemb.benchmark.timing import matmul_rate, median_seconds
from posemb.config.resolve import resolve
from posemb.system import mesh

# PyTorch 2.13 reads this model's views wrongly from that cache. Its kernels are still cached.
torch._functorch.config.enable_autograd_cache = False

WIDTH, LAYERS, HEADS, VOCABULARY = 256, 4, 4, 256
BATCHES = ((8, 256), (1, 2048))
PEER_OPTIONS = {
    "rope": {"rotary_pos_emb": True, "rotary_emb_dim": WIDTH // HEADS},
    "alibi": {"alibi_pos_bias": True},
    "relative": {"rel_pos_bias": True},
}
PEER_STEPS = 2  # per timed call, so that the peer too runs with warm caches


def peer(method: str, rows: int, length: int, flash: bool, compiled: bool) -> Callable[[], None]:
    layers = Decoder(
        dim=WIDTH,
        depth=LAYERS,
        heads=HEADS,
        ff_no_bias=True,
        attn_flash=flash,
        **PEER_OPTIONS[method],
    )
    model = TransformerWrapper(
        num_tokens=VOCABULARY, max_seq_len=length, use_abs_pos_emb=False, attn_layers=layers
    )
    optimiser = torch.optim.AdamW(
        model.parameters(), 3e-4, (0.9, 0.95), weight_decay=0.1, fused=True
    )
    ids = torch.randint(VOCABULARY, (rows, length + 1))
    forward = torch.compile(model, dynamic=False) if compiled else model

    def call() -> None:
        for _ in range(PEER_STEPS):
            optimiser.zero_grad()
            logits = forward(ids[:, :-1]).flatten(0, 1)
            torch.nn.functional.cross_entropy(logits, ids[:, 1:].flatten()).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimiser.step()

    return call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--untuned",
        action="store_true",
        help="only T5's bias at 2,048 tokens, eagerly, with the system's allocator",
    )
    parser.add_argument(
        "--only",
        nargs="+",
        metavar="METHOD:LENGTH",
        choices=[f"{method}:{length}" for _, length in BATCHES for method in PEER_OPTIONS],
        help="only these cases, such as rope:256",
    )
    arguments = parser.parse_args()
    mesh.open_cores()  # as `posemb train` does
    cases = [
        ((rows, length), method)
        for (rows, length), method in itertools.product(BATCHES, PEER_OPTIONS)
        if not arguments.only or f"{method}:{length}" in arguments.only
    ]
    if arguments.untuned:
        cases = cases[-1:]
    else:
        common.keep_freed_memory()
    torch.set_flush_denormal(True)
    square = torch.randn(1024, 1024)
    torch_rate = 2 * 1024**3 / median_seconds({0: lambda: square @ square}, 30)[0]
    rates = {"posemb": matmul_rate("float32"), "x-transformers": torch_rate}
    results = []
    for (rows, length), method in cases:
        torch.compiler.reset()
        sizes = {"model.width": WIDTH, "model.layers": LAYERS, "model.heads": HEADS}
        sizes |= {"train.length": length, "train.batch_size": rows}
        ours = work.training(resolve(sizes | {"model.position_embedding_type": method}))
        calls = {("posemb", ""): ours.call}
        flash = method != "relative"  # x-transformers refuses its fused attention with T5's bias
        for compiled in sorted({False, not arguments.untuned}):
            setting = f"{'fused' if flash else 'plain'} {'compiled' if compiled else 'eager'}"
            calls["x-transformers", setting] = peer(method, rows, length, flash, compiled)
        seconds = median_seconds(calls, arguments.repeats)
        our_speed = ours.tokens / seconds["posemb", ""]
        for (side, setting), taken in seconds.items():
            speed = our_speed if side == "posemb" else PEER_STEPS * rows * length / taken
            results.append(
                {"rows": rows, "length": length, "method": method, "side": side, "setting": setting}
                | {
                    "tokens_per_second": round(speed),
                    "posemb_over_this": round(our_speed / speed, 2),
                }
                | {"matmul_gflops": round(rates[side] / 1e9)}
                | {"matmul_share": round(speed * ours.flops / ours.tokens / rates[side], 2)}
            )
    name = "training_untuned" if arguments.untuned else "training"
    common.save(name, results, ("jax", "torch", "x-transformers"))


if __name__ == "__main__":
    main()
