"""Records that are the lines of a text are read as that text."""

import json

import pytest

from posemb import UsageError
from posemb.evaluation.windows import Text
from tests.data.helpers import parquet_of, prepared, read, save, texts

ARTICLES = "".join(f"\n = Title {n} = \n\n One of {n} . \n The same . \n" for n in range(300))


def table(folder, rows, name="rows.parquet"):
    records = [{"text": row} for row in rows]
    is_parquet = name.endswith(".parquet")
    content = parquet_of(records) if is_parquet else "\n".join(map(json.dumps, records))
    return save(folder / name, content)


@pytest.mark.parametrize("name", ["rows.parquet", "rows.jsonl"])
def test_lines_with_their_endings_and_blank_rows_are_joined_unasked(tmp_path, name):
    rows = ["" if line == "\n" else line for line in ARTICLES.splitlines(keepends=True)]
    path = table(tmp_path, rows, name)
    assert texts(path) == [ARTICLES]
    assert prepared(path).fingerprint == prepared(save(tmp_path / "a.txt", ARTICLES)).fingerprint
    assert sorted(texts(path, rows="documents")) == sorted(set(rows) - {""})


def test_other_lines_are_joined_on_request_and_the_refusal_says_how(tmp_path, capsys):
    path = table(tmp_path, ARTICLES.splitlines(), "rows.jsonl")
    with pytest.raises(UsageError, match=r"data\.rows"):
        Text(read(path), 256, "test", "eval.lengths")
    assert "data.rows" in capsys.readouterr().err
    assert texts(path, rows="lines") == [ARTICLES]


@pytest.mark.parametrize("rows", [["a\n", "b\n", "c\n"], ["a\n", "", "b\nc\n"], ["a", "", "b"]])
def test_documents_are_not_taken_for_lines(tmp_path, rows):
    assert len(texts(table(tmp_path, rows))) == len(set(rows) - {""})


def test_each_file_of_lines_is_one_document(tmp_path):
    for name in "ab":
        table(tmp_path, [name, name], f"{name}.parquet")
    assert sorted(texts(tmp_path, rows="lines")) == ["a\na\n", "b\nb\n"]


def test_plain_text_has_no_rows(corpus):
    with pytest.raises(UsageError, match=r"data\.rows"):
        prepared(corpus, rows="lines")
