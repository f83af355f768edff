"""Runs the study, or resumes it, and then writes its sums, tables and figures."""

import argparse
import hashlib
import platform
import subprocess
import sys
from pathlib import Path

import publish
import sums

HERE = Path(__file__).parent
PYTHON = "3.11.7"  # whose standard library is the published corpus of code
DECODERS = ("methods", "copying", "long")
# Each part's corpus, and its --config.
PARTS = {
    f"{corpus}_{part}": (corpus, f"sweeps.py:{corpus},{part}")
    for corpus in ("novels", "code")
    for part in (*DECODERS, "search", "best")
} | {f"encoder_decoder_{p}": ("novels", f"encoder_decoders.py:{p}") for p in ("causes", "sources")}
AT_GPU_SIZE = [name for name in PARTS if name.endswith(DECODERS)]


def has_published_novels(folder):
    lines = (HERE / "novels.sha256").read_text(encoding="utf-8").splitlines()
    digests = (hashlib.sha256(path.read_bytes()).hexdigest() for path in Path(folder).glob("*.*"))
    return sorted(digests) == sorted(line.split()[0] for line in lines)


def parse(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add, refuse = parser.add_argument, parser.error
    add("parts", nargs="*", help=f"by default all of: {', '.join(PARTS)}")
    add("--novels", help="a folder of 14 or more books")
    add("--code", help="a corpus of code, in place of the built-in one")
    add("--gpu", action="store_true", help=f"run {', '.join(DECODERS)} at a GPU's size")
    add("--workdir", type=Path, help="default: runs/study, or with --gpu runs/study_gpu")
    add("--publish", action="store_true", help="write to the study's results, not to WORKDIR's")
    arguments = parser.parse_args(words)
    known = AT_GPU_SIZE if arguments.gpu else list(PARTS)
    arguments.parts = arguments.parts or known
    if unknown := set(arguments.parts) - set(known):
        refuse(f"{min(unknown)} is not one of {', '.join(known)}")
    corpora = {PARTS[part][0] for part in arguments.parts}
    if ("novels" in corpora) != bool(arguments.novels):
        refuse("give --novels if some part trains on novels, and not otherwise")
    if arguments.code and "code" not in corpora:
        refuse("--code is for the parts that train on code")
    if arguments.gpu and "code" in corpora and not arguments.code:
        refuse("--gpu would read the built-in corpus over 100 times; give a larger --code")
    if arguments.publish:
        if arguments.gpu or (arguments.novels and not has_published_novels(arguments.novels)):
            refuse("--publish needs the CPU's size, and exactly the novels in novels.sha256")
        if "code" in corpora and (arguments.code or platform.python_version() != PYTHON):
            refuse(f"--publish needs the built-in corpus of Python {PYTHON}")
    arguments.workdir = arguments.workdir or Path(
        "runs/study_gpu" if arguments.gpu else "runs/study"
    )
    arguments.out = (HERE if arguments.publish else arguments.workdir) / "results"
    return arguments


def sweep_arguments(part, arguments):
    corpus, config = PARTS[part]
    words = ["--config", f"{HERE / config}{',gpu' if arguments.gpu else ''}"]
    words += ["--workdir", str(arguments.workdir / part)]
    source = getattr(arguments, corpus)
    return [*words, f"--config.data.source={source}"] if source else words


def main():
    arguments = parse()
    for part in arguments.parts:
        command = [sys.executable, "-m", "posemb", "sweep", *sweep_arguments(part, arguments)]
        status = subprocess.call(command)
        if status not in (0, 1):  # 1 is a run that failed or diverged, which the tables show
            sys.exit(status)
        sums.store(arguments.workdir / part, arguments.out / f"{part}.csv")
    publish.publish(arguments.out)


if __name__ == "__main__":
    main()
