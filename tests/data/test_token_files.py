import io
import math
import shutil

import numpy as np
import pytest

import posemb
from posemb.data import overlap, token_files
from posemb.data.cache import Cache
from posemb.data.documents import Chain
from posemb.errors import UsageError
from posemb.experiment.plan import held_out_data, other_data
from posemb.runs.corpus import prepare_corpus, read_trained, write_record
from tests.data.helpers import bytes_and_end, ids_of, noise, prepared, save, settings_of
from tests.helpers import TINY

TEXTS = [noise(n, 600 + 20 * n) + "é\n" for n in range(12)]
IDS = ids_of(*TEXTS)


@pytest.fixture
def tokenizer(tmp_path):
    return bytes_and_end(tmp_path)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def llm_c(ids, count=None):
    header = np.zeros(256, "<i4")
    header[:3] = 20240520, 1, count or len(ids)
    return header.tobytes() + ids.tobytes()


def spelled(documents):
    return sorted(bytes(ids[ids != 256].astype("u1")).decode(errors="ignore") for ids in documents)


def test_every_layout_gives_the_same_documents_and_copies_no_ids(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(token_files, "BLOCK", 500)  # so that documents straddle blocks
    save(tmp_path / "shards" / "0.bin", ids_of(*TEXTS[:5]).tobytes())
    save(tmp_path / "shards" / "1.npy", npy(ids_of(*TEXTS[5:], TEXTS[0], "").astype("i4")))
    layouts = [
        (save(tmp_path / "a.bin", IDS.tobytes()), None),
        (save(tmp_path / "wide.BIN", IDS.astype("u4").tobytes()), "uint32"),
        (save(tmp_path / "a.npy", npy(IDS.astype(">i8"))), None),
        (save(tmp_path / "headless.npy", IDS.tobytes()), None),
        (save(tmp_path / "llm_c.bin", llm_c(IDS)), None),
        (tmp_path / "shards", None),
    ]
    keys = {"tokenizer": tokenizer, "cache_dir": tmp_path / "cache"}
    corpora = [prepared(source, token_type=kind, **keys) for source, kind in layouts]
    assert len({corpus.fingerprint for corpus in corpora}) == 1
    for corpus in corpora:
        documents = [ids for split in corpus.splits.values() for ids in split]
        assert spelled(documents) == sorted(TEXTS)
        assert all(ids[-1] == 256 for ids in documents)
    assert corpora[0].splits["train"].stream.base.filename == str(tmp_path / "a.bin")
    assert not any(IDS[:99].tobytes() in p.read_bytes() for p in tmp_path.glob("cache/*/*"))


@pytest.mark.parametrize(
    ("name", "content", "keys", "message"),
    [
        ("a.bin", IDS.astype("u4").tobytes(), {}, "every second id.*data.token_type"),
        ("a.bin", IDS.astype("i8").tobytes(), {"token_type": "uint32"}, "every second id"),
        ("a.bin", IDS.tobytes(), {"token_type": "uint32"}, "read as uint32.*data.token_type"),
        ("a.bin", IDS.byteswap().tobytes(), {}, "Token 1 of"),
        ("a.bin", np.append(IDS, np.uint16(257)).tobytes(), {}, f"Token {len(IDS) + 1:,} .* 257"),
        ("a.bin", IDS.tobytes()[:-1], {}, "no whole number of uint16"),
        ("a.bin", llm_c(IDS, len(IDS) + 1), {}, "promises"),
        ("a.bin", b"It was the best of times. " * 100, {}, "holds text"),
        ("a.bin", b"", {}, "is empty"),
        ("a.bin", ids_of("", "", "", "").tobytes(), {}, "only end tokens"),
        ("a.bin.gz", IDS.tobytes(), {}, "uncompressed"),
        ("a.npy", npy(np.append(IDS, -100)), {}, "id -100"),
        ("a.npy", npy(IDS.astype("f4")), {}, "float32"),
        ("a.npy", npy(IDS.reshape(2, -1)), {}, "one row"),
        ("a.npy", npy(IDS.astype(object)), {}, "not a whole array"),
        ("a.npy", npy(IDS)[:-8], {}, "not a whole array"),
        ("a.npy", npy(IDS), {"token_type": "int64"}, "Unset data.token_type"),
        ("a.bin", IDS.tobytes(), {"tokenizer": "bytes"}, "data.tokenizer"),
        ("a.bin", IDS.tobytes(), {"tokenizer": "bpe"}, "data.tokenizer"),
        ("a.txt", b"text", {"token_type": "uint16"}, "data.token_type does nothing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, tokenizer, name, content, keys, message):
    with pytest.raises(UsageError, match=message):
        prepared(save(tmp_path / name, content), **{"tokenizer": tokenizer} | keys)


def test_a_folder_of_ids_and_text_is_refused(tmp_path, tokenizer):
    save(tmp_path / "train.bin", IDS.tobytes())
    with pytest.raises(UsageError, match=r"holds token ids.*and other files"):
        prepared(tmp_path, tokenizer=tokenizer)


def test_ids_with_no_end_token_are_cut_by_range_and_max_tokens_takes_the_first(tmp_path, tokenizer):
    ids = np.random.default_rng(0).integers(
        128, 192, 4000, np.uint16
    )  # none could start a character
    source = save(tmp_path / "a.bin", ids.tobytes())
    whole = prepared(source, tokenizer=tokenizer).splits
    assert [split[0].tolist() for split in whole.values()] == [
        part.tolist() for part in np.split(ids, [3200, 3600])
    ]
    capped = prepared(source, tokenizer=tokenizer, max_tokens=1000).splits
    assert capped["train"][0].tolist() == ids[:1000].tolist()
    assert capped["test"][0].tolist() == ids[1800:2000].tolist()


def test_a_chain_reads_as_the_joined_arrays():
    whole = np.arange(30)
    chain = Chain([whole[:7].astype("u2"), Chain([whole[7:7], whole[7:19]]), whole[19:]])
    for start in range(30):
        for stop in range(start, 33):
            assert chain[start:stop].tolist() == whole[start:stop].tolist()
    assert chain[whole[::-1].reshape(5, 6)].tolist() == whole[::-1].reshape(5, 6).tolist()
    assert (chain[8], chain[:2].tolist()) == (8, [0, 1])
    assert chain[9:].tolist() == list(range(9, 19))


def in_form(folder, name, form, texts):
    if form == "ids":
        return save(folder / f"{name}.bin", ids_of(*texts).tobytes())
    for number, text in enumerate(texts):
        save(folder / name / f"{number}.txt", text)
    return folder / name


@pytest.mark.parametrize(("trained", "scored"), [("ids", "ids"), ("ids", "text"), ("text", "ids")])
def test_no_passage_of_64_trained_tokens_is_scored(
    tmp_path, tokenizer, monkeypatch, trained, scored
):
    monkeypatch.setattr(overlap, "BLOCK", 1000)
    own = [noise(100 + n, 400).upper() + "#" * n for n in range(len(TEXTS))]
    mixed = "".join(text[n : n + 64] + own[n] for n, text in enumerate(TEXTS)) + "\n"
    settings = settings_of(
        in_form(tmp_path, "train", trained, TEXTS),
        eval_source=in_form(tmp_path, "other", scored, [mixed, TEXTS[3]]),
        validation_source=in_form(tmp_path, "valid", scored, [noise(99, 500)]),
        test_documents=0,
        tokenizer=tokenizer,
    )
    corpus = prepare_corpus(settings)
    kept = other_data(settings, corpus.tokenizer, corpus.trained_digests)
    for ids, whole in zip(kept, own, strict=True):
        assert spelled([ids])[0].strip() in whole
        assert len(ids) >= len(whole) - 2 * 16


def test_trained_ids_are_still_known_once_their_file_is_gone(tmp_path, tokenizer):
    source = save(tmp_path / "a.bin", IDS.tobytes())
    settings = settings_of(source, tokenizer=tokenizer, cache_dir=tmp_path / "cache")
    corpus = prepare_corpus(settings)
    write_record(tmp_path / "run", settings, corpus)
    trained, cache = read_trained(tmp_path / "run"), Cache(tmp_path / "cache")
    assert trained.in_full(cache).content.fingerprint == corpus.splits["train"].fingerprint
    text = save(tmp_path / "other.txt", spelled(corpus.splits["train"])[0] + noise(99, 2000))
    source.unlink()
    with pytest.raises(UsageError, match=r"was trained on.*not in the cache"):
        other_data(settings.replace(data={"eval_source": str(text)}), corpus.tokenizer, trained)


def test_held_out_ids_are_scored_as_their_text_would_be(tmp_path, tokenizer):
    for number in range(2):
        save(tmp_path / "shards" / f"{number}.bin", ids_of(*TEXTS[number::2]).tobytes())
    settings = settings_of(tmp_path / "shards", tokenizer=tokenizer)
    test = spelled(held_out_data(settings, prepare_corpus(settings), "test"))
    config = TINY | {"data.source": str(tmp_path / "shards"), "data.tokenizer": tokenizer}
    config |= {"eval.protocols": "nonoverlapping", "eval.targets": 0, "eval.lengths": 8}
    config |= {"eval.controls": None, "eval.position_windows": 0, "train.steps": 2}
    (on_ids,) = posemb.train(config, tmp_path / "run")
    text = in_form(tmp_path, "test", "text", test)
    (on_text,) = posemb.evaluate(tmp_path / "run", {"data.eval_source": str(text)})
    assert on_ids["loss"] == pytest.approx(on_text["loss"], rel=1e-5)
    assert on_ids["bits_per_byte"] == pytest.approx(on_ids["loss"] / math.log(2), rel=1e-5)
    moved = shutil.move(tmp_path / "shards", tmp_path / "moved")
    (again,) = posemb.evaluate(tmp_path / "run", {"data.source": str(moved)})
    assert (again["targets"], again["loss"]) == (on_ids["targets"], on_ids["loss"])
