"""No run is scored on what it or an ancestor trained on, however either corpus was cut."""

import json
import random
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import posemb
from posemb import UsageError
from posemb.cli.main import main
from posemb.data import overlap
from posemb.data.cache import Cache
from posemb.data.contamination import Trained
from posemb.data.tokenizers.base import ByteTokenizer
from posemb.experiment.finetune import Parent
from posemb.experiment.plan import held_out_data, other_data
from posemb.experiment.request import Request
from posemb.runs import corpus as run_corpus
from posemb.system import console
from posemb.system.paths import StrictPath
from tests.data.helpers import documents_of, noise, prepared, save, settings_of
from tests.helpers import FIXTURES, TINY, flags, write_corpus

BOOKS = [noise(n, 20_000 - 1000 * n) for n in range(4)]  # the longest is always trained on
MOSTLY_SEEN = "was trained on|is training text"


@pytest.fixture
def line(tmp_path):
    """Adds a run to a line of fine-tuned ones, without the training. Returns its scored text."""
    for number, text in enumerate(BOOKS):
        save(tmp_path / ("books" if number < 3 else "other") / f"{number}.txt", text)
    folders = []

    def add(source, **data):
        console.note_once.cache_clear()
        settings = settings_of(tmp_path / source, cache_dir=tmp_path / "cache", **data)
        trained = folders and run_corpus.read_trained(folders[-1])
        origin = Parent(settings, None, trained.lineage) if folders else None
        request = Request(SimpleNamespace(settings=settings, task=None), None, origin)
        corpus = request.after_parent(request.corpus())
        scored = {name: held_out_data(settings, corpus, name) for name in ("validation", "test")}
        if settings.data.eval_source:
            scored["eval"] = other_data(settings, corpus.tokenizer, corpus.trained_digests)
        folders.append(tmp_path / f"run {len(folders)}")
        run_corpus.write_record(folders[-1], settings, corpus)
        return scored

    return add


def unseen(train, *texts, cache):
    trained = Trained(count=1, fingerprint="a", content=documents_of(*train))
    return trained.unseen(
        documents_of(*texts), ByteTokenizer(), "the text", Cache(cache), cuts=True
    )


def test_every_shared_passage_of_256_bytes_goes_with_little_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr(overlap, "BLOCK", 1000)  # so that passages straddle blocks
    draw, train = random.Random(0), noise(0, 40_000).upper().encode()
    own = ["".join(draw.choices("aé漢😀", k=draw.randint(300, 400))).encode() for _ in range(100)]
    starts = draw.sample(range(len(train) - 300), len(own))
    text = b"".join(train[a : a + 256 + n % 3] + own[n] for n, a in enumerate(starts))
    kept = unseen([train], text + train[:256], cache=tmp_path)
    for part, whole in zip(kept, own, strict=True):
        assert bytes(part).decode() in whole.decode()
        assert len(part) >= len(whole) - 2 * 70
    assert not kept.holding(kept.starts).any()  # intervals must see one document


def test_text_with_no_long_passage_in_common_is_untouched(tmp_path):
    a, b, c = (noise(n, 5000).encode() for n in range(3))
    # Two neighbours in the stream do not make a passage.
    train = [a, *(c[i : i + 150] for i in range(0, 3000, 150))]
    text = documents_of(b[:999] + b"|" + a[500:691] + b"|" + b[999:], c)
    assert unseen(train, *map(bytes, text), cache=tmp_path).fingerprint == text.fingerprint


def test_an_edition_with_other_line_breaks_and_a_preface_goes_whole(tmp_path):
    words = [noise(n, 6) for n in range(2000)]
    first, second = (
        "\n".join(" ".join(words[i : i + n]) for i in range(0, len(words), n)).encode()
        for n in (9, 11)
    )
    preface, other = noise(-1, 2000).encode(), BOOKS[0].encode()
    assert [bytes(text) for text in unseen([first], preface + second, other, cache=tmp_path)] == [
        other
    ]


