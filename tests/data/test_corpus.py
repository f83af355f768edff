import codecs
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from posemb import UsageError
from posemb.data.batches import TrainingBatches
from posemb.data.corpus import Corpus, load_corpus
from posemb.data.objectives import Objective
from posemb.data.sources import Document, read_documents
from posemb.data.tokenizer import ByteTokenizer
from tests.helpers import write_corpus

TEXT = "première ligne\n\nsecond line\n"


def test_builtin_is_real_source_split_by_document_and_length():
    splits = load_corpus("builtin").splits
    documents = [document for split in splits.values() for document in split]
    names = {document.name for document in documents}
    assert {"argparse.py", "json/decoder.py"} <= names
    assert not [
        n for n in names if n.startswith(("site-packages", "test/", "encodings", "pydoc_data"))
    ]
    assert 7e6 < sum(len(document.text) for document in documents) < 14e6
    assert len({document.digest for document in documents}) == len(documents)
    longest = sorted(len(document.text) for document in documents)[-3:]
    assert sorted(len(split[0].text) for split in splits.values()) == longest


def test_the_split_depends_on_content_alone(corpus, tmp_path):
    for i, path in enumerate(sorted(corpus.iterdir(), reverse=True)):
        (tmp_path / f"sub {i % 2}").mkdir(exist_ok=True)
        shutil.copy(path, tmp_path / f"sub {i % 2}" / f"é[{i}].TXT")
    first, second = load_corpus(str(corpus)), load_corpus(str(tmp_path))
    assert first.fingerprint == second.fingerprint == load_corpus(str(corpus / "*.txt")).fingerprint
    for name, split in first.splits.items():
        assert [d.text for d in split] == [d.text for d in second.splits[name]]
    assert (
        load_corpus(str(write_corpus(tmp_path / "other", seed=1))).fingerprint != first.fingerprint
    )


def test_one_file_is_cut_by_range_between_characters(tmp_path):
    text = "".join(chr(0x4E00 + i) for i in range(101))
    (tmp_path / "one.txt").write_bytes(text.encode())
    parts = [
        split[0].text.decode() for split in load_corpus(str(tmp_path / "one.txt")).splits.values()
    ]
    assert "".join(parts) == text
    assert [len(part) for part in parts] == [80, 10, 11]


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.encode("utf-16"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.encode("utf-32"),
    ],
)
def test_files_as_people_save_them(tmp_path, saved):
    (tmp_path / "a.txt").write_bytes(saved)
    assert [document.text for document in read_documents(str(tmp_path))] == [TEXT.encode()]


def test_a_run_kept_among_the_text_is_not_part_of_it(run, tmp_path):
    (tmp_path / "a.txt").write_text("text")
    assert [document.text for document in read_documents(str(tmp_path / "**" / "*.txt"))] == [
        b"text"
    ]


def test_what_is_left_out_is_said(tmp_path, capsys):
    for name, content in {
        "a": b"text",
        "copy": b"text",
        "blank": b" \n",
        ".DS_Store": b"\0\1",
    }.items():
        (tmp_path / name).write_bytes(content)
    assert len(read_documents(str(tmp_path))) == 1
    said = capsys.readouterr().err
    assert all(f"1 {kind} file" in said for kind in ("hidden", "empty", "duplicate"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"fine\ncaf\xe9", r"a\.txt, line 2, is not utf-8 text"),
        ("a.txt", TEXT[:5].encode("utf-16-le"), "NUL byte"),
        ("a.txt", b"", "holds no text"),
    ],
)
def test_unusable_files_are_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read_documents(str(tmp_path))


@given(st.text())
def test_bytes_round_trip(text):
    assert ByteTokenizer().decode(ByteTokenizer().encode(text)) == text


def test_batches_are_a_pure_function_of_seed_and_step_and_cover_each_epoch():
    def batches(seed):
        return TrainingBatches(
            Corpus("", [], {"train": [Document("", bytes(range(41)))]}),
            Objective("causal_lm", "decoder", 4),
            2,
            seed,
        )

    forward = [batch.tokens for batch in map(batches(0), range(15))]
    np.testing.assert_array_equal(
        forward[::-1], [b.tokens for b in map(batches(0), range(14, -1, -1))]
    )
    epochs = np.reshape(forward, (3, 40))
    assert all(sorted(epoch) == list(range(40)) for epoch in epochs)
    assert not np.array_equal(epochs[0], epochs[1])
    assert not np.array_equal(forward[0], batches(1)(0).tokens)
    np.testing.assert_array_equal(batches(0)(7).targets, forward[7] + 1)
