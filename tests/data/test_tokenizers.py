import fnmatch
import io
import json
import random
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import tokenizers
from etils import epath
from hypothesis import given
from hypothesis import strategies as st

from posemb import UsageError
from posemb.data.objectives import Objective
from posemb.data.tokenizers import pieces, training
from posemb.data.tokenizers.base import ByteTokenizer, Specials
from posemb.data.tokenizers.loading import load_tokenizer, read_stored, stored_files
from tests.data.helpers import documents_of, prepared, save

PROSE = Path(sysconfig.get_path("stdlib"), "heapq.py").read_text(encoding="utf-8")
AWKWARD = [
    "the",
    " heap",
    "  ",
    "\n",
    "\n\n",
    " ",
    "'s",
    "'",
    "12345",
    "é",
    "语言",
    "。",
    "</s>",
    ".",
]
LOSSLESS = {"bytes", "bpe", "unigram", "llama", "fallback.model"}
KINDS = [*sorted(LOSSLESS), "characters", "whitespace", "words", "wordpiece", "t5", "plain.model"]


def sentence_piece(**options):
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.splitlines()),
        model_writer=file,
        model_type="bpe",
        vocab_size=500,
        minloglevel=2,
        num_threads=1,
        **options,
    )
    return file.getvalue()


def like_t5():
    """Its special tokens are in the model's own vocabulary, at the best score."""
    specials = ["<pad>", "</s>", "<unk>", "<extra_id_1>", "<extra_id_0>"]
    words = [("▁", -2.0), ("▁the", -3.0), *((c, -5.0) for c in sorted(set(PROSE + "</>")))]
    made = tokenizers.Tokenizer(tokenizers.models.Unigram([(s, 0.0) for s in specials] + words, 2))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    made.add_special_tokens(specials)
    made.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", None, [("</s>", 1)])
    made.enable_truncation(4)
    return made.to_str()