def test_no_window_that_a_model_reads_holds_training_text(tmp_path):
    for number in range(4):
        halves = noise(number, 3000), noise(10 + number, 3000)
        save(tmp_path / "books" / f"{number}.txt", ("SHARED" * 200).join(halves))
    read = []

    def model(tokens):
        read.extend(bytes(row.astype(np.uint8)) for row in tokens)
        return np.zeros((*tokens.shape, 256), np.float32)

    config = {"data.source": str(tmp_path / "books"), "train.length": 32, "eval.lengths": (32, 64)}
    config |= {"eval.protocols": ("fixed_targets", "nonoverlapping", "sliding"), "eval.targets": 0}
    rows = posemb.evaluate_model(model, "bytes", config)
    assert not any(b"SH" in row for row in read[2:])
    assert all(5600 < row["tokens"] < 6000 for row in rows)
    whole = posemb.evaluate_model(model, "bytes", config | {"data.overlap": "score"})
    assert any(b"SHARED" in row for row in read)
    assert all(row["tokens"] > 7100 for row in whole)
    assert not {row["targets"] for row in rows} & {row["targets"] for row in whole}


@pytest.mark.parametrize("tokenizer", ["bytes", "bpe"])
def test_all_scored_text_loses_a_shared_passage(line, tmp_path, tokenizer):
    shared, of_parent = "SHARED " * 100, BOOKS[0][5000:5600]
    for number in range(4):
        pieces = noise(20 + number, 2000), shared, noise(30 + number, 2000)
        save(tmp_path / "child" / f"{number}.txt", "".join(pieces) + of_parent * (number > 0))
    other = save(tmp_path / "eval.txt", shared + BOOKS[3] + of_parent)
    line("books")
    options = {"tokenizer": tokenizer, "cache_dir": tmp_path / "cache"}
    decode = prepared(tmp_path / "child", **options).tokenizer.decode
    for data in line("child", tokenizer=tokenizer, eval_source=other).values():
        text = "|".join(map(decode, data))
        assert len(text) > 3700
        assert "S" not in text
        assert not any(of_parent[n : n + 16] in text for n in range(len(of_parent) - 16))


def test_builtin_is_checked_like_any_corpus():
    corpus = prepared("builtin")
    train = b"".join(map(bytes, corpus.splits["train"]))
    licence = b"Permission to use, copy, modify, and distribute this software and\n"
    for name in ("validation", "test"):
        scored = held_out_data(settings_of("builtin"), corpus, name)
        assert scored.total > 0.9 * corpus.splits[name].total
        for text in map(bytes, scored):
            if 0 <= (start := text.find(licence)) <= len(text) - 256:
                assert text[start : start + 256] not in train


