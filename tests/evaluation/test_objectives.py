"""The protocols of encoders, encoder-decoders, pairs and tasks."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import posemb
from posemb.cli.main import main
from posemb.data.objectives import Objective
from posemb.data.tokenizers.base import ByteTokenizer
from posemb.evaluation.evaluator import EVALUATORS, Setup
from posemb.evaluation.lm_examples import OnText
from posemb.evaluation.plan import Protocol
from posemb.evaluation.totals import Totals, summary
from posemb.report.findings import findings_of
from posemb.runs.results import DISTANCES, RESULTS
from tests.data.helpers import END, MASK, START, documents_of
from tests.helpers import METHOD, flags

LENGTHS = (16, 33, 64)
SEQ2SEQ = {"model.architecture": "encoder_decoder"}


def batches(objective, protocol):
    """Every token of this text is its own place in it."""
    setup = Setup(objective, ByteTokenizer(), documents_of(bytes(range(250))), LENGTHS, "test", 24)
    series = Protocol.of(EVALUATORS.load(protocol), {}, setup).series
    return [series.at(length).batch(0, len(series.at(length))) for length in LENGTHS]


def scored(batch):
    return batch.targets[batch.scored].tolist()


def test_the_source_grows_before_the_same_targets():
    found = batches(Objective("continuation", "encoder_decoder", 16, 16), "source_length")
    for length, batch in zip(LENGTHS, found, strict=True):
        assert scored(batch) == scored(found[0])
        assert (batch.source[:, :-1] == batch.targets[:, :1] - np.arange(length - 1, 0, -1)).all()
        assert set(batch.source[:, -1]) == {END}
        assert set(batch.tokens[:, 0]) == {START}


def test_the_target_grows_after_the_same_source():
    found = batches(Objective("continuation", "encoder_decoder", 16, 10), "target_length")
    for length, batch in zip(LENGTHS, found, strict=True):
        assert (batch.source == found[0].source).all()
        assert (batch.tokens[:, 1:] == batch.source[:, -2:-1] + np.arange(1, length)).all()
        assert (batch.targets == batch.tokens[:, -4:] + 1).all()


def test_the_same_spans_are_cut_from_a_growing_source():
    found = batches(Objective("span_corruption", "encoder_decoder", 16, 0, 0.3, 2), "source_length")
    for length, batch in zip(LENGTHS, found, strict=True):
        assert batch.source.shape[1] == length
        assert (batch.source[:, -16:] == found[0].source).all()
        assert scored(batch) == scored(found[0])
        assert max(scored(batch)) < 256


def test_the_same_tokens_are_masked_as_context_grows_on_both_sides():
    found = batches(Objective("masked_lm", "encoder", 16, mask_rate=0.25), "fixed_targets")
    assert len(set(scored(found[0]))) == 24
    for length, batch in zip(LENGTHS, found, strict=True):
        assert scored(batch) == scored(found[0])
        assert set(batch.tokens[:, -batch.scored.shape[1] :][batch.scored]) == {MASK}
        places = np.nonzero(batch.scored)[1] + length - batch.scored.shape[1]
        assert 3 * length // 8 <= places.min() <= places.max() <= 5 * length // 8
        for number, row in enumerate(batch.tokens):  # its context is masked as in the longest
            longest = found[-1].tokens[number * len(found[-1].tokens) // len(batch.tokens)]
            assert (sliding_window_view(longest, length) == row).all(1).any()
    assert np.mean(found[-1].tokens == MASK) == pytest.approx(0.25, abs=0.05)


def test_a_prefix_ends_just_before_the_first_target():
    for batch in batches(Objective("prefix_lm", "decoder", 16), "fixed_targets"):
        assert (batch.tokens[:, batch.prefix[0] - 1] + 1 == batch.targets[:, 0]).all()


def test_shuffling_gives_every_example_another_source():
    objective = Objective("continuation", "encoder_decoder", 16, 16)
    true = (
        OnText(objective, documents_of(bytes(range(250))), "test", (16,), 20)
        .growing_source()
        .at(16)
    )
    a, b = true.batch(0, 5), true.with_shuffled_sources().batch(0, 5)
    assert (a.targets == b.targets).all()
    assert sorted(a.source[:, 0]) == sorted(b.source[:, 0])
    assert (a.source[:, 0] != b.source[:, 0]).all()


def test_accuracy_counts_tokens_and_exact_match_counts_examples():
    row = summary(Totals(np.ones(2), np.array([3, 1]), np.array([2, 1])), answers=True)
    assert (row["accuracy"], row["exact_match"], row["examples"]) == (0.75, 0.5, 2)


@pytest.fixture
def quick(tiny):
    return tiny | {
        "eval.position_windows": None,
        "eval.controls": None,
        "train.checkpoint_every": 12,
        "train.validate_every": 12,
    }


@pytest.mark.slow
@pytest.mark.draws
def test_an_encoder_decoder_gets_two_curves_a_control_and_a_table_limit(quick, tmp_path, capsys):
    config = quick | SEQ2SEQ | {"model.encoder.position_embedding_type": "learned_absolute"}
    assert main(["train", "--workdir", str(tmp_path), *flags(config)]) == 0
    assert "the true source saves" in capsys.readouterr().out
    rows = {(row["protocol"], row["length"]): row for row in RESULTS.read(tmp_path)}
    assert {key for key, row in rows.items() if row["status"] != "ok"} == {
        ("source_length", 32),
        ("shuffled_source", 32),
    }
    true, control = rows["source_length", 8], rows["shuffled_source", 8]
    assert control["gain"] == pytest.approx(control["loss"] - true["loss"])
    reported = findings_of([tmp_path]).comparisons[0].baseline.source_gains[8]
    assert (control["gain"], control["gain_low"], control["gain_high"]) == pytest.approx(reported)
    assert true["method"] == "learned_absolute/rope"
    clamped = posemb.evaluate(
        tmp_path,
        {"model.encoder.position_options.overflow": "clamp", "eval.protocols": "source_length"},
    )
    assert [(row["variant"], row["status"]) for row in clamped] == [
        ("encoder.overflow=clamp", "ok")
    ] * 2


@pytest.mark.parametrize(
    "config",
    [
        {"model.architecture": "encoder"},
        pytest.param({"data.objective": "prefix_lm"}, marks=pytest.mark.slow),
        pytest.param(SEQ2SEQ | {"data.objective": "span_corruption"}, marks=pytest.mark.slow),
        pytest.param(
            {
                "model.architecture": "encoder",
                METHOD: "deberta",
                "model.enhanced_mask_decoder": True,
                "eval.lengths": 8,
            },
            marks=pytest.mark.slow,
        ),
    ],
    ids=["masked", "prefix", "spans", "enhanced mask decoder"],
)
@pytest.mark.draws
def test_a_text_objective_trains_and_evaluates_again_to_the_same_rows(quick, tmp_path, config):
    rows = posemb.train(quick | config, tmp_path)
    assert {row["status"] for row in rows} == {"ok"}
    assert posemb.evaluate(tmp_path) == rows == RESULTS.read(tmp_path)


LEARNING = {
    "eval.targets": None,
    "model.width": 32,
    "train.batch_size": 32,
    "train.learning_rate": 0.01,
}
LEARNING |= {
    f"train.{key}": 300 for key in ("steps", "checkpoint_every", "validate_every", "log_every")
}


@pytest.mark.parametrize("architecture", ["decoder", "encoder_decoder"])
@pytest.mark.slow
def test_pairs_are_learned_and_exact_match_is_that_of_greedy_decoding(
    quick, tmp_path, capsys, architecture
):
    sources = [f"{a}{b}{c}".encode() for a in "abcdef" for b in "abcdef" for c in "abcdef"]
    (tmp_path / "a.tsv").write_bytes(b"".join(s + b"\t" + s[:0:-1] + b"\n" for s in sources))
    unseen = [s + b"a" for s in sources[::16]]
    (tmp_path / "b.tsv").write_bytes(
        b"".join(s + b"\t" + s[2:0:-1] + b"\n" for s in [*unseen, *sources[:20]])
    )
    config = (
        quick | LEARNING | {"data.source": tmp_path / "a.tsv", "model.architecture": architecture}
    )
    config |= {
        METHOD: "learned_absolute",
        "eval.lengths": (3, 4),
        "eval.protocols": "source_length",
    }
    held_out, empty = posemb.train(config, tmp_path / "run")
    assert held_out["exact_match"] > 0.9
    assert empty["status"] == "no_examples"
    longer = posemb.evaluate(tmp_path / "run", {"data.eval_source": tmp_path / "b.tsv"})[1]
    assert "that were trained on" in capsys.readouterr().err
    model, prompts = posemb.load(tmp_path / "run")[0], np.array([list(s) for s in unseen])
    ids, source = (
        np.full((len(unseen), 1), START),
        np.pad(prompts, ((0, 0), (0, 1)), constant_values=END),
    )
    if architecture == "decoder":
        ids, source = np.hstack([prompts, ids]), None
    for _ in range(3):
        ids = np.hstack([ids, model(ids, source)[:, -1:].argmax(-1)])
    assert longer["exact_match"] == np.mean(
        [row.tolist() == [s[2], s[1], END] for row, s in zip(ids[:, -3:], unseen, strict=True)]
    )


@pytest.mark.slow
def test_an_encoder_classifies_a_task(quick, tmp_path):
    task = {
        "data.source": "task:associative_recall",
        "data.symbols": 8,
        "train.length": 3,
        "eval.lengths": 3,
    }
    (row,) = posemb.train(
        quick | LEARNING | task | {"model.architecture": "encoder", "train.validation_targets": 30},
        tmp_path,
    )
    assert row["exact_match"] == row["accuracy"] > 0.9
    assert posemb.load(tmp_path)[0](np.array([[1, 2]])).shape == (1, 2, 8)


@pytest.mark.slow
@pytest.mark.draws
def test_passkey_is_also_reported_by_distance(quick, tmp_path):
    task = {
        "data.source": "task:passkey",
        "eval.targets": None,
        "eval.examples": 40,
        "train.length": 12,
    }
    rows = posemb.train(quick | task, tmp_path)
    bins = [b for b in DISTANCES.read(tmp_path) if b["length"] == 32]
    assert len(bins) > 4
    assert sum(b["examples"] for b in bins) == rows[-1]["examples"] == 40
    assert sum(b["loss"] * b["tokens"] for b in bins) / rows[-1]["tokens"] == pytest.approx(
        rows[-1]["loss"]
    )
    assert (tmp_path / "distances.png").exists()
