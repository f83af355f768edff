import bz2
import codecs
import gzip
import json
import lzma
import os
import random

import pytest
import zstandard
from etils import epath
from hypothesis import example, given
from hypothesis import strategies as st

from posemb import UsageError
from posemb.config.load import read_config
from posemb.data import records
from posemb.data.files import find_files
from posemb.data.gutenberg import without_boilerplate
from posemb.system import text
from tests.data.helpers import parquet_of, prepared, read, save, texts

TEXT = "première ligne\n\nsecond \u2028line\n"
ROWS = [{"id": 1, "text": "short"}, {"id": 2, "text": TEXT.replace("\n", "\r\n")}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
NOISE = random.Random(0).randbytes(200_000)


def with_long_window(content):
    parameters = zstandard.ZstdCompressionParameters(window_log=31)
    stream = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    return stream.compress(content) + stream.flush()


SAVED = {
    "clean": ("", str.encode),
    "mark": ("", lambda t: codecs.BOM_UTF8 + t.encode()),
    "crlf": ("", lambda t: t.replace("\n", "\r\n").encode()),
    "cr": ("", lambda t: t.replace("\n", "\r").encode()),
    "utf-16": ("", lambda t: t.encode("utf-16")),
    "utf-16-be": ("", lambda t: codecs.BOM_UTF16_BE + t.encode("utf-16-be")),
    "utf-32": ("", lambda t: t.encode("utf-32")),
    "no final newline": ("", lambda t: t[:-1].encode()),
    "gzip": (".GZ", lambda t: gzip.compress(t[:9].encode()) + gzip.compress(t[9:].encode())),
    "bzip2": (".bz2", lambda t: bz2.compress(t[:9].encode()) + bz2.compress(t[9:].encode())),
    "xz": (".xz", lambda t: lzma.compress(t[:9].encode()) + lzma.compress(t[9:].encode())),
    "zstd": (".zst", lambda t: b"".join(zstandard.compress(p.encode()) for p in (t[:9], t[9:]))),
    "zstd --long": (".zst", lambda t: with_long_window(t.encode())),
}


@pytest.mark.parametrize("block", [5, text.BLOCK])
@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them(tmp_path, monkeypatch, form, block):
    monkeypatch.setattr(text, "BLOCK", block)
    suffix, write = SAVED[form]
    save(tmp_path / "mes données" / ".DS_Store", b"\0\1")
    save(tmp_path / "mes données" / f"é [1].TXT{suffix}", write(TEXT))
    assert texts(tmp_path / "mes données") == [TEXT]
    spaced = "\n" + LINES.replace("\n", "\n \n", 1)
    assert texts(save(tmp_path / f"a.JSONL{suffix}", write(spaced))) == [TEXT, "short\n"]
    array = "\n" + json.dumps(ROWS, indent=2, ensure_ascii=False) + "\n"
    assert texts(save(tmp_path / f"a.json{suffix}", write(array))) == [TEXT, "short\n"]


@pytest.mark.parametrize("form", [form for form in SAVED if not SAVED[form][0]])
def test_configs_as_people_save_them(tmp_path, form):
    from posemb.config.load import checked

    for name, content in (
        ("é a.YAML", "train:\n\n  learning_rate: 1e-3\n"),
        ("a.Json", '{"train":\n\n {"learning_rate": 1e-3}}\n'),
    ):
        config = read_config(save(tmp_path / name, SAVED[form][1](content)))
        assert checked(config) == {"train.learning_rate": 0.001}


def test_parquet_csv_other_keys_and_other_encodings(tmp_path):
    assert texts(save(tmp_path / "a.PARQUET", parquet_of(ROWS))) == [TEXT, "short\n"]
    table = f'id,body\n1,short\n2,"{TEXT}"\n'
    assert texts(save(tmp_path / "a.csv", table), text_key="body") == [TEXT, "short\n"]
    assert texts(save(tmp_path / "a.txt", "café €\n".encode("cp1252")), encoding="cp1252") == [
        "café €\n"
    ]


def test_a_run_or_a_cache_kept_among_the_text_is_not_part_of_it(run, tmp_path):
    save(tmp_path / "a.txt", "some text")
    assert texts(tmp_path / "**" / "*.txt") == ["some text\n"]
    first, second = (prepared(tmp_path, cache_dir=tmp_path / "cache") for _ in range(2))
    assert first.trained_digests.entry == second.trained_digests.entry


def test_what_is_left_out_is_said(tmp_path, capsys):
    files = {"a": b"text", "copy": b"text\r\n", "blank": b" \n", ".DS_Store": b"\0\1"}
    for name, content in files.items():
        save(tmp_path / name, content)
    assert texts(tmp_path) == ["text\n"]
    said = capsys.readouterr().err
    assert all(f"1 {kind} file" in said for kind in ("hidden", "empty", "duplicate"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"fine\ncaf\xe9", r"a\.txt, line 2, is not utf-8 text.*data\.encoding"),
        ("a.txt", b"line\n" * 300_000 + b"\xff", "line 300001, is not utf-8"),
        ("a.txt", TEXT[:5].encode("utf-16-le"), "line 1, has a NUL byte"),
        ("a.txt", b"", "holds no text"),
        ("a.txt.gz", gzip.compress(TEXT.encode())[:-9], r"not a whole \.gz"),
        ("a.txt.zst", zstandard.compress(TEXT.encode())[:-3], r"not a whole \.zst"),
        ("a.txt.zst", TEXT, r"not a whole \.zst"),
        ("a.jsonl", LINES + '\n{"text": "cut', "line 4, is not valid JSON"),
        ("a.jsonl", LINES + '["text"]', "line 3, is not a JSON object"),
        ("a.json", '[{"text": "a"}, "b"]', "record 2, is not a JSON object"),
        ("a.json", '[\n{"text": "a"},\n{"text": "cut', "line 3, is not valid JSON"),
        ("a.json", '{\n"data": []\n}', "line 1, is not valid JSON.*one array of them"),
        ("a.txt.bz2", bz2.compress(TEXT.encode())[:-3], r"not a whole \.bz2"),
        ("a.txt.bz2", bz2.compress(b"a") + b"?" + bz2.compress(NOISE)[1:], r"not a whole \.bz2"),
        ("a.txt.xz", lzma.compress(TEXT.encode())[:-3], r"not a whole \.xz"),
        ("a.txt.xz", TEXT, r"not a whole \.xz"),
        ("a.zip", b"PK\3\4\24\0", r"an archive.*extract its text"),
        ("a.jsonl", LINES + '{"body": "a"}', r"line 3, has no text.*\['body'\].*data\.text_key"),
        ("a.jsonl", '{"text": 1}', "line 1, has no text"),
        ("a.parquet", parquet_of([{"body": "a"}]), r"row 1, has no text.*\['body'\]"),
        ("a.parquet", parquet_of(ROWS)[:-5], "not a readable Parquet"),
        (
            "damaged.parquet",
            parquet_of(ROWS, write_page_checksum=True).replace(b"short", b"shirt"),
            "not a readable Parquet.*checksum",
        ),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_unusable_files_are_named(tmp_path, name, content, message):
    with pytest.raises(UsageError, match=message):
        texts(save(tmp_path / name, content))


def test_a_record_past_the_limit_is_refused_and_plain_text_has_none(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "BLOCK", 16)
    monkeypatch.setattr(text, "LONGEST_LINE", 100)
    line = json.dumps({"text": "a" * 200}) + "\n"
    with pytest.raises(UsageError, match="line 3, is over 100 characters"):
        texts(save(tmp_path / "a.jsonl", LINES + line))
    assert texts(save(tmp_path / "a.txt", line)) == [line]
    monkeypatch.setattr(records, "LONGEST_ARRAY", 100)
    with pytest.raises(UsageError, match=r"array of over 100 characters.*JSON Lines"):
        texts(save(tmp_path / "a.json", f"[{line}]"))


NAMES = st.text("ab[]*?! -é\\", min_size=1, max_size=5)


@given(folder=NAMES, name=NAMES)
@example(folder="[a]", name="[b]")
def test_what_exists_of_a_path_is_never_a_pattern(tmp_path_factory, folder, name):
    root = tmp_path_factory.mktemp("paths")
    save(root / "a" / "b.md", "a decoy, which [a] and * would match")
    save(root / "a" / "b.txt", "another")
    path = save(root / folder / "in" / f"{name}.txt", "text")
    save(root / "b" / "in" / "b.txt" if folder != "b" else path, "text")
    for source in (path, path.parent, path.parent / "*.txt", root / folder / "**" / "i?" / "*.txt"):
        assert [file.path for file in find_files(str(source), "")[0]] == [str(path)]


def test_a_working_directory_with_brackets(tmp_path, monkeypatch):
    save(tmp_path / "lr3" / "books" / "a.txt", "another corpus")
    save(tmp_path / "lr[3e-3]" / "books" / "a.txt", "text")
    config = save(tmp_path / "lr[3e-3]" / "a.py:b" / "[c].json", '{"seed": 1}')
    monkeypatch.chdir(tmp_path / "lr[3e-3]")
    assert texts("books/*.txt", cache_dir="cache[1]") == ["text\n"]
    assert read_config(config) == {"seed": 1}


def test_a_name_that_is_not_utf_8_is_spelled_out(tmp_path):
    try:
        save(tmp_path / os.fsdecode(b"caf\xe9.txt"), "text")
    except OSError:
        pytest.skip("This file system allows no such name.")
    assert read(tmp_path).name(0) == f"{tmp_path}/caf\\xe9.txt"


def test_an_object_store(tmp_path, monkeypatch):
    """The store is a stand-in, in memory."""
    from fsspec.implementations.memory import MemoryFileSystem

    class Store(MemoryFileSystem):
        protocol, store, pseudo_dirs = "s3", {}, [""]

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(str(path).removeprefix("s3://"))

        def glob(self, path):
            return [match.lstrip("/") for match in super().glob(path)]

    store = Store()
    monkeypatch.setattr(epath.gpath, "_is_tf_installed", lambda: False)
    monkeypatch.setattr(epath.backend.fsspec_backend, "_get_filesystem", lambda name: store)
    store.pipe("s3://bucket/c/a.json.gz", gzip.compress(LINES.encode()))
    store.pipe("s3://bucket/c/deep/b.parquet", parquet_of([{"text": "b"}]))
    assert texts("s3://bucket/c") == [TEXT, "short\n", "b\n"]
    assert texts("s3://bucket/c/*/*.parquet") == ["b\n"]
    store.pipe("s3://bucket/c/deep/b.parquet", parquet_of([{"text": "c"}]))
    assert texts("s3://bucket/c/deep/b.parquet") == ["c\n"]
    store.pipe("s3://bucket/e[1]/a.txt", b"meant")
    store.pipe("s3://bucket/e1/a.txt", b"another")
    for source in ("e[1]", "e[1]/a.txt", "e[1]/*.txt"):
        assert texts(f"s3://bucket/{source}") == ["meant\n"]
    with pytest.raises(UsageError, match="no corpus at s3://bucket/d"):
        texts("s3://bucket/d")


def book(body, marker="*** {} OF THIS PROJECT GUTENBERG EBOOK A TITLE,\nBY SOMEONE ***"):
    return (
        f"The Project Gutenberg EBook of A Title\n\n{marker.format('START')}\n\n\n{body}"
        f"End of the Project Gutenberg EBook of A Title\n\n{marker.format('END')}\n\n"
        + "Small print. " * 1400
        + "subscribe to our email newsletter to hear about new eBooks.\n"
    )


@given(st.integers(1, 50_000), st.integers(0, 3000))
def test_gutenberg_boilerplate_goes_wherever_the_blocks_fall(size, words):
    body, other = "Call me. * * *\n" + "word " * words + "\n", "Other text. " * 4000
    for whole, kept, books in [
        (book(body), body, 1),
        (book(body, "***{} OF THE PROJECT GUTENBERG EBOOK A***"), body, 1),
        (book(body) + book("Second.\n"), body + "Second.\n", 2),
        (book(body) + other, body + other, 1),
        (other + book(body), other + book(body), 0),
    ]:
        stripped, step = [], max(size, 50)
        blocks = (whole[i : i + step] for i in range(0, len(whole), step))
        assert "".join(without_boilerplate(blocks, lambda: stripped.append(1))) == kept  # noqa: B023
        assert len(stripped) == books


def test_removing_it_is_said(tmp_path, capsys):
    assert texts(save(tmp_path / "a.txt", book("Text.\n").replace("\n", "\r\n"))) == ["Text.\n"]
    assert "header and licence from 1 book" in capsys.readouterr().err
