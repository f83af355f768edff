"""An exported tokenizer, read by transformers, gives the ids that the model was trained on."""

import dataclasses

import pytest

from posemb import UsageError
from posemb.config.resolve import resolve
from posemb.data.tokenizers.base import Specials
from posemb.data.tokenizers.loading import load_tokenizer
from posemb.pretrained import export
from tests.pretrained.exports import LLAMA, random_model
from tests.pretrained.round_trips import TOKENIZERS

TEXT = "the ferry"


@pytest.fixture(scope="module")
def model():
    return random_model(LLAMA)[0]


def exported(model, kind, changes, folder, is_published=False):
    transformers = pytest.importorskip("transformers")
    spec = kind if kind == "bytes" else str(TOKENIZERS / kind)
    tokenizer = load_tokenizer(spec)
    if is_published:
        tokenizer.metadata = dataclasses.replace(tokenizer.metadata, generation={"top_k": 7})
    experiment = resolve(LLAMA | {"data.tokenizer": spec} | changes).with_tokenizer(tokenizer)
    start = experiment.objective.opening
    export(model, experiment.settings.flat, tokenizer, folder, start)
    return transformers.AutoTokenizer.from_pretrained(folder), experiment.tokenizer.bound(start)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "changes", "is_published"),
    [
        *(
            (kind, {"data.start_token": True}, False)
            for kind in ("bytes", "words", "unigram", "chat_json", "sentencepiece_bpe")
        ),
        ("bytes", {"data.source": "task:copy"}, False),
        ("merges_qwen2", {"data.start_token": True}, True),
        ("chat_json", {"data.start_token": False}, True),
        ("chat_sentencepiece", {"data.start_token": False}, True),
    ],
)
def test_it_adds_the_start_token_of_training(model, kind, changes, is_published, tmp_path):
    theirs, ours = exported(model, kind, changes, tmp_path, is_published)
    assert len(ours.start_ids) == changes.get("data.start_token", True)
    assert theirs.encode(TEXT) == [*ours.start_ids, *ours.encode(TEXT)]
    assert load_tokenizer(str(tmp_path)).start_ids == ours.start_ids


@pytest.mark.slow
@pytest.mark.parametrize(("special_tokens", "ids"), [(True, [97, 257]), (False, list(b"a</s>"))])
def test_it_reads_special_tokens_as_in_training(model, special_tokens, ids, tmp_path):
    theirs, ours = exported(model, "chat_json", {"data.special_tokens": special_tokens}, tmp_path)
    assert theirs.encode("a</s>") == ours.encode("a</s>").tolist() == ids


def test_a_start_token_that_sentencepiece_cannot_hold_is_refused(model, tmp_path):
    tokenizer = load_tokenizer(str(TOKENIZERS / "sentencepiece_bpe"))
    tokenizer.specials, flat = Specials(), resolve(LLAMA | {"data.start_token": True}).settings.flat
    with pytest.raises(UsageError, match=r"data\.start_token"):
        export(model, flat, tokenizer, tmp_path, tokenizer.vocabulary_size)
    assert not any(tmp_path.iterdir())
