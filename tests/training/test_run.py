import json

import orbax.checkpoint as ocp
import pytest

import posemb
from posemb.cli.main import main
from posemb.data.batches import TrainingBatches
from posemb.models.parameters import parameters
from posemb.report import write
from posemb.report.curves import panels
from posemb.runs.checkpoints import Checkpoints
from posemb.runs.metrics import Metrics
from posemb.runs.results import RESULTS
from posemb.system.storage import children
from tests.helpers import METHOD, close, flags, snapshot, write_corpus


def history(workdir):
    return [record | {"tokens_per_second": 0} for record in Metrics(workdir).read()]


def weights(workdir):
    return parameters(posemb.load(workdir)[0])


@pytest.mark.draws
def test_a_run_leaves_its_record(run):
    names = {"config.json", "provenance.json", "tokenizer", "checkpoints", "metrics.jsonl"}
    names |= {
        "results.csv",
        "curves.png",
        "positions.csv",
        "positions.png",
        "corpus",
        "documents.csv",
    }
    assert {path.name for path in children(run)} == names
    assert [record["step"] for record in history(run)] == [2, 4, 6, 8, 10, 12]
    assert [record["step"] for record in history(run) if "validation_loss" in record] == [6, 12]
    assert (
        json.loads((run / "config.json").read_text())["model"]["position_options"]["pairing"]
        == "half"
    )


def test_training_learns_the_text(tiny, tmp_path):
    longer = {"train.steps": 150, "train.learning_rate": 0.02, "train.checkpoint_every": 150}
    # The text has 17 different bytes, so a model that ignored context could not get under 10.
    assert posemb.train(tiny | longer, tmp_path)[0]["perplexity"] < 4


def test_an_interrupted_run_resumes_to_the_same_weights_and_history(
    run, tiny, tmp_path, monkeypatch
):
    workdir, append = tmp_path / "broken", Metrics.append

    def interrupt(self, record):
        append(self, record)
        if record["step"] == 6:
            self.path.write_text(self.path.read_text() + '{"step": 8, "lo')
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Metrics, "append", interrupt)
        assert main(["train", "--workdir", str(workdir), *flags(tiny)]) == 130
    assert Checkpoints(workdir).latest() == 4
    assert main(["train", "--workdir", str(workdir), "--config", str(workdir / "config.json")]) == 0
    close(weights(workdir), weights(run), 0)
    assert history(workdir) == history(run)
    assert [row | {"run": "run"} for row in RESULTS.read(workdir)] == RESULTS.read(run)


def test_pmap_steps_per_call_and_micro_batches_change_only_rounding(run, tiny, tmp_path):
    posemb.train(tiny | {"train.micro_batches": 2, "train.parallelism": "pmap"}, tmp_path / "other")
    close(weights(tmp_path / "other"), weights(run), 1e-4)


def test_a_finished_run_is_neither_trained_nor_scored_again(run, tiny, monkeypatch):
    monkeypatch.setattr(TrainingBatches, "__call__", None)
    monkeypatch.setattr("posemb.evaluation.scoring.Scorer.__call__", None)
    before = snapshot(run)
    assert posemb.train(tiny, run) == RESULTS.read(run)
    assert snapshot(run) == before


def test_another_config_or_corpus_is_refused_and_nothing_is_overwritten(run, tiny, tmp_path):
    before = snapshot(run)
    for change, message in [
        ({"train.learning_rate": 0.1}, "train.learning_rate: 0.003 there, 0.1 here"),
        ({METHOD: "alibi"}, "'rope' there, 'alibi' here"),
        ({"data.source": write_corpus(tmp_path / "other", seed=1)}, "corpus .* differs"),
    ]:
        with pytest.raises(posemb.UsageError, match=message):
            posemb.train(tiny | change, run)
    assert snapshot(run) == before


def test_an_edited_or_missing_config_cannot_pass_old_weights_off_as_new(run, tiny):
    path = run / "config.json"
    path.write_text(path.read_text().replace('"steps": 12', '"steps": 150'))
    for attempt in (
        lambda: posemb.train(tiny | {"train.steps": 150}, run),
        lambda: posemb.evaluate(run),
    ):
        with pytest.raises(posemb.UsageError, match=r"was edited.*train\.steps: 12 there"):
            attempt()
    path.unlink()
    with pytest.raises(posemb.UsageError, match="holds other files"):
        posemb.train(tiny | {METHOD: "alibi"}, run)


@pytest.mark.slow
def test_labels_pool_seeds_and_nothing_else(run, tiny, tmp_path):
    def label(name, change):
        return posemb.train(tiny | change, tmp_path / name)[0]["label"]

    first = RESULTS.read(run)[0]["label"]
    assert label("seed", {"seed": 1, "train.log_every": 3}) == first
    assert label("rate", {"train.learning_rate": 0.01}) != first
    (panel,) = panels(write.report(write.find_runs([tmp_path]), tmp_path / "report").rows)
    assert [curve.name.partition(" [")[2] for curve in panel.curves] == [
        "learning_rate=0.01]",
        "learning_rate=0.003] (2 seeds)",
    ]


def test_a_non_finite_loss_names_its_step_and_keeps_the_last_checkpoint(tiny, tmp_path, capsys):
    (tmp_path / "m.py").write_text(
        "import jax.numpy as jnp, posemb\nfrom flax import nnx\n"
        "class Fuse(posemb.Position):\n"
        "    def __init__(self, dims, rngs):\n"
        "        super().__init__(dims, rngs)\n"
        "        self.mu = nnx.Param(jnp.zeros(()))\n"
        "    def constrain(self):\n"
        "        self.mu[...] += 1\n"
        "    def embed(self, x, at):\n"
        "        return x + jnp.where(self.mu[...] == 8 + 1, jnp.nan, 0)\n"
    )
    workdir, config = (
        tmp_path / "run",
        tiny | {METHOD: f"{tmp_path}/m.py:Fuse", "train.log_every": 4},
    )
    assert main(["train", "--workdir", str(workdir), *flags(config)]) == 1
    assert "not finite at step 10. The checkpoint of step 8 is kept" in capsys.readouterr().err
    assert weights(workdir)["decoder"]["position"]["mu"] == 8
    assert Metrics(workdir).read()[-1] == {"step": 10, "status": "non_finite"}
    assert [row["status"] for row in RESULTS.read(workdir)] == ["non_finite"] * 2


def test_a_failed_final_save_is_an_error_and_the_one_before_restores(
    tiny, tmp_path, monkeypatch, capsys
):
    save = ocp.CheckpointManager.save

    def full_disk(self, step, **arguments):
        if step == 12:
            raise OSError(28, "No space left on device")
        return save(self, step, **arguments)

    with monkeypatch.context() as patch:
        patch.setattr(ocp.CheckpointManager, "save", full_disk)
        assert main(["train", "--workdir", str(tmp_path), *flags(tiny)]) == 1
    assert "Could not save step 12" in capsys.readouterr().err
    assert posemb.evaluate(tmp_path)[0]["variant"] == "step=8"