def test_a_corpus_of_editions_of_one_book_is_refused_before_training(tmp_path, tiny):
    for number in range(3):
        save(tmp_path / "books" / f"{number}.txt", f"Edition {number}\n{BOOKS[0]}")
    with pytest.raises(UsageError, match=r"the test split.*\d\.txt"):
        posemb.train(tiny | {"data.source": str(tmp_path / "books")}, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("cached", [True, False], ids=["cached", "from the record"])
@pytest.mark.parametrize(
    ("parent", "child"),
    [
        ({"source": "books/0.txt"}, {"source": "books/0.txt", "max_tokens": 2000}),
        ({"source": "books/0.txt", "test_documents": 0}, {"source": "books/0.txt"}),
        ({"source": "books"}, {"source": "books/0.txt"}),
        ({"source": "books"}, {"source": "books/0.txt", "overlap": "score"}),
    ],
    ids=["max_tokens", "another cut", "one of its books", "even to score overlap"],
)
def test_a_grandparents_text_under_another_cut_is_refused(line, tmp_path, parent, child, cached):
    line(**parent)
    line("other")
    if not cached:
        shutil.rmtree(tmp_path / "cache")
    with pytest.raises(UsageError, match=MOSTLY_SEEN):
        line(**child)


@pytest.mark.parametrize("source", ["books", "books/0.txt"])
def test_the_same_corpus_and_other_text_lose_nothing(line, tmp_path, source):
    first = line(source)
    line(source)
    line("other")
    shutil.rmtree(tmp_path / "cache")
    for name, data in line(source).items():
        assert data.fingerprint == first[name].fingerprint


def test_an_eval_source_is_held_against_every_run_of_the_line(line, tmp_path):
    line("books")
    most = save(tmp_path / "most.txt", BOOKS[0][1:])
    for source in ("books", "other"):
        with pytest.raises(UsageError, match=r"data\.eval_source"):
            line(source, eval_source=most)


def test_documents_beyond_those_of_the_record_are_left_out(line, tmp_path, monkeypatch):
    monkeypatch.setattr(run_corpus, "MOST_DIGESTS", 0)
    save(tmp_path / "a.jsonl", "".join(f'{{"text": "{n}"}}\n' for n in range(30)))
    held_out = {bytes(text) for data in line("a.jsonl").values() for text in data}
    assert {bytes(text) for text in line("a.jsonl", test_documents=20)["test"]} <= held_out


def test_overlap_that_cannot_be_located_is_refused_until_the_text_is_back(
    line, tmp_path, monkeypatch
):
    monkeypatch.setattr(overlap, "SKETCHED", 100)  # of about 300 passages
    line("books")
    shutil.rmtree(tmp_path / "cache")
    some = save(tmp_path / "some.txt", BOOKS[1] + BOOKS[0][:4000])
    with pytest.raises(UsageError, match="posemb prepare"):
        line("other", eval_source=some)
    prepared(shutil.move(tmp_path / "books", tmp_path / "moved"), cache_dir=tmp_path / "cache")
    (scored,) = line("other", eval_source=some)["eval"]
    assert BOOKS[1].startswith(bytes(scored).decode())


def test_short_records_cut_from_a_parents_text_are_left_out(line, tmp_path):
    rows = [BOOKS[0][n : n + 80] for n in range(0, 800, 80)]
    fresh = [noise(100 + n, 80) for n in range(20)]
    path = save(tmp_path / "a.jsonl", "\n".join(json.dumps({"text": t}) for t in rows + fresh))
    line("books")
    scored = line("other", eval_source=path)["eval"]
    assert sorted(bytes(text).decode().strip() for text in scored) == sorted(fresh)


def test_a_pair_whose_target_a_parent_read_as_text_is_left_out(line, tmp_path):
    targets = [BOOKS[0][:300], noise(50, 300), noise(51, 300)]
    path = save(tmp_path / "eval.tsv", "".join(f"q{n}\t{t}\n" for n, t in enumerate(targets)))
    save(tmp_path / "train.tsv", "".join(f"{n}\t{targets[1]}\n" for n in range(40)))
    line("books")
    scored = line("train.tsv", eval_source=path)["eval"]
    assert [bytes(text).decode() for text in scored.targets] == targets[1:]


@pytest.mark.parametrize("split_by", ["hash", "size"])
def test_a_record_restores_the_split_that_was_trained_on(tmp_path, split_by):
    settings = settings_of(write_corpus(tmp_path / "c", 12), split_by=split_by)
    corpus = run_corpus.prepare_corpus(settings)
    run_corpus.write_record(tmp_path / "run", settings, corpus)
    restored = run_corpus.read_trained(tmp_path / "run").in_full(Cache.at())
    assert restored.content.fingerprint == corpus.splits["train"].fingerprint


@pytest.mark.parametrize(
    "change",
    [
        {"entry": "../outside"},
        {"entry": "/text-0123456789abcdef"},
        {"entry": 3},
        {"split_by": "name"},
        {"held_out": {"test": "2"}},
        {"held_out": {"test": -1}},
        {"fingerprint": []},
        {"count": None},
    ],
    ids=str,
)
def test_a_record_that_posemb_would_not_write_is_refused(line, tmp_path, change):
    line("books")
    path = tmp_path / "run 0" / "corpus" / "trained.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UsageError, match=r"trained\.json"):
        line("other")


@pytest.mark.parametrize(
    "name", ["corpus", "corpus/trained.json", "tokenizer", "tokenizer/spec.json"]
)
def test_links_out_of_a_run_are_not_followed(corpus, tmp_path, name):
    folder, settings = StrictPath(tmp_path / "run"), settings_of(corpus)
    loaded = run_corpus.prepare_corpus(settings)
    run_corpus.write_record(folder, settings, loaded)
    (tmp_path / "run" / name).symlink_to(shutil.move(folder / name, tmp_path / "outside"))
    read = run_corpus.read_trained if name.startswith("corpus") else run_corpus.stored_tokenizer
    with pytest.raises(UsageError, match=name):
        read(folder)
    with pytest.raises(UsageError, match=name):
        run_corpus.write_record(folder, settings, loaded)


def test_prepare_makes_the_same_check_of_a_parent_from_the_first_release(tmp_path, capsys):
    own = {key: value for key, value in TINY.items() if not key.startswith("model.")}
    own |= {
        "train.init_from": FIXTURES / "runs" / "v1",
        "data.source": write_corpus(tmp_path / "c"),
    }
    own |= {"data.split_by": "size", "data.test_documents": 3}
    assert main(["prepare", *flags(own)]) == 2
    assert "was trained on" in capsys.readouterr().err
