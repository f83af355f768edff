"""Exports against what transformers made of them, which make_round_trips.py recorded."""

import json

import jax
import numpy as np
import pytest
import tokenizers

from posemb.data.tokenizers.loading import load_tokenizer
from posemb.errors import UsageError
from posemb.pretrained import open_checkpoint
from tests.helpers import close
from tests.pretrained.checkpoints import FIXTURES, TOLERANCE
from tests.pretrained.round_trips import CASES, SETTINGS, TEXTS, checkpoint, exported

RECORDED = json.loads((FIXTURES / "round_trips.json").read_text())
QUICK = (
    "own-characters-llama",
    "own-sentencepiece_bpe-gpt_neox",
    "published-chat_json-llama",
    "published-merges_qwen2-gpt_neox",
)


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=() if c in QUICK else pytest.mark.slow) for c in CASES]
)
def test_transformers_reads_an_export_as_posemb_does(case, tmp_path):
    (model, tokenizer), theirs, out = exported(case, tmp_path), RECORDED[case], tmp_path / "out"
    ids = [tokenizer.encode(text).tolist() for text in TEXTS]
    assert ids == theirs["ids"]
    close(
        jax.jit(lambda: model(np.array(ids[:1])))()[0, -1, :8],
        np.array(theirs["logits"]),
        TOLERANCE,
    )
    starts = case.startswith("published") and tokenizer.adds_start
    assert theirs["with_start"] == [tokenizer.specials.start] * starts + ids[0]
    assert list(open_checkpoint(out).end_tokens) == theirs["ends"]
    if "chat" in case or "merges" in case:
        assert tokenizer.encode(theirs["chat"], special_tokens=True).tolist() == theirs["chat_ids"]
    # Today's files are those that transformers read.
    for name in SETTINGS:
        assert json.loads((out / name).read_text()) == theirs[name]
    if "sentencepiece" in case:
        assert (out / "tokenizer.model").read_bytes() == tokenizer.files["tokenizer.model"]
    else:
        written = tokenizers.Tokenizer.from_file(str(out / "tokenizer.json"))
        assert written.encode(TEXTS[0]).ids == theirs["with_start"]


def test_vocab_and_merges_count_towards_a_revision_only_if_they_are_read(tmp_path):
    for kind, counts in (("merges_gpt2", True), ("chat_json", False)):
        folder = checkpoint(kind, "gpt_neox", tmp_path / kind)
        before = open_checkpoint(folder).revision
        (folder / "merges.txt").write_text("t h\n")
        assert (open_checkpoint(folder).revision != before) == counts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer_config.json", '{"tokenizer_class": "CLIPTokenizer"}', "class is CLIPTok"),
        ("merges.txt", "no such\n", "do not make a tokenizer"),
    ],
)
def test_vocab_and_merges_of_another_kind_are_refused(name, content, message, tmp_path):
    (checkpoint("merges_gpt2", "gpt_neox", tmp_path) / name).write_text(content)
    with pytest.raises(UsageError, match=message):
        load_tokenizer(str(tmp_path))