def like_llama():
    """It puts a space before any text, and splits nothing into words."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), *"▁the"]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "▁"), ("e", "▁")]
    vocabulary = {token: i for i, token in enumerate(tokens + [a + b for a, b in merges])}
    made = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True)
    )
    steps = tokenizers.normalizers
    made.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    made.add_special_tokens(tokens[:3])
    return made.to_str()


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizers")
    source = save(folder / "prose.txt", PROSE)
    by_kind = {
        "bytes": ByteTokenizer(),
        "characters": prepared(source, tokenizer="characters").tokenizer,
    }
    by_kind["whitespace"] = prepared(source, tokenizer="whitespace").tokenizer
    for kind in training.SIZED:
        by_kind[kind] = prepared(source, tokenizer=kind, vocabulary_size=400).tokenizer
    exact = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    for name, content in {
        "t5/tokenizer.json": like_t5().encode("utf-16"),
        "llama/tokenizer.json": like_llama(),
        "plain.model": sentence_piece(),
        "fallback.model": sentence_piece(byte_fallback=True, **exact),
    }.items():
        save(folder / name, content)
        kind = name.partition("/")[0]
        by_kind[kind] = load_tokenizer(str(folder / kind))
    return by_kind


@pytest.mark.parametrize("kind", KINDS)
def test_pieces_give_the_tokens_of_the_whole(made, kind, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE", 150)
    text = PROSE[:4000] + "".join(random.Random(0).choices(AWKWARD, k=3000)) + "7" * 999 + " end"
    assert len(list(made[kind].pieces([text], ""))) > 25
    assert made[kind].encode(text).tolist() == made[kind].encode_whole([text])[0]


def test_text_with_no_end_of_a_word_is_refused_past_the_limit(made, monkeypatch):
    monkeypatch.setattr(pieces, "LONGEST", 50_000)
    with pytest.raises(UsageError, match="no end of a word"):
        made["bpe"].encode("acgt" * 30_000)
    assert len(made["characters"].encode("acgt" * 30_000)) == 120_000


@given(st.text())
def test_lossless_tokenizers_give_any_text_back_and_count_its_bytes(made, text):
    assert {kind for kind in KINDS if made[kind].lossless} == LOSSLESS
    for tokenizer in (made["bytes"], made["bpe"], made["unigram"]):
        ids = tokenizer.encode(text)
        assert tokenizer.decode(ids) == text
        assert tokenizer.byte_counts[ids].sum() == len(text.encode())


@pytest.mark.parametrize("kind", ["t5", "llama", "plain.model", "wordpiece"])
def test_text_that_spells_a_special_token_stays_text(made, kind):
    tokenizer = made[kind]
    ids = tokenizer.encode("the </s><s> <pad> <extra_id_0>")
    own = tokenizer.specials
    assert not {own.start, own.end, *own.sentinels} & set(ids.tolist())
    assert len(ids) > 10


@pytest.mark.parametrize("kind", ["t5", "llama", "plain.model"])
def test_special_tokens_are_read_on_request(made, kind):
    tokenizer = made[kind]
    ids = tokenizer.encode("the heap the</s>", special_tokens=True).tolist()
    assert ids == [*tokenizer.encode("the heap the"), tokenizer.specials.end]


def test_t5s_sentinels_have_names_though_its_model_file_lacks_them(made, tmp_path):
    save(tmp_path / "spiece.model", made["plain.model"].files["tokenizer.model"])
    save(tmp_path / "config.json", '{"model_type": "t5"}')
    tokenizer = load_tokenizer(str(tmp_path))
    assert tokenizer.encode("<extra_id_1>", special_tokens=True).tolist() == [598]
    assert tokenizer.decode([599, 600]) == "<extra_id_0>\ufffd"


@pytest.mark.parametrize("kind", ["bytes", "bpe", "plain.model"])
def test_a_byte_that_is_not_utf_8_is_named(made, kind):
    with pytest.raises(UsageError, match="Character 4 of the text is a byte that is not UTF-8"):
        made[kind].encode(b"caf\xe9".decode(errors="surrogateescape"))


def test_a_checkpoint_brings_its_own_special_tokens(made, tmp_path):
    assert made["t5"].specials == Specials(0, 1, None, (4, 3))
    assert made["llama"].specials == made["plain.model"].specials == Specials(1, 2)
    save(tmp_path / "tokenizer.json", like_llama())
    save(tmp_path / "tokenizer_config.json", json.dumps({"bos_token": {"content": "</s>"}}))
    assert load_tokenizer(str(tmp_path)).specials == Specials(2, 2)

    def objective(name, length, own):
        return Objective(name, "encoder_decoder", length, 0, 0.3, 2, None, 100, own)

    spans = objective("span_corruption", 12, made["t5"].specials)
    example = spans.from_text(np.full(spans.window, 50), np.random.default_rng(0))
    assert [i for i in example.source if i != 50] == [4, 3, 1]
    assert (example.tokens[0], spans.vocabulary) == (0, 100)
    with pytest.raises(UsageError, match="the tokenizer has 2"):
        _ = objective("span_corruption", 64, made["t5"].specials).vocabulary
    following = objective("pairs", 12, Specials())
    assert (following.start, following.end, following.vocabulary) == (100, 101, 103)


@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_tokenizer_is_the_same_one(made, kind, tmp_path):
    for name, content in stored_files(made[kind], kind).items():
        save(tmp_path / name, content)
    again = load_tokenizer(str(tmp_path))
    assert (again.digest, again.specials) == (made[kind].digest, made[kind].specials)
    assert again.encode(PROSE[:500]).tolist() == made[kind].encode(PROSE[:500]).tolist()
    save(tmp_path / "spec.json", (tmp_path / "spec.json").read_text().replace(again.digest, "0"))
    with pytest.raises(UsageError, match="not as it was stored"):
        read_stored(epath.Path(tmp_path))


@pytest.mark.parametrize("kind", ["bytes", *training.TRAINED])
def test_the_library_reads_an_exported_tokenizer(made, kind):
    text, exported = "the heap é\0 语\n", tokenizers.Tokenizer.from_str(made[kind].to_json())
    assert exported.encode(text).ids == made[kind].encode(text).tolist()


def test_a_tokenizer_learns_from_the_training_split_alone(tmp_path):
    for i, word in enumerate(["seen", "test", "valid"]):
        save(tmp_path / f"{i}.txt", f"{word} " * (100 - 30 * i))
    corpus = prepared(tmp_path, tokenizer="words")
    assert corpus.tokenizer.decode(corpus.tokenizer.encode("seen test valid")) == "seen [UNK] [UNK]"


def test_whitespace_has_every_word_of_training_and_one_token_for_each_line(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE", 150)
    monkeypatch.setattr(training, "SAMPLE_BYTES", 0)
    words = [f"w{n}-{n}'s" for n in range(2000)]
    gaps = random.Random(0).choices([*" \t\n\xa0\x1c\x85\u2028\u3000", " \n \n "], k=len(words))
    text = "".join(word + gap for word, gap in zip(words, gaps, strict=True)) + "<unk> \n"
    held_out = save(tmp_path / "valid.tokens", " \n w1-1's new <unk> \n")
    keys = {"tokenizer": "whitespace", "test_documents": 0, "validation_source": held_out}
    corpus = prepared(save(tmp_path / "train.tokens", text), **keys)
    lines = [[*line.split(), "\n"] for line in text.split("\n")[:-1]]
    train, validation = (corpus.splits[name][0] for name in ("train", "validation"))
    assert corpus.tokenizer.decode(train) == " ".join(word for line in lines for word in line)
    assert corpus.tokenizer.decode(validation) == "\n w1-1's <unk> <unk> \n"
    assert corpus.tokenizer.vocabulary_size == len(words) + 2
    assert validation[2] == corpus.tokenizer.unknown


def test_the_sample_is_bounded_spread_and_made_of_whole_words():
    text = b" ".join(b"%07d" % i for i in range(50_000))
    assert "".join(training.sample(documents_of(text), 1 << 20)) == text.decode()
    words = " ".join(training.sample(documents_of(b"xyz " + text), 1 << 16)).split()[1:]
    assert {len(word) for word in words} == {7}
    assert 8000 < len(words) < 8400
    assert int(words[-1]) > 37_000


def test_files_that_are_no_tokenizer_are_refused(tmp_path):
    for name in ("a.json", "a.model"):
        with pytest.raises(UsageError, match="is neither"):
            load_tokenizer(str(save(tmp_path / name, "{}")))
    with pytest.raises(UsageError, match="holds none of"):
        load_tokenizer(str(tmp_path))


def test_the_hub_is_asked_for_that_revision_and_for_no_weights(made, tmp_path, monkeypatch):
    def download(repository, revision, allow_patterns):
        if (repository, revision) != ("someone/model", "v2"):
            raise OSError("404")
        weights = ("model.safetensors", "pytorch_model.bin", "onnx/model.onnx")
        assert not any(fnmatch.filter(weights, pattern) for pattern in allow_patterns)
        return str(save(tmp_path / "tokenizer.json", like_t5()).parent)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert load_tokenizer("hf:someone/model@v2").digest == made["t5"].digest
    with pytest.raises(UsageError, match="Cannot fetch hf:someone/model "):
        load_tokenizer("hf:someone/model")
