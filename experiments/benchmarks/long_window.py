"""The whole process's peak memory while `posemb eval` scores one long window of a demo run.

    posemb demo --workdir runs/demo
    python experiments/benchmarks/long_window.py runs/demo

Every token of the window is scored. The runs are copied first, and left as they were. Linux only.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import common

METHODS = ("rope", "alibi", "kerple", "relative")
LENGTHS = (8192, 16384, 32768, 65536)


def measure(run: Path, length: int) -> dict[str, object]:
    settings = {"eval.lengths": length, "eval.targets": length, "eval.protocols": "nonoverlapping"}
    settings |= {"eval.position_windows": 0, "wandb.mode": "disabled"}
    command = [sys.executable, "-m", "posemb", "eval", "--workdir", str(run)]
    command += [f"--config.{key}={value}" for key, value in settings.items()]

    process = subprocess.Popen(command, env=os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"})
    _, status, usage = os.wait4(process.pid, 0)
    if status or ",ok," not in (run / "results.csv").read_text().splitlines()[-1]:
        sys.exit(f"{run.name} gave no result at length {length}.")
    return {"peak_mib": usage.ru_maxrss >> 10}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("demo", type=Path, help="the demo's workdir")
    demo, rows = parser.parse_args().demo, []
    with tempfile.TemporaryDirectory() as scratch:
        for method in METHODS:
            run = Path(shutil.copytree(demo / method, Path(scratch, method)))
            rows += [{"method": method, "length": n} | measure(run, n) for n in LENGTHS]
    common.save("long_window", rows, ("jax",))


if __name__ == "__main__":
    main()
