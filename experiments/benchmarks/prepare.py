"""How long preparing a corpus takes: as bytes, with BPE, and from token ids.

    python experiments/benchmarks/prepare.py FOLDER_OF_TEXT [--megabytes 100 300]

The folder is prepared as it is, and its lines are drawn at random into JSON Lines of each size. Its
tokens are drawn likewise into `.bin` files, on which a run takes one step. It needs Linux, and
disk for twice the largest size.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import common
import numpy as np
import tokenizers

from posemb.data.tokenizers.pieces import Piece
from posemb.data.tokenizers.subwords import JsonTokenizer
from posemb.system.text import read_text

MEGABYTE = 10**6
END, DOCUMENT_TOKENS, RUN_TOKENS = "<|endoftext|>", 1100, 8  # OpenWebText's mean length
PIECE = 1 << 15


def write_records(text: str, megabytes: int, path: Path) -> None:
    lines, choose = text.split("\n"), random.Random(0)
    with path.open("w") as file:
        while file.tell() < megabytes * MEGABYTE:
            document = "\n".join(choose.choices(lines, k=choose.randint(5, 150)))
            file.write(json.dumps({"text": document}) + "\n")


def write_ids(ids: np.ndarray, end: int, megabytes: int, path: Path) -> None:
    runs = ids[: len(ids) // RUN_TOKENS * RUN_TOKENS].astype("<u2").reshape(-1, RUN_TOKENS)
    draw = np.random.default_rng(0)
    with path.open("wb") as file:
        for _ in range(megabytes):
            block = draw.choice(runs, MEGABYTE // runs[0].nbytes).ravel()
            block[draw.integers(len(block), size=len(block) // DOCUMENT_TOKENS)] = end
            file.write(block.data)


def timed(words: list[str]) -> tuple[float, float]:
    """A command's seconds, and its peak MiB of anonymous memory, which leaves out mapped files."""
    began, peak = time.perf_counter(), 0
    with subprocess.Popen([sys.executable, "-m", "posemb", *words]) as process:
        while process.poll() is None:
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
                if line.startswith("RssAnon:"):
                    peak = max(peak, int(line.split()[1]))
            time.sleep(0.02)
    if process.returncode or not peak:
        sys.exit("posemb failed, or this kernel does not report RssAnon.")
    return time.perf_counter() - began, peak / 1024


def measured(corpus: str, source: Path, tokenizer: str, trains: bool = False) -> dict[str, object]:
    """Runs a command twice, first with an empty cache."""
    with tempfile.TemporaryDirectory() as scratch:
        config = {"data.source": source, "data.tokenizer": tokenizer, "data.cache_dir": scratch}
        if trains:  # as little as can be trained and scored
            config |= {"train.steps": 1, "eval.lengths": 64, "eval.position_windows": 0}
            config |= {"eval.targets": 64, "train.validation_targets": 64, "wandb.mode": "disabled"}
        flags = [f"--config.{key}={value}" for key, value in config.items()]
        commands = (["train", f"--workdir={scratch}/{n}"] if trains else ["prepare"] for n in "12")
        (seconds, peak), (again, _) = (timed(command + flags) for command in commands)
    size = sum(path.stat().st_size for path in (source, *source.glob("*")) if path.is_file())
    row = {"corpus": corpus, "megabytes": round(size / MEGABYTE), "tokenizer": Path(tokenizer).stem}
    return row | {"seconds": round(seconds, 1), "peak_mib": round(peak), "again": round(again, 1)}


def trained_bpe(text: str) -> tokenizers.Tokenizer:
    library = tokenizers.ByteLevelBPETokenizer()
    library.train_from_iterator(text.split("\n"), 8192, show_progress=False, special_tokens=[END])
    return tokenizers.Tokenizer.from_str(library.to_str())


def over_library(library: tokenizers.Tokenizer, text: str) -> dict[str, object]:
    """Both tokenise the same pieces, 32 at a time."""
    pieces = [text[first : first + PIECE] for first in range(0, len(text), PIECE)]
    batches = [pieces[first : first + 32] for first in range(0, len(pieces), 32)]
    encode = JsonTokenizer(library.to_str().encode()).piece_encoder(len(text))
    began = time.perf_counter()
    ours = [ids for batch in batches for ids in encode(list(map(Piece, batch)))]
    middle = time.perf_counter()
    theirs = [np.array(one.ids) for batch in batches for one in library.encode_batch_fast(batch)]
    ended = time.perf_counter()
    assert all(map(np.array_equal, ours, theirs))
    row = {"megabytes": round(len(text.encode()) / MEGABYTE), "seconds": round(middle - began, 2)}
    return row | {"library_seconds": round(ended - middle, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 300])
    parser.add_argument("--id-megabytes", type=int, default=1000)
    arguments, packages = parser.parse_args(), ("tokenizers", "numpy", "pyarrow")
    text = "".join(map(read_text, sorted(arguments.folder.glob("*.txt"))))
    library = trained_bpe(text)
    common.save("tokenising", [over_library(library, text)], packages)
    rows = [measured("text files", arguments.folder, kind) for kind in ("bytes", "bpe")]
    with tempfile.TemporaryDirectory() as scratch:
        records, ids, saved = (Path(scratch, name) for name in ("a.jsonl", "a.bin", "given.json"))
        for megabytes in arguments.megabytes:
            write_records(text, megabytes, records)
            rows += [measured("JSON Lines", records, kind) for kind in ("bytes", "bpe")]
        library.save(str(saved))
        tokens = JsonTokenizer(saved.read_bytes()).encode(text)
        for megabytes in (10, arguments.id_megabytes):
            write_ids(tokens, library.token_to_id(END), megabytes, ids)
            rows.append(measured("ids, with one step of training", ids, str(saved), trains=True))
    common.save("prepare", rows, packages)


if __name__ == "__main__":
    main()
