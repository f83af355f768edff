"""Times each of the GPU kernel's four programs under a dozen tilings, and names the fastest.

    python experiments/benchmarks/tile_search.py --width 64 --length 8192

A program is timed by asking only for its results, so a backward one's time includes a forward pass
under the default tiling. Put the winners in the kernel's `default_schedule`.
`--rehearse` interprets two tilings at a tiny size on a CPU, and saves nothing.
"""

import argparse
import dataclasses
import functools
from typing import Any

import common
import jax

from posemb.attention import probe
from posemb.attention.backends import pallas
from posemb.attention.backends._triton import Blocks
from posemb.attention.masks import Mask
from posemb.attention.operands import Operands
from posemb.attention.spec import Spec
from posemb.benchmark.timing import median_seconds

SIZES = ((64, 32, 4), (64, 64, 4), (128, 32, 8), (128, 64, 4), (128, 64, 8), (128, 128, 8))
TILINGS = [Blocks(*sizes, stages) for sizes in SIZES for stages in (2, 3)]
SQUARES = [
    Blocks(n, n, warps, stages)
    for n, warps in ((32, 4), (64, 4), (64, 8), (128, 8))
    for stages in (1, 2, 3)
]
GRADIENTS = {"forward": (), "dq": ("q",), "dkv": ("k", "v"), "dtable": ("table",)}
TERMS = {"table": {"bias"}, "gates": {"score_as_gates"}, "none": set()}


def results(schedule: pallas.Schedule, names: tuple[str, ...], x: Operands) -> Any:
    out, pull_back = jax.vjp(
        lambda given: pallas.attend(dataclasses.replace(x, **given), schedule),
        {name: getattr(x, name) for name in names},
    )
    return pull_back(x.q) if names else out


def search(
    x: Operands, program: str, tilings: list[Blocks], repeats: int
) -> list[dict[str, object]]:
    default, calls, failures = pallas.default_schedule(x), {}, {}
    expected = jax.jit(functools.partial(results, default, GRADIENTS[program]))(x)
    for blocks in tilings:
        schedule = default._replace(**{program: blocks})
        call = functools.partial(
            jax.jit(functools.partial(results, schedule, GRADIENTS[program])), x
        )
        try:
            if not (error := probe.relative_error(call(), expected)) <= probe.TOLERANCE:
                raise ValueError(f"it is off by {error:.1e}")
            calls[blocks] = call
        except Exception as error:  # too much shared memory is refused while compiling
            failures[blocks] = f"failed: {error}".partition("\n")[0]
    seconds = median_seconds(calls, repeats)
    return [
        {"program": program, **blocks._asdict(), "default": blocks == getattr(default, program)}
        | {"status": failures.get(blocks, "ok")}
        | {"ms": round(1000 * seconds[blocks], 3) if blocks in seconds else ""}
        for blocks in (*sorted(seconds, key=seconds.get), *failures)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--term", choices=TERMS, default="table")
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    if not arguments.rehearse and jax.default_backend() != "gpu":
        parser.error("JAX sees no GPU. Without one, pass --rehearse.")
    length, heads, count, repeats = (
        (128, 2, 2, 1) if arguments.rehearse else (arguments.length, 12, None, 20)
    )
    shapes = ((heads, arguments.width),) * 3
    x = probe.sample(
        Spec(Mask(True), frozenset(TERMS[arguments.term]), length, length, shapes, "bfloat16")
    )
    save, rows = common.show if arguments.rehearse else common.save, []
    for program in GRADIENTS:
        if program != "dtable" or x.table is not None:
            rows += search(
                x, program, (SQUARES if program == "dtable" else TILINGS)[:count], repeats
            )
            save(f"tiles_{arguments.term}_{arguments.width}_{length}", rows, ("jax",))
    for program in dict.fromkeys(row["program"] for row in rows):
        print("Fastest:", next(row for row in rows if row["program"] == program))


if __name__ == "__main__":
    main()
