"""How preparing a corpus with BPE scales, and how long training waits for its batches.

    python experiments/benchmarks/prepare.py FOLDER_OF_TEXT [--megabytes 100 1000]

The folder's text is repeated, with its words in a new order each time, into corpora of each size:
as files of 1 MB, and as one file of one line. It needs Linux, and disk for thrice the largest size.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import common

from posemb.system.text import read_text

MEGABYTE = 10**6
TIMED_STEPS = 30


def write_corpus(words: list[str], megabytes: int, folder: Path, one_line: bool) -> None:
    folder.mkdir()
    choose = random.Random(0)
    for number in range(megabytes):
        text = " ".join(choose.choices(words, k=MEGABYTE // 4)).encode()[: MEGABYTE - 1]
        with (folder / f"{0 if one_line else number}.txt").open("ab") as file:
            file.write(text.decode(errors="ignore").encode() + b" ")


def timed_prepare(config: dict[str, str]) -> tuple[float, float]:
    """Seconds, and the peak MiB of anonymous memory, which leaves out mapped files."""
    flags = [f"--config.{key}={value}" for key, value in config.items()]
    began, peak = time.perf_counter(), 0
    with subprocess.Popen([sys.executable, "-m", "posemb", "prepare", *flags]) as process:
        while process.poll() is None:
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
                if line.startswith("RssAnon:"):
                    peak = max(peak, int(line.split()[1]))
            time.sleep(0.02)
    if process.returncode or not peak:
        sys.exit("posemb prepare failed, or this kernel does not report RssAnon.")
    return time.perf_counter() - began, peak / 1024


def input_share(config: dict[str, str]) -> float:
    """The time to make batches over the time to train on them: the wait with no prefetching."""
    import jax

    from posemb.config.resolve import resolve
    from posemb.data.batches import TrainingBatches
    from posemb.models.parameters import parameters, rebuilder
    from posemb.runs.corpus import prepare_corpus

    experiment = resolve(config)
    corpus = prepare_corpus(experiment.settings)
    experiment = experiment.with_tokenizer(corpus.tokenizer)
    batches = TrainingBatches(corpus, experiment.objective, experiment.settings.train.batch_size, 0)
    model = experiment.build()
    rebuild, values = rebuilder(model), parameters(model)
    gradient = jax.jit(jax.grad(lambda v, batch: rebuild(v).score(**batch.inputs).nats.mean()))
    jax.block_until_ready(gradient(values, batches(0)))
    began = time.perf_counter()
    made = [batches(step) for step in range(1, TIMED_STEPS + 1)]
    making = time.perf_counter() - began
    for batch in made:
        jax.block_until_ready(gradient(values, batch))
    return making / (time.perf_counter() - began - making)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    arguments = parser.parse_args()
    words = [w for path in sorted(arguments.folder.glob("*.txt")) for w in read_text(path).split()]
    rows: list[dict[str, object]] = []
    for megabytes in arguments.megabytes:
        for layout in ("files", "one line"):
            with tempfile.TemporaryDirectory() as scratch:
                write_corpus(words, megabytes, Path(scratch, "text"), layout == "one line")
                config = {"data.source": f"{scratch}/text", "data.cache_dir": f"{scratch}/cache"}
                config["data.tokenizer"] = "bpe"
                seconds, peak = timed_prepare(config)
                rows.append(
                    {"megabytes": megabytes, "layout": layout, "seconds": round(seconds, 1)}
                    | {"peak_mib": round(peak), "again_seconds": round(timed_prepare(config)[0], 1)}
                    | {"input_percent": round(100 * input_share(config), 2)}
                )
            common.save("prepare", rows, ("tokenizers", "grain", "jax"))  # a long run may be cut


if __name__ == "__main__":
    main()
