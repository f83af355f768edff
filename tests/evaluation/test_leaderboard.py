"""experiments/context_extension/leaderboard.py, on a tiny model."""

import csv
import importlib
import json

import numpy as np
import pytest

import posemb
from posemb.evaluation.evaluators.longppl import LongPPL
from posemb.evaluation.runner import Measurer
from tests.evaluation.authors import FIXTURES, ON_STORIES, model_named
from tests.helpers import METHOD, ROOT, softmax

LONGPPL = "eval.protocol_options.longppl."


@pytest.mark.slow
def test_it_resumes_scores_nothing_twice_and_agrees_with_the_protocols(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "experiments" / "context_extension")
    leaderboard, measure, measured = importlib.import_module("leaderboard"), Measurer.measure, []

    def stopping(self, name, length):
        if len(measured) == 5 and not stopped:
            stopped.append(True)
            raise KeyboardInterrupt
        measured.append((name, length))
        return measure(self, name, length)

    stopped, workdir = [], tmp_path / "board"
    monkeypatch.setattr(Measurer, "measure", stopping)
    # A random model has key tokens only under thresholds that are far looser.
    monkeypatch.setattr(
        LongPPL.__init__, "__defaults__", (4096, 1024, 0.05, 6.5, 0, None, None, True)
    )
    model = model_named("gpt_neox", tmp_path, max_position_embeddings=64)
    evaluator = model_named("llama", tmp_path, max_position_embeddings=512)
    (tmp_path / "growing.json").write_text(json.dumps({METHOD: "dynamic_ntk"}))
    words = [model, ON_STORIES["data.eval_source"], workdir, "--evaluator", evaluator]
    words += ["--longest", 2, "--documents", 2, "--spans", 2, "--passkeys", 0, "--extensions"]
    words = [*map(str, words), "--add", str(tmp_path / "growing.json")]
    with pytest.raises(KeyboardInterrupt):
        leaderboard.main(words)
    leaderboard.main(words)
    curve = [("forgetting_curve", 64), ("forgetting_curve", 128)]
    assert measured == [("Openings", 128), *curve, ("Openings", 64), ("Openings", 128), *curve]

    with (workdir / "leaderboard.csv").open() as file:
        found = {(r["extension"], r["figure"], int(r["length"])): r for r in csv.DictReader(file)}
    settings = ON_STORIES | {"eval.protocols": "longppl", "eval.lengths": (64, 128)}
    settings |= {LONGPPL + "evaluator": evaluator, LONGPPL + "short_context": 8}
    settings |= {LONGPPL + "block": 8, "eval.examples": 2}
    for name, changes in (("unchanged", {}), ("growing", {METHOD: "dynamic_ntk"})):
        for row in posemb.evaluate(tmp_path / "direct", settings | changes, model=model):
            ours = found[name, "longppl", row["length"]]
            assert int(ours["count"]) == row["tokens"] > 0
            assert float(ours["value"]) == pytest.approx(row["perplexity"], rel=1e-4)

    assert float(found["growing", "perplexity", 64]["minus_unchanged"]) == pytest.approx(
        0, abs=1e-5
    )
    assert abs(float(found["growing", "perplexity", 128]["minus_unchanged"])) > 1e-4
    network, tokenizer = posemb.load(model)
    stories = (path.read_text() for path in (FIXTURES / "stories").iterdir())
    ids = np.array([tokenizer.encode(story)[:65] for story in stories])
    chances = np.take_along_axis(softmax(np.float64(network(ids[:, :-1]))), ids[:, 1:, None], 2)
    expected = np.exp(-np.log(chances[:, 32:]).mean())
    assert float(found["unchanged", "perplexity", 64]["value"]) == pytest.approx(expected, rel=1e-4)
