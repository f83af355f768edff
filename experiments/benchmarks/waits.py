"""Times whole commands, from start to exit, on a small job and on one ten times as large.

    python experiments/benchmarks/waits.py BOOKS [--only NAME ...]

BOOKS is a folder of long text files. They are prepared first, untimed. Nothing compiled is cached,
so these are the waits of a first use. Only the default model is used, so that fixed costs show.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import common

METHODS = "rope,alibi,kerple,fox,nope,relative,xpos,sandwich,sinusoidal,p_rope"
BRIEF = "--config.eval.lengths=64 --config.eval.targets=1024 --config.eval.position_windows=0"
TRAINING = f"--workdir new {BRIEF} DATA --config.train.steps={{}}"
GRID = "--config.sweep.grid.model.position_embedding_type"
EVAL = "eval --workdir run --config.eval.position_windows=0 --config.eval.protocols="
WINDOWS = "--config.eval.lengths=64,512 --config.eval.targets={}"
EXAMPLES = "--config.eval.lengths=512,1024 --config.eval.examples={}"
# Each job's command, and the small and the large value of its blank.
JOBS = {
    "train": (f"train {TRAINING}", 50, 500),
    "sweep": (f"sweep {TRAINING} {GRID}=rope,alibi", 50, 500),
    "sweep_in_turn": (f"sweep {TRAINING} {GRID}=rope,alibi --config.sweep.workers=1", 50, 500),
    "sweep_dry_run": (
        f"sweep --workdir new --dry-run --config.sweep.seeds=0,1 {GRID}={{}} DATA",
        "rope",
        METHODS,
    ),
    "fixed_targets": (f"{EVAL}fixed_targets {WINDOWS}", 2048, 20480),
    "nonoverlapping": (f"{EVAL}nonoverlapping {WINDOWS}", 8192, 81920),
    "sliding": (f"{EVAL}sliding {WINDOWS}", 2048, 20480),
    "passkey": (f"{EVAL}passkey {EXAMPLES}", 10, 100),
    "forgetting_curve": (f"{EVAL}forgetting_curve {EXAMPLES}", 10, 100),
    "ruler": (
        f"{EVAL}ruler --config.eval.lengths=2048 --config.eval.examples={{}} "
        "--config.eval.protocol_options.ruler.tasks=niah_single_1",
        5,
        50,
    ),
    "generate": ("generate --workdir run --prompt The --max-new-tokens {}", 200, 2000),
    "search": ("search --workdir run --length 256 --out new --population 16 --rounds {}", 1, 10),
    "export": ("export --workdir run --out new", "", None),
}


def seconds(command: str, books: Path, folder: Path) -> float:
    words = [f"--config.data.source={books}" if w == "DATA" else w for w in command.split()]
    settings = {"JAX_ENABLE_COMPILATION_CACHE": "false", "WANDB_MODE": "offline"}
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "posemb", *words],
        cwd=folder,
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(f"posemb {command} failed:\n{done.stderr}")
    return round(time.perf_counter() - began, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("books", type=lambda name: Path(name).resolve())
    parser.add_argument("--only", nargs="+", choices=JOBS, help="print these, and save nothing")
    arguments = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as name:
        root, books = Path(name), arguments.books
        seconds(f"train --workdir run {BRIEF} --config.train.steps=20 DATA", books, root)
        for job in arguments.only or JOBS:
            command, *sizes = JOBS[job]
            row: dict[str, object] = {"job": job}
            for column, size in zip(("small_seconds", "large_seconds"), sizes, strict=True):
                with tempfile.TemporaryDirectory() as own:
                    shutil.copytree(root / "run", Path(own, "run"))
                    row[column] = (
                        "" if size is None else seconds(command.format(size), books, Path(own))
                    )
            rows.append(row)
            print(*row.values(), file=sys.stderr)
    (common.show if arguments.only else common.save)("waits", rows, ("jax",))


if __name__ == "__main__":
    main()
