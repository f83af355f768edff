"""Runs one part of the study, or resumes it, then writes its tables."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from publish import HERE, PARTS, publish, runs_of
from sweeps import FLIP_FLOP_TESTS, RANKINGS

import posemb

ON_CODE = ("code", "code_no_shift", "others", "replication")
ON_TASKS = ("tasks", "hard_alibi", "flip_flop")


def parse(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("part", choices=(*PARTS, "rankings"), help=f"`rankings` is all of {', '.join(RANKINGS)}")
    add("books", nargs="?", help="a folder of nine or more, for the parts that train on books")
    add("--code", help="a corpus of code, in place of the built-in one")
    add("--gpu", action="store_true", help="run a ranking at a GPU's size")
    add("--workdir", type=Path, help="default: runs/study, or with --gpu runs/study_gpu")
    add("--out", type=Path, help="default: the study's results, or with --gpu WORKDIR/results")
    add("--workers", type=int, help="processes at once; they may share a GPU")
    arguments = parser.parse_args(words)
    parts = arguments.parts = RANKINGS if arguments.part == "rankings" else (arguments.part,)
    on_code = any(part in ON_CODE for part in parts)
    if any(part not in ON_CODE + ON_TASKS for part in parts) != bool(arguments.books):
        parser.error(f"give a folder of books for every part but {', '.join(ON_CODE + ON_TASKS)}")
    if arguments.code and not on_code:
        parser.error(f"--code is for {', '.join(ON_CODE)} and rankings")
    if arguments.gpu and parts[0] not in RANKINGS:
        parser.error(f"--gpu is for {', '.join(RANKINGS)} and rankings")
    if arguments.gpu and on_code and not arguments.code:
        parser.error("--gpu would read the built-in corpus over 100 times; give a larger --code")
    arguments.workdir = arguments.workdir or Path("runs/study" + "_gpu" * arguments.gpu)
    arguments.out = arguments.out or (arguments.workdir if arguments.gpu else HERE) / "results"
    return arguments


def sweep_arguments(part, arguments):
    """Yields the arguments of `posemb sweep` for each of the part's sweeps."""
    sweeps = os.path.relpath(HERE / "sweeps.py")  # the tables show the command
    source = arguments.code if part in ON_CODE else arguments.books
    for name in PARTS[part]:
        words = ["--config", f"{sweeps}:{name}" + ",gpu" * arguments.gpu]
        words += ["--workdir", str(arguments.workdir / name)]
        words += [f"--config.data.source={source}"] * bool(source)
        words += [f"--config.sweep.workers={arguments.workers}"] * (arguments.workers is not None)
        yield words


def main():
    arguments = parse()
    for part in arguments.parts:
        for words in sweep_arguments(part, arguments):
            status = subprocess.call([sys.executable, "-m", "posemb", "sweep", *words])
            if status not in (0, 1):  # 1 is a run that failed or diverged, which the tables show
                sys.exit(status)
        if part == "flip_flop":
            for run in runs_of(arguments.workdir / "flip_flop")[0]:
                for test in FLIP_FLOP_TESTS:
                    posemb.evaluate(run, test)
        publish(part, arguments.workdir, arguments.out)


if __name__ == "__main__":
    main()
