"""Where two features meet, the model is the one that was asked for, or it is refused."""

import pytest

import posemb
from posemb.config.resolve import resolve
from posemb.data.tokenizers.base import ByteTokenizer
from posemb.evaluation.scorers import TransformerScorer
from posemb.experiment.backend_checks import backends_for
from posemb.experiment.plan import plan_evaluation
from posemb.experiment.request import Request
from posemb.models.parameters import parameters
from posemb.runs.variants import variants_of
from posemb.system import console
from tests.helpers import METHOD, OPTION, SMALL, checked_job

LOCAL = SMALL | {"model.layers": 6, "model.preset": "local_rope"}


def options_of(config, overrides=None):
    return resolve(config, overrides).settings.model.position_options


def test_a_wrapper_for_the_other_layers_wraps_what_they_had():
    logn = {OPTION + "other": "logn"}
    assert options_of(resolve(LOCAL).settings.flat, logn)["other_options.inner"] == "nope"
    assert options_of(LOCAL | logn)["other_options.inner"] == "nope"
    turned = resolve(LOCAL | {OPTION + "other": "rope", OPTION + "other_options.base": 500})
    assert options_of(turned.settings.flat, logn)["other_options.inner_options.base"] == 500
    assert options_of(turned.settings.flat, {OPTION + "other": "ntk"})["other_options.base"] == 500
    warm = resolve(LOCAL | {"model.preset": "local_rope_temperature"})
    assert options_of(warm.settings.flat, {OPTION + "other": "nope"}) == options_of(LOCAL)


def test_a_pattern_takes_the_configs_method_for_its_local_layers_and_follows_every():
    wrapped = options_of(LOCAL | {METHOD: "rope", OPTION + "base": 500})
    assert (wrapped["inner"], wrapped["inner_options.base"], wrapped["every"]) == ("rope", 500, 4)
    assert options_of(
        LOCAL | {METHOD: "rope", OPTION + "base": 5}, {METHOD: "alibi"}
    ) == options_of(LOCAL, {OPTION + "inner": "alibi"})
    assert resolve(LOCAL, {OPTION + "every": "6"}).settings.model.window_layers == "LLLLLG"


def test_a_wrapper_that_replaces_a_presets_rope_says_so(capsys):
    console.note_once.cache_clear()
    resolve({"model.preset": "llama2-tiny"}, {METHOD: "length_temperature"})
    assert "length_temperature wraps nope" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model.position_layers": "RM", "model.plain_rope_base": 1e4}, "true distances"),
        (
            {"model.architecture": "encoder_decoder", "model.cross_position": "after_source"},
            "numbers the keys",
        ),
    ],
)
def test_streaming_is_refused_where_it_cannot_renumber_even_inside_a_wrapper(config, message):
    method = {
        "model.decoder.position_embedding_type": "logn",
        "model.decoder.position_options.inner": "streaming",
    }
    with pytest.raises(posemb.UsageError, match=message):
        resolve(SMALL | {"model.layers": 2} | method | config).abstract_model()


def test_the_windowed_control_keeps_a_start_token_whatever_backend_was_named(tiny, tmp_path):
    changes = {"data.start_token": True, "model.attention_backend": "pallas"}
    job = checked_job(tiny, tmp_path, changes)
    scorer = TransformerScorer(job.model, parameters(job.model), None, False).windowed(8, 31)
    batch = job.plan.protocols["fixed_targets"].series.at(32).batch(0, 1)
    assert "pallas" not in backends_for(scorer.abstract_model, batch).values()


def test_a_tasks_default_problems_have_one_fingerprint_however_they_are_asked_for():
    def targets(changes):
        experiment = resolve({"data.source": "task:flip_flop", "eval.lengths": 64} | changes)
        experiment = experiment.with_tokenizer(ByteTokenizer())
        return plan_evaluation(experiment, None).protocols["by_length"].series.fingerprint

    other = {"data.task_options.ignore": 0.5}
    assert targets({}) == targets(other | {"eval.task_options.ignore": 0.8}) != targets(other)


def test_a_start_token_cannot_be_added_to_a_parent_that_has_no_row_for_it(run):
    with pytest.raises(posemb.UsageError, match=r"data\.start_token decides"):
        Request.of({"train.init_from": str(run), "data.start_token": True}, None, None)


def test_the_forgetting_curve_cannot_leave_out_a_start_token_that_every_row_gets(tiny, tmp_path):
    changes = {"data.start_token": True, "eval.protocols": "forgetting_curve"}
    changes |= {"eval.protocol_options.forgetting_curve.start_token": False}
    with pytest.raises(posemb.UsageError, match="opens every input"):
        checked_job(tiny, tmp_path, changes)


@pytest.mark.parametrize(
    ("alignment", "given", "expected"),
    [
        ("after_source", None, (16, 40)),
        ("aligned", None, (24, 24)),
        ("after_source", 20, (20, 20)),
        (None, None, (16, 24)),
    ],
)
def test_an_extension_starts_from_as_far_as_cross_attention_was_trained(alignment, given, expected):
    config = {"model.architecture": "encoder_decoder", "model.cross_position": alignment}
    trained = resolve(config | {"train.source_length": 16, "train.length": 24})
    yarn = {METHOD: "yarn", OPTION + "factor": 2, OPTION + "original_length": given}
    model = resolve(trained.settings.flat, yarn).settings.model
    stacks = (model.encoder, model.decoder)
    assert tuple(stack.position_options["original_length"] for stack in stacks) == expected


@pytest.mark.parametrize("name", ["step", "split", "eval_source"])
def test_a_changed_option_cannot_pass_for_a_checkpoint_or_a_text(tmp_path, name):
    (tmp_path / "mine.py").write_text(
        "from posemb.methods import RoPE\n"
        "class Mine(RoPE):\n"
        f"    def __init__(self, dims, rngs, {name}: int = 1): super().__init__(dims, rngs)\n"
    )
    trained = resolve({METHOD: f"{tmp_path}/mine.py:Mine", OPTION + name: 2})
    assert [variant.name for variant in variants_of(trained, trained.settings.model)] == [""]
    with pytest.raises(posemb.UsageError, match=f"option {name} cannot be changed.*Rename"):
        variants_of(resolve(trained.settings.flat, {OPTION + name: 3}), trained.settings.model)
