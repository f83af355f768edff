import gzip

import numpy as np
import pytest

from posemb import UsageError
from posemb.data.batches import TrainingBatches, pair_batch
from posemb.data.examples import collate
from posemb.data.objectives import Objective
from tests.data.helpers import parquet_of, prepared, save
from tests.data.helpers import read as read_source

PAIRS = [(b'say "a"', "é\u2028".encode() + b"1"), (b"b", b"2")]
TSV = 'say "a"\té\u20281\nb\t2\n'


def read(folder, files):
    source, *targets = (save(folder / name, content) for name, content in files.items())
    pairs = read_source(source, objective="pairs", target_source=targets[0] if targets else None)
    return [(bytes(a), bytes(b)) for a, b in zip(pairs.sources, pairs.targets, strict=True)]


@pytest.mark.parametrize(
    "files",
    [
        {"a.tsv": TSV},
        {"a.tsv": TSV.replace('say "a"', '"say ""a"""')},
        {"a.csv": 'source, target\n"say ""a""", "é\u20281"\nb, 2\n'},
        {"a.tsv": '"source"\t"target"\n"say ""a"""\t"é\u20281"\n"b"\t"2"'},
        {"a.TSV": "\ufeff" + TSV.replace("\n", "\r\n\r\n").rstrip()},
        {"a.tsv": TSV.encode("utf-16")},
        {"a.tsv": 'id\tTarget\tsource\n1\té\u20281\tsay "a"\n2\t2\tb'},
        {
            "a.jsonl": '{"source": "say \\"a\\"", "target": "é\u20281"}\n\n'
            '{"target": "2", "source": "b"}'
        },
        {"a.en": 'say "a"\nb\n', "a.fr": "é\u20281\r\n2"},
        {"a.en.gz": gzip.compress(b'say "a"\nb\n\n\n'), "a.fr": "é\u20281\n2\n"},
        {"a.csv": '"say ""a""",é\u20281\r\nb,2\r\n'},
        {"a.CSV": '\ufeffTarget;id;source\n"é\u20281";1,5;"say ""a"""\n;;\n2;2;b'},
        {"a.csv": 'sep=;\n"say ""a""";é\u20281\nb;2\n'.encode("utf-16")},
    ],
)
def test_every_form_gives_the_same_pairs(tmp_path, files):
    assert read(tmp_path, files) == PAIRS


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.tsv": "a\tb\n\nc\n"}, "line 3, has 1 tab-separated"),
        ({"a.tsv": "a\tb\tc"}, "line 1, has 3 tab-separated"),
        ({"a.jsonl": '{"source": "a", "target": "b"}\n{'}, "line 2, is not valid JSON"),
        (
            {"a.jsonl": '{"en": "a", "fr": "b"}'},
            r"line 1, has no text under 'source'.*\['en', 'fr'\]",
        ),
        ({"a.jsonl": '{"source": "\\ud800", "target": "b"}'}, "line 1, has invalid Unicode"),
        ({"a.en": "a\nb\nc", "a.fr": "1\n2"}, "line 3 has no partner"),
        ({"a.tsv": "Title\t\nsource\ttarget\na\tb"}, "line 2, looks like a header"),
        ({"a.csv": 'a,b\n"two\nlines",c\n"open,d\ne,f'}, "line 4, is not valid CSV"),
        ({"a.csv": "a,b\nc,d,e"}, "line 2, has 3 separated"),
        ({"a.tsv": ""}, "holds no pairs"),
        ({"a.txt": "a\tb"}, "Pairs come from"),
    ],
)
def test_broken_files_are_refused_with_the_line(tmp_path, files, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, files)


def test_quoted_speech_in_a_tsv_is_text(tmp_path):
    assert read(tmp_path, {"a.tsv": '"Yes."\tOui.'}) == [(b'"Yes."', b"Oui.")]


def test_empty_sides_are_counted_and_keep_parallel_files_aligned(tmp_path, capsys):
    assert read(tmp_path, {"a.en": "a\n\nc\nd", "a.fr": "1\n2\n \n4"}) == [
        (b"a", b"1"),
        (b"d", b"4"),
    ]
    assert "Left out 2 pair(s) with an empty side" in capsys.readouterr().err


def test_long_pairs_are_counted_never_cut_and_a_source_stays_in_one_split(tmp_path, capsys):
    (tmp_path / "a.tsv").write_text(
        "".join(f"{i}\t{t}\n" for i in range(100) for t in ("ok", "too long"))
    )
    corpus = prepared(tmp_path / "a.tsv")
    sources = [set(map(bytes, split.sources)) for split in corpus.pairs.values()]
    assert all(sources)
    assert sum(map(len, sources)) == 100
    batch = TrainingBatches(
        corpus, Objective("pairs", "encoder_decoder", 4, 4), len(sources[0]), 0
    )(0)
    assert f"Left out {len(sources[0])} pair(s) of the training split" in capsys.readouterr().err
    assert {bytes(row[2:4].tolist()) for row in batch.targets} == {b"ok"}
    assert len({row.tobytes() for row in batch.source}) == len(sources[0])


def test_a_chosen_number_of_sources_is_held_out(tmp_path):
    path = save(tmp_path / "a.csv", "".join(f"{i},{t}\n" for i in range(50) for t in "xy"))
    corpus = prepared(path, test_documents=20, validation_documents=1)
    assert [len(split) for split in corpus.pairs.values()] == [58, 2, 40]


def test_nested_keys_in_parquet_and_a_tokenizer_trained_on_both_sides(tmp_path):
    rows = [{"translation": {"en": f"the cat {i}", "de": f"die Katze {i}"}} for i in range(40)]
    keys = {"source_key": "translation.en", "target_key": "translation.de"}
    corpus = prepared(save(tmp_path / "a.parquet", parquet_of(rows)), tokenizer="words", **keys)
    source, target = (side[0] for side in vars(corpus.pairs["test"]).values())
    assert corpus.tokenizer.decode(source) == "the cat [UNK]"
    assert corpus.tokenizer.decode(target) == "die Katze [UNK]"


@pytest.mark.parametrize("architecture", ["decoder", "encoder_decoder"])
def test_a_batch_of_pairs_is_its_examples_collated(tmp_path, architecture):
    random = np.random.default_rng(0)
    sides = (
        "".join(random.choice(list("abcd"), random.integers(1, n + 1)))
        for _ in range(40)
        for n in (7, 5)
    )
    lines = "".join(f"{source}\t{target}\n" for source, target in zip(sides, sides, strict=True))
    pairs = read_source(save(tmp_path / "a.tsv", lines), objective="pairs").take(
        random.permutation(30)
    )
    objective = Objective("pairs", architecture, length=5, source_length=7)
    examples = map(objective.from_answer, pairs.sources, pairs.targets)
    expected = collate(list(examples), objective.widths)
    for batched, wanted in zip(pair_batch(pairs, objective), expected, strict=True):
        np.testing.assert_array_equal(batched, wanted, strict=True)
