"""Runs the tutorial and each guide from top to bottom, in a folder of its own.

Commands keep their words. Flags are added to shrink the models, and stand-ins take the place of the
reader's data, the Hugging Face Hub, a bucket, Slurm, wandb's site and other hosts.
"""

import json
import random
import re
import runpy
import shlex
import shutil
import sys
import tomllib

import numpy as np
import pytest

from posemb.cli.main import main, parser, split_overrides
from posemb.data.tokenizers.loading import load_tokenizer
from tests.data.test_tfds import prepare_dataset
from tests.harness.cases import FIXTURES, checkpoint
from tests.harness.conftest import empty_caches  # noqa: F401
from tests.helpers import ROOT, flags
from tests.sweeps.test_slurm import cluster  # noqa: F401
from tests.tracking.conftest import server  # noqa: F401

PAGES = [ROOT / "docs" / "tutorial.md", *sorted((ROOT / "docs" / "guides").glob("*.md"))]
BLOCK = re.compile(r'^```(sh|python)(?: title="(.*?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)
NEEDS = {"slurm": "cluster", "wandb": "server", "benchmarks": "empty_caches"}
STAND_INS = {
    r"hf:[\w-]+/": "hub/",
    "gs://": "",
    "^srun ": "",
    "lambada_openai (.*) --download": r"choice.yaml \1",
    "tfds:tiny_shakespeare": "tfds:books --config.data.text_key=book_text",
}
# These install or log in, which the tests' own environment has done.
SET_UP = ("python3 -m venv ", "source .venv/", "pip install tensorflow ", "wandb login")
SMALL = {"train.steps": 4, "train.batch_size": 8, "train.validation_targets": 256}
NARROW = {"model.width": 16, "model.layers": 1, "model.heads": 2}


def prose(seed, words):
    choices = "the a cat dog sat ran on under mat rug and then".split()  # noqa: SIM905
    return " ".join(random.Random(seed).choices(choices, k=words))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A checkout, with the files that the guides ask a reader to bring."""
    for name in ("configs", "examples"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copytree(FIXTURES / "tasks", tmp_path, dirs_exist_ok=True)
    files = {f"books/{n}.txt": prose(n, 2500) for n in range(6)}
    files |= {f"wiki.{split}.txt": prose(split, 2500) for split in ("train", "valid", "test")}
    files["articles.jsonl"] = "\n".join(json.dumps({"body": prose(n, 400)}) for n in range(6))
    files["pairs.tsv"] = "\n".join(f"{n} {prose(n, 1 + n % 5)}\t{n}" for n in range(400))
    (tmp_path / "books").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    for name in ("pythia-70m", "gpt2", "SmolLM2-135M"):
        config = checkpoint("llama", tmp_path / "hub" / name) / "config.json"
        longer = json.loads(config.read_text()) | {"max_position_embeddings": 2048}
        config.write_text(json.dumps(longer))
    tokenizer = load_tokenizer(str(tmp_path / "hub" / "gpt2"))
    for name, seeds in (("train", range(6)), ("val", [6])):
        documents = [[*tokenizer.encode(prose(n, 2500)), tokenizer.specials.end] for n in seeds]
        np.concatenate(documents).astype("<u2").tofile(tmp_path / f"{name}.bin")
    shutil.copytree(tmp_path / "books", tmp_path / "hub" / "fineweb-edu" / "sample-10BT")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DISABLE_MULTIPROC", "1")
    monkeypatch.setenv("WANDB_MODE", "disabled")  # the `server` fixture undoes this
    monkeypatch.setattr("posemb.system.hosts.join", lambda *address: None)
    return tmp_path


def shrinking(line):
    """The flags that make this command quick. It keeps any key that it sets itself."""
    if not re.match("posemb (train|sweep)", line) or re.search("--status|sweep.runs", line):
        return []
    sizes = SMALL | ({} if "init_from" in line else NARROW)
    if "staged.py" in line:
        sizes |= {"stages.1.train.steps": sizes.pop("train.steps"), "stages.2.train.steps": 2}
    if "task:" in line:
        sizes["eval.examples"] = 8
    elif "pairs.tsv" not in line:
        sizes["eval.targets"] = 256
    if "gpu.py" in line:
        sizes |= {"train.warmup_steps": 1, "eval.lengths": "512,1024"}
    return flags({key: value for key, value in sizes.items() if f"{key}=" not in line})


def run(line, monkeypatch):
    for pattern, stand_in in STAND_INS.items():
        line = re.sub(pattern, stand_in, line)
    program, *words = shlex.split(line)
    if line.startswith(SET_UP):
        return
    if program == "pip":
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        assert words[1] in (".", *(f".[{extra}]" for extra in project["optional-dependencies"]))
    elif program == "tfds":
        prepare_dataset([prose(n, 400) for n in range(6)], "tfds_data", "array_record")
    elif program == "python":
        monkeypatch.setattr(sys, "argv", words)
        runpy.run_path(words[0], run_name="__main__")
    elif line.startswith("posemb bench --check"):  # it takes minutes, and tests/benchmark runs it
        parser().parse_args(split_overrides(words)[0])
    else:
        assert program == "posemb"
        assert main(words + shrinking(line)) == 0, line


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_runs_as_written(page, folder, monkeypatch, request):
    if page.stem in NEEDS:
        request.getfixturevalue(NEEDS[page.stem])
    text, names = page.read_text(encoding="utf-8"), {}
    assert BLOCK.search(text)
    for language, title, code in BLOCK.findall(text):
        if title:
            (folder / title).write_text(code, encoding="utf-8")
        elif language == "python":
            exec(code, names)
        else:
            for line in code.replace("\\\n", "").splitlines():
                run(line, monkeypatch)
    if page.stem != "slurm":  # whose jobs stay in the queue
        for path in re.findall(r"`(runs/[\w/]+\.(?:html|csv))`", text):
            assert (folder / path).exists()
