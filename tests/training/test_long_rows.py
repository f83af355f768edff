"""A row that is split over devices gives the losses and gradients of a whole one."""

import json

import pytest

import posemb
from posemb.attention.dispatch import attend_sides, encoded_sides
from posemb.attention.hooks import take
from posemb.attention.layout import lay_out
from posemb.attention.masks import Mask
from posemb.config.resolve import resolve
from posemb.experiment.backend_checks import check_attention
from posemb.runs.results import DOCUMENTS
from tests.helpers import METHOD, SMALL, flags, make, normal, write_corpus
from tests.processes import finish, launch, launch_pair
from tests.training.test_devices import CONFIG, assert_same_weights

SHARDS = "model.sequence_shards"
SMEAR = """
import posemb


class Smear(posemb.Position):
    def encode(self, q, k, x, at):
        return q, k + posemb.shift(k, at, None)[0], None
"""
SPREADS = {
    "four": (1, {SHARDS: 4, "train.batch_size": 2}),
    "two by two with fsdp": (1, {SHARDS: 2, "train.fsdp": True, "train.batch_size": 2}),
    "over two hosts": (2, {SHARDS: 4, "train.batch_size": 2}),
}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    root = tmp_path_factory.mktemp("alone")
    config = {k: v for k, v in CONFIG.items() if k not in ("model.dropout", "eval.examples")}
    config |= {"data.source": str(write_corpus(root / "text")), "data.packing": "documents"}
    config |= {METHOD: "fox", "model.heads": 4, "model.kv_shift": "keys", "train.batch_size": 2}
    config |= {"eval.lengths": (8, 30), "eval.targets": 64, "eval.position_windows": 2}
    posemb.train(config, root / "run")
    return config, root / "run"


@pytest.mark.slow
@pytest.mark.parametrize("spread", SPREADS)
def test_a_run_matches_that_of_one_device(alone, spread, tmp_path):
    (config, expected), (hosts, changes) = alone, SPREADS[spread]
    words = ("train", "--workdir", tmp_path, *flags(config | changes))
    for process in launch_pair(*words, devices=2) if hosts == 2 else [launch(*words, devices=4)]:
        finish(process)
    assert_same_weights(tmp_path, expected)
    for row, wanted in zip(DOCUMENTS.read(tmp_path), DOCUMENTS.read(expected), strict=True):
        assert (row["label"], row["tokens"]) == (wanted["label"], wanted["tokens"])
        assert row["nats"] / row["tokens"] == pytest.approx(
            wanted["nats"] / row["tokens"], abs=1e-5
        )


@pytest.mark.slow
def test_each_kind_of_method_has_the_losses_and_gradients_of_whole_rows():
    said = finish(launch(module="tests.training.on_shards", devices=4))
    errors = json.loads(said.splitlines()[-1])
    assert len(errors) == 8
    assert max(errors.values()) < 1e-5, errors


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({}, "devices"),
        ({"model.architecture": "encoder"}, "decoder"),
        ({"model.dropout": 0.1}, r"model\.dropout"),
        ({"model.experts": 4}, r"model\.experts"),
    ],
)
def test_what_cannot_be_split_is_refused(tmp_path, changes, named):
    with pytest.raises(posemb.UsageError, match=rf"model\.sequence_shards.*{named}"):
        posemb.train(SMALL | {SHARDS: 2} | changes, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_method_that_reads_across_shards_is_refused():
    with pytest.raises(posemb.UsageError, match=r"model\.sequence_shards.*mix_tokens"):
        resolve(SMALL | {SHARDS: 2, METHOD: "selective_rope"}).abstract_model()


def test_a_method_that_mixes_tokens_in_encode_is_refused(tmp_path):
    (tmp_path / "smear.py").write_text(SMEAR)
    experiment = resolve(SMALL | {SHARDS: 2, METHOD: f"{tmp_path}/smear.py:Smear"})
    with pytest.raises(posemb.UsageError, match=r"model\.sequence_shards"):
        check_attention(experiment, plan=None)


def test_a_kernel_without_sinks_refuses_a_shard_whose_row_has_them():
    method, q = make("nope"), normal(1, 16, 4, 8)
    layout = lay_out(method, Mask(True, window=4, sinks=2), q.shape)
    queries, keys, _ = encoded_sides(method, q, q, q, None, layout)
    with pytest.raises(posemb.UsageError, match="sinks"):
        attend_sides(method, take(queries, 8, 8), keys, None, backend="pallas")
