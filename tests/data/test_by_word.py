import json
import sys

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Regex, normalizers
from tokenizers import pre_tokenizers as steps

from posemb.data.cache import Cache
from posemb.data.tokenising import tokenised
from posemb.data.tokenizers import by_word
from posemb.data.tokenizers.subwords import JsonTokenizer
from tests.data.helpers import documents_of
from tests.helpers import ROOT

SPACES = [c for c in map(chr, range(sys.maxunicode + 1)) if c.isspace()] + ["\u180e"]
PARTS = [*SPACES, *" \n" * 12, *"ab'sS.,1234é漢”¢\u0301\x7f\x01😀", "'ll", "<|end|>"]
GPT2 = steps.ByteLevel(add_prefix_space=False)
BYTES = steps.ByteLevel(add_prefix_space=False, use_regex=False)
SPLITTERS = [GPT2, steps.Sequence([steps.Digits(individual_digits=True), GPT2])]
SPLITTERS += [steps.Sequence([steps.Split(Regex(p), "isolated"), BYTES]) for p in by_word.PATTERNS]


def tokenizer_of(splitter, normalizer=None, added="<|end|>"):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer, tokenizer.normalizer = splitter, normalizer
    tokenizer.add_special_tokens([added])
    return tokenizer


@pytest.mark.parametrize("splitter", SPLITTERS)
@settings(max_examples=300)
@given(st.lists(st.lists(st.sampled_from(PARTS), max_size=40).map("".join), max_size=4))
def test_the_library_splits_the_words_as_it_splits_the_whole(splitter, texts):
    numbers = {}

    def encode(some):
        """Gives each of the library's words an id, so that any other cut shows."""
        split = (splitter.pre_tokenize_str(normalizers.NFC().normalize_str(text)) for text in some)
        return [[numbers.setdefault(word, len(numbers)) for word, _ in words] for words in split]

    starts = by_word.word_starts_of(json.loads(tokenizer_of(splitter, normalizers.NFC()).to_str()))
    assert [ids.tolist() for ids in by_word.ByWord(encode, starts)(texts)] == encode(texts)


@pytest.mark.parametrize(
    "tokenizer",
    [
        tokenizer_of(None),
        tokenizer_of(BYTES),
        tokenizer_of(steps.ByteLevel(add_prefix_space=True)),
        tokenizer_of(steps.Sequence([steps.Split(Regex(r"\w+ \w+"), "isolated"), GPT2])),
        tokenizer_of(GPT2, normalizers.Strip()),
        tokenizer_of(GPT2, added="a b"),
        tokenizer_of(GPT2, added=tokenizers.AddedToken("<mask>", rstrip=True)),
    ],
)
def test_a_tokenizer_that_may_join_words_reads_whole_pieces(tokenizer):
    assert not by_word.word_starts_of(json.loads(tokenizer.to_str()))


@pytest.mark.parametrize("special_tokens", [False, True])
def test_a_corpus_gets_the_library_s_ids(tmp_path, monkeypatch, special_tokens):
    monkeypatch.setattr(by_word, "MOST_BYTES", 20_000)  # so that it also forgets
    monkeypatch.setattr("posemb.data.tokenising.BATCH_CHARACTERS", 20_000)
    pages = [path.read_text("utf-8") for path in sorted(ROOT.glob("docs/*/*.md"))]
    texts = [*pages[:5], "<|end|>".join(pages[5:])]
    library = tokenizer_of(GPT2)
    alphabet = steps.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=600, initial_alphabet=alphabet, special_tokens=["<|end|>"], show_progress=False
    )
    library.train_from_iterator(pages[:5], trainer)
    ours = JsonTokenizer(library.to_str().encode()).reading(special_tokens)
    tokens = tokenised(documents_of(*map(str.encode, texts)), ours, Cache(tmp_path))
    library.encode_special_tokens = not special_tokens
    assert ours.word_starts
    assert [ids.tolist() for ids in tokens] == [library.encode(text).ids for text in texts]
    assert tokens.index["exact"].all()
