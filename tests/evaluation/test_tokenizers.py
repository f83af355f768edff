"""Runs whose tokens are not bytes."""

import json
import math
import shutil

import pytest

import posemb
from posemb.cli.main import main
from posemb.config.resolve import resolve
from posemb.data.tokenizers.base import ByteTokenizer
from posemb.evaluation.runner import byte_counts
from posemb.experiment.plan import plan_evaluation
from posemb.runs import corpus as run_corpus
from posemb.runs.results import RESULTS
from tests.data.helpers import prepared, save, settings_of
from tests.helpers import TINY, flags, write_corpus

BPE = {"data.tokenizer": "bpe", "data.vocabulary_size": 270}


@pytest.fixture(scope="module")
def trained(corpus, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("bpe") / "run"
    config = TINY | BPE | {"data.source": str(corpus), "data.packing": "documents"}
    posemb.train(config, workdir)
    return workdir, config


def test_bits_per_byte_is_nats_over_the_bytes_of_the_scored_targets(trained, tmp_path, capsys):
    workdir = shutil.copytree(trained[0], tmp_path / "run")
    text = "the café 语言 sat on the mat and then ran\n" * 5
    changes = {"data.eval_source": save(tmp_path / "a.txt", text), "eval.position_windows": 0}
    changes |= {"eval.lengths": 32, "eval.protocols": "nonoverlapping", "eval.targets": 0}
    assert main(["eval", "--workdir", str(workdir), *flags(changes)]) == 0
    row, (model, tokenizer) = RESULTS.read(workdir)[-1], posemb.load(workdir)
    ids = tokenizer.encode(text)
    assert model.config.vocabulary == tokenizer.vocabulary_size == 270
    assert row["tokens"] == len(ids) - 1 < 0.9 * len(text.encode())
    scored = len(text.encode()) - len(tokenizer.decode(ids[:1]))
    assert row["bits_per_byte"] == pytest.approx(row["loss"] * row["tokens"] / math.log(2) / scored)
    assert f"({row['bits_per_byte']:.2f})" in capsys.readouterr().out
    assert row["unknown_rate"] is None


def figures(corpus, other, tokenizer):
    config = TINY | {"data.source": corpus, "data.eval_source": other, "data.tokenizer": tokenizer}
    config |= {"eval.lengths": 4, "eval.targets": 0, "eval.protocols": "nonoverlapping"}
    tokenizer = prepared(corpus, tokenizer=tokenizer).tokenizer
    plan = plan_evaluation(resolve(config).with_tokenizer(tokenizer), None)
    series = plan.protocols["nonoverlapping"].series
    sizes, rate = byte_counts(series.at(4), tokenizer, plan.setup.data)
    found = {"unknown_rate": rate, "bytes": None if sizes is None else sizes.sum()}
    return {name: value for name, value in found.items() if value is not None}, series.fingerprint


def test_text_that_the_tokens_do_not_spell_has_an_unknown_rate_and_no_bits(corpus, tmp_path):
    known, odd = save(tmp_path / "a", "the cat sat on a café\n"), tmp_path / "b"
    save(odd, "the zebra sat on a rug\n")
    assert figures(corpus, odd, "words")[0] == {"unknown_rate": 1 / 5}
    assert figures(corpus, known, "words")[0] == {"unknown_rate": 0}  # the spaces are lost
    assert figures(corpus, odd, "characters")[0] == {"unknown_rate": 2 / 22}
    assert figures(corpus, known, "characters")[0] == {
        "unknown_rate": 0,
        "bytes": 22,
    }
    # In ASCII these two score the same places.
    assert figures(corpus, odd, "bytes")[1] != figures(corpus, odd, "characters")[1]


def test_a_run_keeps_its_tokenizer_and_refuses_another(trained, tmp_path, monkeypatch):
    workdir, config = shutil.copytree(trained[0], tmp_path / "run"), trained[1]
    monkeypatch.setattr("posemb.data.corpus.trained_tokenizer", None)
    assert posemb.train(config | {"data.cache_dir": tmp_path / "new"}, workdir) == RESULTS.read(
        workdir
    )
    for other in ("bytes", "characters"):
        change = {"data.tokenizer": other, "data.vocabulary_size": None}
        with pytest.raises(posemb.UsageError, match="tokenizer asked for differs"):
            posemb.train(config | change, workdir)
    with pytest.raises(posemb.UsageError, match="tokenizer asked for differs"):
        posemb.evaluate(workdir, {"data.tokenizer": "unigram"})


def test_a_tokenizer_file_counts_by_its_content(trained, corpus, tmp_path):
    content = (trained[0] / "tokenizer" / "tokenizer.json").read_text(encoding="utf-8")
    first = settings_of(corpus, tokenizer=save(tmp_path / "a.json", content))
    moved = settings_of(
        corpus, tokenizer=save(tmp_path / "b.json", json.dumps(json.loads(content), indent=1))
    )
    made, folder = run_corpus.prepare_corpus(first), tmp_path / "run"
    run_corpus.write_record(folder, first, made)
    assert run_corpus.prepare_corpus(moved, folder).fingerprint == made.fingerprint
    save(tmp_path / "a.json", prepared(corpus, tokenizer="words").tokenizer.to_json())
    with pytest.raises(posemb.UsageError, match="tokenizer asked for differs"):
        run_corpus.prepare_corpus(first, folder)
    (tmp_path / "a.json").unlink()
    assert run_corpus.prepare_corpus(first, folder).fingerprint == made.fingerprint


def test_build_knows_the_vocabulary_or_says_why_not(trained):
    small = {"model.width": 16, "model.layers": 1, "model.heads": 2, "data.source": "nowhere"}
    assert (
        posemb.build(small | {"data.tokenizer": trained[0] / "tokenizer"}).config.vocabulary == 270
    )
    with pytest.raises(posemb.UsageError, match="size is not known yet"):
        posemb.build(small | BPE)


def test_a_small_record_still_keeps_training_text_out(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(run_corpus, "MOST_DIGESTS", 1)
    folder = write_corpus(tmp_path / "c", seed=5)
    rows = [json.dumps({"text": path.read_text(encoding="utf-8")}) for path in folder.iterdir()]
    other = save(tmp_path / "all.jsonl", "\n".join(rows))
    config = TINY | {"data.source": folder, "data.eval_source": other, "data.split_by": "size"}
    experiment = resolve(config | {"data.cache_dir": tmp_path / "cache"})
    settings, experiment = experiment.settings, experiment.with_tokenizer(ByteTokenizer())
    run_corpus.write_record(tmp_path / "run", settings, run_corpus.prepare_corpus(settings))
    trained = run_corpus.read_trained(tmp_path / "run")
    assert len(trained.digests) == 1
    assert len(plan_evaluation(experiment, None, trained).setup.data) == 2
    assert "Left out 4 " in capsys.readouterr().err
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(posemb.UsageError, match="posemb prepare"):
        plan_evaluation(experiment, None, trained)


def test_prepare_reports_and_leaves_nothing_for_training_to_do(corpus, tmp_path, capsys):
    config = TINY | {"data.source": corpus, "data.cache_dir": tmp_path, "eval.lengths": (8, 900)}
    config |= {"data.split_by": "size"}
    assert main(["prepare", *flags(config | {"data.tokenizer": "characters"})]) == 0
    rows = {
        line.split()[0]: line.split()[1:] for line in capsys.readouterr().out.splitlines() if line
    }
    sizes = sorted(len(path.read_text(encoding="utf-8")) for path in corpus.iterdir())
    train = [*sizes[:3], sizes[-1]]
    assert rows["train"] == ["4", f"{sum(train):,}", "4", str(sum(n > 900 for n in train))]
    before = set(tmp_path.iterdir())
    prepared(corpus, tokenizer="characters", cache_dir=tmp_path, split_by="size")
    assert set(tmp_path.iterdir()) == before
    assert main(["prepare", *flags(config | {"eval.lengths": 5000})]) == 2
