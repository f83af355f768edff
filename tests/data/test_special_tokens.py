"""A corpus that spells its tokenizer's special tokens."""

import pytest
import sentencepiece
import tokenizers

from posemb import UsageError
from posemb.data.cache import Cache
from posemb.data.reading import read_source
from posemb.data.records import Fields
from posemb.data.sources import Source
from posemb.data.tokenising import tokenised
from posemb.data.tokenizers.loading import load_tokenizer
from tests.pretrained.round_trips import TOKENIZERS

STORIES = "".join(f"the tree {n} there.</s>" for n in range(6000)) + "end\n"  # several pieces long


@pytest.fixture
def prepared(tmp_path):
    def prepare(text, kind, special_tokens):
        (tmp_path / "text.txt").write_text(text)
        cache, source = (
            Cache(tmp_path / "cache"),
            Source(str(tmp_path / "text.txt"), Fields(("text",), "utf-8")),
        )
        tokenizer = load_tokenizer(str(TOKENIZERS / kind)).reading(special_tokens)
        return tokenised(read_source(source, cache).content, tokenizer, cache)

    return prepare


def test_one_cache_holds_both_readings(prepared):
    theirs = tokenizers.Tokenizer.from_file(str(TOKENIZERS / "chat_json" / "tokenizer.json"))
    as_text, as_tokens = (prepared(STORIES, "chat_json", on) for on in (False, True))
    assert as_text[0].tolist() == list(STORIES.encode())
    assert as_tokens[0].tolist() == theirs.encode(STORIES, add_special_tokens=False).ids
    assert as_text.fingerprint != as_tokens.fingerprint


def test_sentencepiece_reads_each_stretch_between_them(prepared):
    path = TOKENIZERS / "sentencepiece_bpe" / "tokenizer.model"
    theirs = sentencepiece.SentencePieceProcessor(str(path))
    stories = theirs.encode(STORIES.split("</s>"), add_eos=True)
    documents = prepared(STORIES, "sentencepiece_bpe", True)
    assert documents[0].tolist() == [token for story in stories for token in story][:-1]


def test_a_text_that_spells_none_has_one_fingerprint(prepared):
    assert len({prepared("a tree", "chat_json", on).fingerprint for on in (False, True)}) == 1


def test_a_token_that_is_outside_the_vocabulary_is_refused(prepared):
    with pytest.raises(UsageError, match=r"data\.special_tokens"):
        prepared("the tree<|turn|>", "chat_sentencepiece", True)
