"""What Python's csv module writes, as pandas and spreadsheets do, is read back as it was."""

import csv
import io

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from posemb.data import reading
from posemb.data.files import File
from posemb.data.records import Fields, read_records
from posemb.system import console
from tests.data.helpers import save, texts

CELL = st.text('a1 ,;"\t\né', max_size=6)
ROWS = st.lists(st.tuples(CELL.filter(str.strip), CELL | st.integers(0, 9)), min_size=1, max_size=4)


def written(rows, separator, **options):
    file = io.StringIO()
    csv.writer(file, delimiter=separator, **options).writerows(rows)
    return file.getvalue()


@pytest.mark.parametrize(("name", "separator"), [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t")])
@pytest.mark.parametrize("width", [1, 2])
@given(rows=ROWS, quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]))
@example(rows=[("a\n\na", ""), ('"', "\t")], quoting=csv.QUOTE_MINIMAL)
@example(rows=[("a", 1)], quoting=csv.QUOTE_NONNUMERIC)
def test_a_record_stays_one_record(tmp_path_factory, name, separator, width, rows, quoting):
    separator = "," if width == 1 and name == "a.csv" else separator  # no line would show another
    table = [row[:width] for row in [("text", "id"), *rows]]
    path = save(
        tmp_path_factory.mktemp("tables") / name, written(table, separator, quoting=quoting)
    )
    records = read_records(File.at(str(path)), Fields(), lambda count: None, lambda note: None)
    assert [text for _, (text,) in records] == [text for text, _ in rows]


def test_a_cell_of_several_lines_far_down_the_file(tmp_path):
    cells = [*(f"row {n}" for n in range(1500)), "first\nsecond"]
    path = save(tmp_path / "a.tsv", written([["text"], *([cell] for cell in cells)], "\t"))
    assert sorted(texts(path, text_key="text")) == sorted(f"{cell}\n" for cell in cells)


def test_speech_over_several_lines_stays_text_and_each_run_says_so(tmp_path, capsys):
    lines = ['"Come in.\n', 'Sit down."\n', 'He said "no".\n']
    path = save(tmp_path / "a.tsv", "text\n" + "".join(lines))
    for _ in range(2):
        console.note_once.cache_clear()
        assert sorted(texts(path, text_key="text")) == sorted(lines)
        assert "line 2, leaves a quote open, but line 4" in capsys.readouterr().err


def test_what_an_earlier_reader_cached_is_not_used(tmp_path, monkeypatch):
    path = save(tmp_path / "a.tsv", 'text\n"a\nb"\n')
    with monkeypatch.context() as earlier:
        earlier.setattr(reading, "VERSION", reading.VERSION - 1)
        earlier.setattr("posemb.data.tables._first_misquoted", lambda lines: 1)
        assert len(texts(path, text_key="text")) == 2
    assert texts(path, text_key="text") == ["a\nb\n"]
