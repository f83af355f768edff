import os
import random
import shutil
import threading
import time
import tracemalloc

import numpy as np
import pytest

from posemb import UsageError
from posemb.data import cache, reading, tokenising
from posemb.data.cache import Cache
from posemb.experiment.plan import held_out_data
from tests.data.helpers import documents_of, prepared, save, settings_of
from tests.helpers import write_corpus


def contents(corpus):
    return {name: [bytes(text) for text in split] for name, split in corpus.splits.items()}


def test_builtin_is_real_source_split_by_document():
    splits = prepared("builtin").splits.values()
    names = {split.name(i) for split in splits for i in range(len(split))}
    assert {"argparse.py", "json/decoder.py"} <= names
    assert not [
        n for n in names if n.startswith(("site-packages", "test/", "encodings", "pydoc_data"))
    ]
    assert 7e6 < sum(split.total for split in splits) < 14e6
    assert len({digest for split in splits for digest in split.digests}) == len(names)
    assert all((split.sizes > 16_384).sum() >= 5 for split in splits)


def test_the_split_depends_on_content_alone(corpus, tmp_path):
    for i, path in enumerate(sorted(corpus.iterdir(), reverse=True)):
        save(tmp_path / "moved" / f"sub {i % 2}" / f"é[{i}].TXT", path.read_bytes())
    first, second = prepared(corpus), prepared(tmp_path / "moved")
    assert first.fingerprint == second.fingerprint == prepared(corpus / "*.txt").fingerprint
    assert contents(first) == contents(second)


def test_the_fingerprint_follows_the_text_the_split_and_the_tokenizer(corpus, tmp_path):
    corpora = [
        prepared(corpus),
        prepared(write_corpus(tmp_path / "other", seed=1)),
        prepared(corpus, test_documents=2),
        prepared(corpus, validation_documents=2),
        prepared(corpus, max_tokens=2000),
        prepared(corpus, tokenizer="characters"),
        prepared(corpus, tokenizer="bpe", vocabulary_size=260),
        prepared(corpus, tokenizer="bpe", vocabulary_size=261),
    ]
    assert len({corpus.fingerprint for corpus in corpora}) == len(corpora)


def test_a_chosen_number_of_documents_is_held_out(tmp_path):
    folder = write_corpus(tmp_path / "c", count=24)
    splits = contents(prepared(folder, test_documents=6, validation_documents=2))
    assert [len(split) for split in splits.values()] == [16, 2, 6]
    assert {text for split in splits.values() for text in split} == {
        path.read_bytes() for path in folder.iterdir()
    }
    assert contents(prepared(folder, test_documents=6))["test"] == splits["test"]
    assert len(prepared(folder, test_documents=0).splits["test"]) == 0
    with pytest.raises(UsageError, match="leaves none of the 24"):
        prepared(folder, test_documents=23, validation_documents=1)


def test_one_file_is_cut_by_range_between_characters(tmp_path):
    text = "".join(chr(0x4E00 + i) for i in range(101)) + "\n"
    splits = contents(prepared(save(tmp_path / "one.txt", text)))
    parts = [split[0].decode() for split in splits.values()]
    assert "".join(parts) == text
    assert [len(part) for part in parts] == [81, 10, 11]


@pytest.mark.parametrize("tokenizer", ["bytes", "bpe"])
def test_max_tokens_stops_reading_and_holds_out_the_same_for_every_tokenizer(tmp_path, tokenizer):
    folder = write_corpus(tmp_path / "c", count=9)
    save(folder / "never read.txt", b"\xff")
    corpus = prepared(folder, tokenizer=tokenizer, max_tokens=700)
    assert corpus.splits["train"].total == 700
    (test,) = corpus.splits["test"]
    assert [corpus.tokenizer.decode(test).encode()] == contents(prepared(folder, max_tokens=700))[
        "test"
    ]


def test_a_second_run_reads_nothing_unless_a_file_changed(corpus, tmp_path, monkeypatch):
    folder = shutil.copytree(corpus, tmp_path / "c")
    first = prepared(folder, tokenizer="wordpiece")
    monkeypatch.setattr(tokenising, "_write", None)
    moved = prepared(corpus, tokenizer="wordpiece")  # tokens are kept by content
    with monkeypatch.context() as patch:
        patch.setattr(reading, "_write", None)
        assert prepared(folder, tokenizer="wordpiece").fingerprint == first.fingerprint
    assert moved.fingerprint == first.fingerprint
    before = prepared(folder).fingerprint
    save(folder / "0.txt", (folder / "0.txt").read_bytes().replace(b"cat", b"bat"))
    assert prepared(folder).fingerprint != before


