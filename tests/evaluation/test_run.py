import math
import shutil

import numpy as np
import pytest

import posemb
from posemb.config.load import flatten
from posemb.evaluation.scoring import Scorer
from posemb.runs.results import POSITIONS, RESULTS
from tests.data.helpers import prepared
from tests.helpers import METHOD, OPTION, snapshot, softmax, write_corpus


def test_reported_figures_match_a_count_by_hand(run, corpus):
    (row,) = posemb.evaluate(
        run, {"eval.lengths": 32, "eval.targets": 0, "eval.targets_per_window": 16}
    )
    model, _ = posemb.load(run)
    (document,) = prepared(corpus).splits["test"]
    ids = document.astype(np.int32)
    windows = np.stack([ids[end - 32 : end + 1] for end in range(32, len(ids), 16)])
    chances = np.take_along_axis(
        softmax(np.float64(model(windows[:, :-1]))), windows[:, 1:, None], 2
    )
    loss = -np.log(chances[:, -16:]).mean()
    assert row["tokens"] == 16 * len(windows)
    expected = [loss, math.exp(loss), loss / math.log(2)]
    assert [row["loss"], row["perplexity"], row["bits_per_byte"]] == pytest.approx(
        expected, rel=1e-5
    )


def test_loss_by_position_adds_up_to_the_same_windows_scored_whole(run):
    bins = POSITIONS.read(run)
    assert [b["first"] for b in bins] == [1] + [b["last"] + 1 for b in bins[:-1]]
    assert {8, 32} <= {b["last"] for b in bins}
    row = posemb.evaluate(run, {"eval.protocols": "nonoverlapping", "eval.targets": 4 * 32})[-1]
    assert sum(b["loss"] * b["tokens"] for b in bins) / row["tokens"] == pytest.approx(row["loss"])


@pytest.mark.slow
def test_a_later_evaluation_replaces_only_rows_of_the_same_settings(run, capsys):
    before = RESULTS.read(run)
    assert posemb.evaluate(run) == before == RESULTS.read(run)
    posemb.evaluate(run, {"eval.lengths": (8, 16, 32)})
    assert [row["length"] for row in RESULTS.read(run)] == [8, 16, 32]
    assert "other targets" not in capsys.readouterr().err
    stretched = posemb.evaluate(run, {"model.seq_len_interpolation_factor": 4})
    assert {row["variant"] for row in stretched} == {"seq_len_interpolation_factor=4.0"}
    assert stretched[0]["targets"] == before[0]["targets"]
    assert stretched[0]["loss"] != before[0]["loss"]
    assert posemb.evaluate(run, {"eval.lengths": (8, 64)})[0]["targets"] != before[0]["targets"]
    assert "other targets" in capsys.readouterr().err
    assert len(RESULTS.read(run)) == 7
    posemb.evaluate(run, {"eval.split": "validation"})  # these were never meant for that plot
    assert "other targets" not in capsys.readouterr().err


@pytest.mark.draws
def test_a_table_is_unsupported_past_its_end_unless_told_how_to_go_on(tiny, tmp_path):
    rows = posemb.train(tiny | {METHOD: "learned_absolute"}, tmp_path)
    assert [(r["status"], r["loss"] is None) for r in rows] == [
        ("ok", False),
        ("unsupported", True),
    ]
    assert {b["status"] for b in POSITIONS.read(tmp_path) if b["first"] > 8} == {"unsupported"}
    clamped = posemb.evaluate(tmp_path, {OPTION + "overflow": "clamp"})
    assert [(r["status"], r["variant"]) for r in clamped] == [("ok", "overflow=clamp")] * 2
    assert clamped[0]["loss"] == pytest.approx(rows[0]["loss"])
    with pytest.raises(posemb.UsageError, match=r"table is \(8, 16\), not \(32, 16\)"):
        posemb.evaluate(tmp_path, {OPTION + "max_position_embeddings": 32})
    with pytest.raises(posemb.UsageError, match="table would go unused"):
        posemb.evaluate(tmp_path, {METHOD: "nope"})


def test_a_method_that_breaks_far_out_gets_a_status_and_no_number(run, tmp_path):
    (tmp_path / "m.py").write_text(
        "import jax.numpy as jnp, posemb\n"
        "class Breaks(posemb.Position):\n"
        "    def bias(self, distance, layer):\n"
        "        return jnp.stack([jnp.log(20.0 - distance)] * self.dims.heads)\n"
    )
    rows = posemb.evaluate(run, {METHOD: f"{tmp_path}/m.py:Breaks"})
    assert [(r["status"], r["perplexity"] is None) for r in rows] == [
        ("ok", False),
        ("non_finite", True),
    ]
    assert rows[0]["variant"].startswith("Breaks#")


@pytest.mark.draws
def test_running_out_of_memory_costs_only_that_length(run, monkeypatch):
    real = Scorer._sum

    def limited(self, values, windows, *rest):
        if windows.length > 8:
            raise MemoryError
        return real(self, values, windows, *rest)

    monkeypatch.setattr(Scorer, "_sum", limited)
    before = RESULTS.read(run), POSITIONS.read(run)
    assert [row["status"] for row in posemb.evaluate(run)] == ["ok", "out_of_memory"]
    assert (sorted(RESULTS.read(run), key=lambda r: r["length"]), POSITIONS.read(run)) == before


def test_the_config_that_trained_a_run_also_evaluates_it(run, tiny):
    assert posemb.evaluate(run, flatten(posemb.default_config()) | tiny) == RESULTS.read(run)


def test_validation_rows_are_named_however_they_were_asked_for(run, tiny):
    assert (
        posemb.train(tiny | {"eval.split": "validation"}, run)[0]["variant"] == "split=validation"
    )
    assert posemb.evaluate(run)[0]["variant"] == "split=validation"


def test_other_text_and_a_moved_corpus(run, corpus, tmp_path):
    before = RESULTS.read(run)
    assert (
        posemb.evaluate(run, {"data.source": shutil.copytree(corpus, tmp_path / "moved")}) == before
    )
    other = write_corpus(tmp_path / "other", seed=1)
    for change, variant in (
        ({"data.eval_source": other}, "eval_source=other"),
        ({"eval.split": "validation"}, "split=validation"),
    ):
        row = posemb.evaluate(run, change)[0]
        assert row["variant"] == variant
        assert row["targets"] != before[0]["targets"]


def test_requests_that_would_mislead_change_nothing(run, corpus, tmp_path):
    before = snapshot(run)
    for change, message in [
        ({"data.eval_source": corpus}, "is also training text"),
        (
            {"data.source": write_corpus(tmp_path / "other", seed=1)},
            "differs from the one this run",
        ),
        ({"train.steps": 5}, "train.steps was fixed"),
        ({"seed": 1}, "seed was fixed"),
        ({"eval.lengths": 10**6}, "longest usable length"),
    ]:
        with pytest.raises(posemb.UsageError, match=message):
            posemb.evaluate(run, change)
    assert snapshot(run) == before


def test_an_unfinished_run_says_so_in_its_rows(run):
    shutil.rmtree(run / "checkpoints" / "12")
    assert {row["variant"] for row in posemb.evaluate(run)} == {"step=8"}
