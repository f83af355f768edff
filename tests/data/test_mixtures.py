import collections
import copy
import json
import shutil

import numpy as np
import pytest

import posemb
from posemb.cli.main import main
from posemb.config.load import checked
from posemb.config.resolve import resolve
from posemb.data.batches import TrainingBatches
from posemb.data.objectives import Objective
from posemb.data.sources import short_names
from posemb.errors import UsageError
from posemb.experiment.plan import held_out_data
from posemb.experiment.request import Request
from posemb.experiment.stages import Staged
from posemb.runs.checkpoints import Checkpoints
from posemb.runs.corpus import prepare_corpus
from posemb.runs.folder import RunFolder
from posemb.runs.metrics import Metrics
from posemb.sweeps import spec
from tests.data.helpers import bytes_and_end, ids_of, noise, prepared, save, settings_of
from tests.helpers import TINY

CAUSAL = Objective("causal_lm", "decoder", 8)
ALPHABETS = {"a": "abcdefghijklmnop", "b": "ABCDEFGHIJKLMNOP", "c": "0123456789:;<=>?"}


def text_of(name, seed, size=600):
    """Random text, each of whose characters tells which source it is from."""
    return noise(seed, size).translate(str.maketrans("0123456789abcdef", ALPHABETS[name])) + "\n"


def source_of(ids):
    character = next(chr(i) for i in ids if i not in (10, 256))
    return next(name for name, alphabet in ALPHABETS.items() if character in alphabet)


@pytest.fixture(autouse=True)
def _sources(tmp_path, monkeypatch):
    for name in ALPHABETS:
        for seed in range(8):
            save(tmp_path / name / f"{seed}.txt", text_of(name, seed))
    monkeypatch.chdir(tmp_path)


def mixture(weights, **keys):
    return prepared("builtin", sources=weights, **keys)


def rows_of(corpus, count, seed=0):
    return TrainingBatches(corpus, CAUSAL, count, seed)(0).tokens


def test_shares_follow_the_weights_all_along_and_each_source_goes_through_its_epochs():
    weights = {"a": 1.019, "b": 1, "c": 4.2}
    corpus = mixture(weights)
    rows = rows_of(corpus, 5000)
    origins = np.array(list(map(source_of, rows)))
    for name, weight in weights.items():
        expected = np.arange(1, 5001) * weight / sum(weights.values())
        assert np.abs(np.cumsum(origins == name) - expected).max() < 2
        train = prepared(name).splits["train"]
        text, windows = b"".join(map(bytes, train)), (train.total - 1) // 8
        starts = [text.index(bytes(row.astype("u1"))) for row in rows[origins == name][:windows]]
        assert (np.diff(sorted(starts)) == 8).all()
    np.testing.assert_array_equal(
        TrainingBatches(corpus, CAUSAL, 10, 0)(321).tokens, rows[3210:3220]
    )
    assert (rows_of(corpus, 20, seed=1) != rows[:20]).any()


def test_a_mixture_is_known_by_its_texts_and_shares_alone():
    corpus = mixture({"a": 3, "b": 1})
    same = mixture({"b": 0.1, shutil.copytree("a", "z"): 0.3})
    assert same.fingerprint == corpus.fingerprint
    np.testing.assert_array_equal(rows_of(same, 50), rows_of(corpus, 50))
    others = [mixture(weights) for weights in ({"a": 1, "b": 3}, {"a": 3, "c": 1}, {"a": 3})]
    assert len({one.fingerprint for one in (corpus, *others)}) == 4
    assert others[-1].fingerprint == prepared("a").fingerprint


def test_the_tokens_of_long_documents_are_drawn_as_much_more_often_as_their_weight(tmp_path):
    for seed in range(4):
        save(tmp_path / "a" / f"long {seed}.txt", text_of("b", seed, 2000))
    sizes = collections.Counter()
    for ids in prepared("a").splits["train"]:
        sizes[source_of(ids)] += len(ids)
    corpus = mixture({"a": 1, "c": 1}, long_weight=5, long_length=2001)
    drawn = collections.Counter(map(source_of, rows_of(corpus, 4000)))
    assert drawn["c"] == pytest.approx(2000, abs=2)
    assert drawn["b"] == pytest.approx(2000 * 5 * sizes["b"] / (5 * sizes["b"] + sizes["a"]), abs=2)


@pytest.mark.parametrize("form", ["text", "ids"])
def test_what_one_source_holds_out_and_another_trains_on_is_not_scored(tmp_path, form):
    keys = {"tokenizer": bytes_and_end(tmp_path), "test_documents": 4}
    copied, quoted, *clean = (
        bytes(t.astype("u1")).decode() for t in prepared("a", **keys).splits["test"]
    )
    # The longest document is trained on, as it is much of its source.
    texts = [text_of("b", 9, 3000) + copied + quoted[:280], *(text_of("b", n) for n in range(8))]
    other = save(tmp_path / "b.jsonl", "\n".join(json.dumps({"text": text}) for text in texts))
    if form == "ids":
        other = save(tmp_path / "b.bin", ids_of(*texts).tobytes())
    settings = settings_of("builtin", sources={"a": 1, other: 1}, **keys)
    test = held_out_data(settings, prepare_corpus(settings), "test")
    scored = [bytes(ids.astype("u1")).decode() for ids in test if source_of(ids) == "a"]
    assert len(test) == 7
    assert scored[1:] == clean
    assert scored[0] in quoted[280:]