def test_a_cache_that_was_cut_short_is_rebuilt(corpus, tmp_path, monkeypatch):
    options = {"tokenizer": "bpe", "cache_dir": tmp_path}
    with monkeypatch.context() as patch:
        patch.setattr(tokenising, "_batches", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            prepared(corpus, **options)
    assert not [path for path in tmp_path.glob("tokens-*") if path.is_dir()]
    whole = contents(prepared(corpus, **options))
    for path in tmp_path.glob("*/t*.bin"):
        path.write_bytes(path.read_bytes()[:100])
        save(path.parent.with_suffix(".partial") / "left", "by a killed process")
    assert contents(prepared(corpus, **options)) == whole


@pytest.mark.parametrize("always_checked", [0, cache.ALWAYS_CHECKED], ids=["large", "small"])
def test_a_damaged_file_of_the_same_size_is_rebuilt(corpus, tmp_path, monkeypatch, always_checked):
    monkeypatch.setattr(cache, "ALWAYS_CHECKED", always_checked)
    options = {"tokenizer": "characters", "cache_dir": tmp_path}

    def scored():
        loaded = prepared(corpus, **options)
        test = held_out_data(settings_of(corpus, **options), loaded, "test")
        return loaded.fingerprint, contents(loaded), [bytes(text) for text in test]

    expected = scored()
    files = [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size]
    assert {"text.bin", "index.bin", "tokens.bin", "places.bin"} <= {path.name for path in files}
    for path in (path for path in files if path.suffix != ".lock"):
        for place in (0, path.stat().st_size // 2):
            content, before = bytearray(path.read_bytes()), path.stat()
            content[place] ^= 1
            time.sleep(0.01)  # a tick of the file system's clock
            path.write_bytes(content)
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
            assert scored() == expected, path


def test_a_large_entry_is_read_through_only_once_after_it_is_copied(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "ALWAYS_CHECKED", 0)
    Cache(tmp_path / "first").entry("x", lambda folder: (folder / "a").write_text("whole"))
    copied = Cache(shutil.copytree(tmp_path / "first", tmp_path / "second"))
    assert copied.find("x")
    monkeypatch.setattr(cache, "zlib", None)
    assert copied.find("x")


def test_runs_that_start_together_build_an_entry_once(tmp_path):
    built, contents = [], []

    def build(folder):
        built.append(folder)
        time.sleep(0.2)
        (folder / "a").write_text("whole")

    def use():
        contents.append((Cache(tmp_path).entry("x", build) / "a").read_text())

    threads = [threading.Thread(target=use) for _ in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert (len(built), contents) == (1, ["whole"] * 4)


def test_too_little_room_is_refused_first(corpus, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(UsageError, match=r"GiB free. Set data\.cache_dir"):
        prepared(corpus, cache_dir=tmp_path)


def test_memory_does_not_grow_with_a_single_line(tmp_path, monkeypatch):
    # With several threads, the peak depends on whether their blocks happen to be held at once.
    monkeypatch.setattr("posemb.data.overlap.THREADS", 1)
    peaks = []
    for size in (4, 16):
        path = save(tmp_path / f"{size}.txt", random.Random(0).randbytes(size << 19).hex())
        tracemalloc.start()
        prepared(path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + (2 << 20)


@pytest.mark.parametrize(
    ("source", "data", "message"),
    [
        ("builtin", {"tokenizer": "pbe"}, "cannot be 'pbe'"),
        ("builtin", {"vocabulary_size": 300}, "only for"),
        ("builtin", {"tokenizer": "bpe", "vocabulary_size": 256}, "from 257"),
        ("builtin", {"split": "train"}, "does nothing without"),
        ("builtin", {"encoding": "cp1252"}, "does nothing without"),
        ("builtin", {"cache_dir": "gs://bucket/cache"}, "must be a local folder"),
        ("builtin", {"max_tokens": 0}, "data.max_tokens"),
        ("builtin", {"objective": "prefix_lm", "packing": "documents"}, "does nothing for"),
        ("a.txt", {"encoding": "zlib"}, "cannot be 'zlib'"),
        ("a.tsv", {"max_tokens": 5}, "does nothing for pairs"),
        ("a.tsv", {"rows": "lines"}, "data.rows"),
        ("a.tsv", {"split_by": "hash"}, "data.split_by"),
        ("task:copy", {"overlap": "score"}, "data.overlap"),
        ("https://example.invalid/a.txt", {}, "Download it first"),
        ("task:copy", {"tokenizer": "bpe"}, "written in bytes"),
    ],
)
def test_keys_that_cannot_work_are_refused_without_touching_a_corpus(source, data, message):
    with pytest.raises(UsageError, match=message):
        settings_of(source, **data)


def test_documents_laid_end_to_end():
    documents = documents_of(b"abc", b"de", b"fghi").take([2, 0])
    assert [bytes(part) for part in documents.stretches(2, 4)] == [b"hi", b"ab"]
    assert documents.holding(np.arange(9)).tolist() == [1, 1, 1, -1, -1, 0, 0, 0, 0]
