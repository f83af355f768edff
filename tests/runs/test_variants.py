import pytest

import posemb
from posemb.cli.main import main
from posemb.config.resolve import resolve
from posemb.runs.loading import open_model
from posemb.runs.results import RESULTS
from posemb.runs.variants import variants_of
from tests.helpers import METHOD, OPTION, flags, snapshot

BRIEF = {"eval.position_windows": 0}


def variants(**named):
    return {f"eval.variants.{n}.{k}": v for n, changes in named.items() for k, v in changes.items()}


def test_one_evaluation_compares_variants_on_the_same_targets(run, capsys):
    yarn = {METHOD: "yarn", OPTION + "factor": 4}
    listed = variants(yarn=yarn, local={"eval.mask": "window"})
    assert main(["eval", "--workdir", str(run), *flags(BRIEF | listed)]) == 0
    assert "Cost within the training length" in capsys.readouterr().out
    rows = RESULTS.read(run)
    loss = {(row["variant"].split(" ")[0], row["length"]): row["loss"] for row in rows}
    assert len({row["targets"] for row in rows}) == 1
    assert {row["variant"] for row in rows} >= {"", "local: window=8"}
    assert loss["local:", 8] == pytest.approx(loss["", 8], abs=1e-6)  # it hides nothing yet
    assert loss["local:", 32] != loss["", 32]
    alone = posemb.evaluate(run, BRIEF | yarn)
    assert [row["loss"] for row in alone] == [loss["yarn", 8], loss["yarn", 32]]


@pytest.mark.parametrize(
    ("mask", "sizes"),
    [("window", (8, None, None)), ("sinks", (4, 4, None)), ("block", (None, None, 4))],
)
def test_a_named_mask_is_sized_from_the_training_length(run, mask, sizes):
    model_config = open_model(run, {"eval.mask": mask}).variants[0].experiment.model_config
    assert (model_config.window, model_config.sinks or None, model_config.mask_block) == sizes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            variants(a={METHOD: "kerple"}),
            r"eval.variants.a: .*position.gain is not in the checkpoint",
        ),
        (variants(a={"eval.targets": 8}), "eval.targets"),
        (variants(a={"model.windw": 8}), "Did you mean 'model.window'"),
        (variants(a={METHOD: "rope"}), "changes nothing"),
        (variants(a={METHOD: "ntk"}) | {"eval.lengths": 32}, "Add 8 to eval.lengths"),
        ({"eval.mask": "window", "model.window": 4}, "adds nothing"),
        (variants(a={METHOD: "pose"}), "train.init_from"),
        (variants(a={METHOD: "longrope"}), "long_factor.*posemb search"),
    ],
)
def test_a_bad_variant_is_refused_before_any_work(run, tiny, tmp_path, change, message):
    before = snapshot(run)
    for attempt in (
        lambda: posemb.evaluate(run, change),
        lambda: posemb.train(tiny | change, tmp_path / "new"),
    ):
        with pytest.raises(posemb.UsageError, match=message):
            attempt()
    assert snapshot(run) == before
    assert not (tmp_path / "new").exists()


@pytest.mark.slow
def test_a_mask_for_evaluation_leaves_training_alone(run, tiny, tmp_path):
    masked = posemb.train(tiny | {"eval.mask": "block"}, tmp_path / "masked")
    expected = posemb.evaluate(run, {"model.mask_block": 4})
    assert [row | {"run": "run"} for row in masked] == expected


@pytest.mark.parametrize(
    "changes", [{"eval.mask": "sinks"}, {"eval.mask": "window"}, {METHOD: "streaming"}], ids=str
)
@pytest.mark.parametrize(
    ("window", "layers", "first"),
    [(None, "all", 16), (99, "all", 16), (99, "LG", 16), (3, "LG", 3)],
)
def test_under_a_mask_no_layer_sees_more_keys_than_in_training(changes, window, layers, first):
    trained = resolve({"train.length": 16, "model.window": window, "model.window_layers": layers})
    (variant,) = variants_of(resolve(trained.settings.flat, changes), trained.settings.model)
    sinks = 0 if changes == {"eval.mask": "window"} else 4
    masks = variant.experiment.abstract_model().stack.masks
    seen = [mask.causal_pairs(100) - mask.causal_pairs(99) for mask in masks]  # by the last query
    assert seen == [min(first + sinks, 16), 16]