def test_a_document_that_two_sources_hold_out_is_scored_once(tmp_path):
    save(shutil.copytree("a", tmp_path / "more") / "long.txt", text_of("b", 0, 602))
    settings = settings_of("builtin", sources={"a": 1, "more": 1})
    corpus = prepare_corpus(settings)
    one, other = (set(part.corpus.splits["test"].digests) for part in corpus.parts)
    digests = held_out_data(settings, corpus, "test").digests
    assert one & other
    assert len(set(digests)) == len(digests)


def test_a_run_resumes_exactly_scores_each_source_and_passes_them_on(tmp_path, monkeypatch):
    config = TINY | {"data.sources": {"a": 3, "b": 1}, "train.steps": 6, "eval.lengths": 8}
    config |= {"eval.protocols": "nonoverlapping", "eval.targets": 0, "eval.controls": None}
    config |= {"eval.position_windows": 0}
    (whole,) = posemb.train(config, "whole")
    batch = TrainingBatches.__call__
    with monkeypatch.context() as patch:
        patch.setattr(
            TrainingBatches, "__call__", lambda b, n, *rows: batch(b, n + 0 // (n - 5), *rows)
        )
        with pytest.raises(ZeroDivisionError):
            posemb.train(config, "stopped")
    assert Checkpoints(RunFolder("stopped").path).steps() == [4]
    assert main(["train", "--workdir=stopped", "--config=stopped/config.json"]) == 0
    losses = [
        [line.get("loss") for line in Metrics(RunFolder(n).path).read()]
        for n in ("whole", "stopped")
    ]
    assert losses[0] == losses[1]
    with pytest.raises(UsageError, match=r"corpus .*a=1,.*b=1 differs"):
        posemb.train(config | {"data.sources": "a=1,b=1"}, "whole")

    apart = [posemb.evaluate("whole", {"eval.only_source": name})[0] for name in "ab"]
    assert [row["variant"] for row in apart] == [f"eval_source=held-out {name}" for name in "ab"]
    assert len({row["targets"] for row in (whole, *apart)}) == 3
    losses, counts = ([row[column] for row in apart] for column in ("loss", "tokens"))
    assert whole["loss"] == pytest.approx(np.average(losses, weights=counts), rel=1e-5)
    for name in "ab":
        with pytest.raises(UsageError, match="is also training text"):
            posemb.evaluate("whole", {"data.eval_source": name})

    child = Request.of({"train.init_from": "whole"})
    assert child.corpus().fingerprint == RunFolder("whole").provenance().corpus_fingerprint
    for own in ({"data.source": "c"}, {"data.sources": "b=1,c=1"}):
        child = Request.of({"train.init_from": "whole"} | own)
        assert str(tmp_path / "a") not in child.experiment.settings.data.weights
        assert len(child.after_parent(child.corpus()).trained_digests.inherited) == 2


def test_a_stage_may_change_between_one_source_and_a_mixture(tmp_path):
    stages = [{"data.source": "a"}, {"data.sources": {"a": 1, "b": 2}}, {"data.source": "c"}]
    jobs = Staged(TINY | {"stages": stages}, None, RunFolder("run")).planned
    weights = [job.experiment.settings.data.weights for job in jobs]
    assert ["".join(path[-1] for path in one) for one in weights] == ["a", "ab", "c"]
    assert len(jobs[-1].corpus.trained_digests.lineage) == 4


def test_every_way_to_write_a_mixture_means_the_same():
    expected = (("a/x.txt", 3.0), ("hf:me/text@v1.0", 0.5), ("lr=1", 1.0))
    config = posemb.default_config()
    config.data.sources = dict(expected)
    ways = [config, copy.deepcopy(config), config.to_dict(), json.loads(config.to_json())]
    ways += [{"data": {"sources": dict(expected)}}, {"data.sources": repr(dict(expected))}]
    ways += [{"data.sources": "a/x.txt=3, hf:me/text@v1.0=0.5,lr=1=1"}]
    assert all(checked(way) == {"data.sources": expected} for way in ways)
    grid = {"sweep.grid.data.sources": [dict(expected), {"b": 1}]}
    points = spec.parse(spec.merged(grid, {})).points
    assert [point["data.sources"] for point in points] == [expected, (("b", 1.0),)]


def test_an_override_of_either_key_replaces_the_other(tmp_path):
    one, two = {"data.source": "c"}, {"data.sources": "a=1,b=2"}
    assert list(resolve(one, two).settings.data.weights.values()) == [1, 2]
    assert list(resolve(two, one).settings.data.weights) == [str(tmp_path / "c")]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        *(
            ({"data.sources": bad}, "data.sources cannot be")
            for bad in ("a,b", "a=0", "a=1,a=2", {}, 3)
        ),
        ({"data.sources": "a=1,./a=1"}, "data.sources names one source twice"),
        ({"data.sources": "a=1,a/*=1"}, "same text"),
        ({"data.sources": "a=1,task:copy=1"}, "data.sources cannot be a task"),
        ({"data.sources": "a=1", "data.source": "b"}, "place of data.source"),
        ({"data.sources": "a=1", "data.objective": "pairs"}, "data.sources does nothing"),
        ({"data.sources": "a=1,b=1", "eval.only_source": "c"}, "eval.only_source=c is not"),
        ({"eval.only_source": "builtin"}, "eval.only_source needs"),
        ({"data.long_length": 5}, "without data.long_weight"),
    ],
)
def test_a_wrong_mixture_is_refused(config, message):
    with pytest.raises(UsageError, match=message):
        Request.of(config).corpus()


def test_short_names_tell_sources_apart():
    names = {"/d/a/train.bin": "a/train.bin", "/d/b/train.bin": "b/train.bin", "/d/books": "books"}
    names |= {"/d/c/*.txt": "c/*.txt", "hf:me/web": "hf:me/web", "builtin": "builtin"}
    assert short_names(list(names)) == list(names.values())
