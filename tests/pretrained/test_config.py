"""What the importer makes of config.json, and what it refuses."""

import json

import pytest

from posemb.config.resolve import resolve
from posemb.errors import UsageError
from posemb.models.parameters import count, parameters
from posemb.pretrained import export_config, families, open_checkpoint
from tests.pretrained.checkpoints import FIXTURES, GONE, PUBLISHED, copy_of

OPTION = "model.position_options."
CONFIGS = json.loads((FIXTURES / "configs.json").read_text())


def translated(case, **edits):
    values = json.loads((FIXTURES / case / "config.json").read_text()) | edits
    return families.translate({name: v for name, v in values.items() if v is not GONE})[1]


def scaled(**fields):
    return {"rope_parameters": fields}


@pytest.mark.parametrize(
    ("case", "edits", "message"),
    [
        ("llama", {"model_type": "falcon"}, "model_type='falcon'.*bloom, gemma2"),
        ("llama", {"model_type": "_llama"}, "model_type='_llama'"),
        ("llama", {"model_type": GONE}, "model_type=None"),
        ("llama", {"logit_softcap": 30}, "logit_softcap=30: posemb does not know"),
        ("llama", {"auto_map": {"AutoModel": "code.Model"}}, "auto_map.*code of its own"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config.*quantized"),
        ("llama", {"hidden_act": "gelu"}, 'hidden_act="gelu": posemb implements silu'),
        ("llama", {"attention_bias": True}, "attention_bias=true.*mlp_bias"),
        ("llama", {"mlp_bias": True}, "mlp_bias=true.*attention_bias"),
        ("llama", {"sliding_window": 4}, "sliding_window=4"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved=true"),
        ("llama", {"is_causal": False}, "is_causal=false"),
        ("llama", {"hidden_size": 0}, "hidden_size must be above 0"),
        ("llama", {"num_attention_heads": "many"}, "num_attention_heads cannot be 'many'"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5.*whole heads"),
        ("llama", {"rope_theta": 10.0}, "rope_theta=10.0: transformers would use 50"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling=.*keep only"),
        # With both sections, transformers reads the older, whose base is then its default.
        ("llama", {"rope_scaling": {"rope_type": "default"}}, "rope_scaling=.*keep only"),
        ("llama", {"rope_parameters": [1]}, "rope_parameters must be a JSON object"),
        ("llama", scaled(rope_type="mrope"), 'rope_parameters.rope_type="mrope"'),
        ("llama", scaled(rope_type="linear"), "rope_parameters.factor cannot be None"),
        ("llama", scaled(factor=2.0), "rope_parameters.factor=2.0"),
        ("llama", scaled(rope_type="yarn", factor=2, ramp=1), "rope_parameters.ramp=1"),
        (
            "llama",
            scaled(rope_type="dynamic", factor=2, original_max_position_embeddings=8),
            "original_max_position_embeddings=8: transformers would use 16",
        ),
        ("gpt_neox-sequential", {"rope_theta": 5.0}, "rope_theta=5.0: transformers would use 70"),
        ("gpt_neox", {"attention_bias": False}, "attention_bias=false"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention=true"),
        ("gpt2", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("gpt_neo", {"attention_layers": ["local"]}, "attention_layers.*each of the 2 layers"),
        ("mistral", {"layer_types": ["full_attention"] * 2}, "layer_types"),
        ("qwen2", {"use_sliding_window": False}, "layer_types.*use_sliding_window"),
        ("qwen3", {"attention_bias": True}, "attention_bias=true"),
        ("qwen3_5_text", {"hidden_act": "gelu_new"}, 'hidden_act="gelu_new"'),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate=false"),
        ("qwen3_5_text", {"layer_types": ["sliding_attention"] * 3}, "layer_types.*linear_att"),
        ("qwen3_5", {"text_config": {"num_experts": 8}}, "text_config.num_experts=8"),
        ("qwen3_5", {"tie_word_embeddings": False}, "text_config.tie_word_embeddings=true"),
        ("granitemoehybrid", {"num_local_experts": 4}, "num_local_experts=4.*shared expert"),
        ("granitemoehybrid", {"num_local_experts": GONE}, "num_local_experts.*must be 0"),
        ("granitemoehybrid", {"time_step_limit": [0.0, 0.1]}, "time_step_limit="),
        ("granitemoehybrid", {"mamba_conv_bias": False}, "mamba_conv_bias=false"),
        ("granitemoehybrid", {"mamba_proj_bias": True}, "mamba_proj_bias=true"),
        ("granitemoehybrid", {"mamba_d_head": 3}, "mamba_d_head=3.*only 8"),
        ("granitemoehybrid", {"position_embedding_type": "alibi"}, 'type="alibi"'),
        ("smollm3", {"no_rope_layers": [1, 0]}, "no_rope_layers=.*cover the 3 layers"),
        ("smollm3", {"no_rope_layers": GONE, "no_rope_layer_interval": 1}, "interval=1"),
        ("olmo3-yarn", {"rope_theta": 1e6}, "rope_theta=1000000.0: transformers 4 gives"),
        ("olmo3", scaled(rope_type="yarn", factor=2), r"rope_parameters=.*full_attention.*does$"),
        ("gemma3_text", scaled(rope_type="default", rope_theta=9), "rope_parameters="),
        ("olmo3", {"rope_scaling": {"rope_type": "linear", "factor": 2}}, "rope_scaling="),
        ("olmo3", {"layer_types": ["sliding_attention"] * 4}, "layer_types.*needs a full"),
        ("gemma2", {"sliding_window_size": 9}, "sliding_window_size=9"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention=true"),
        ("gemma3_text", {"attn_logit_softcapping": 50}, "attn_logit_softcapping=50"),
        ("gemma3_text", {"rope_local_base_freq": 9}, "rope_local_base_freq=9.*only 7"),
        ("gemma3_text", {"original_max_position_embeddings": 8}, "original_max_pos"),
        (
            "gemma3_text",
            scaled(sliding_attention={"rope_type": "linear"}),
            'rope_parameters.sliding_attention.rope_type="linear"',
        ),
        ("gemma3", {"text_config": {"novel": 1}}, "text_config.novel=1"),
        ("gemma3", {"text_config": {"final_logit_softcapping": 9}}, "text_config.final_logit"),
        ("gemma3", {"tie_word_embeddings": False}, "text_config.tie_word_embeddings=true"),
        ("mpt", {"attn_config": {"alibi_bias_max": 16}}, "attn_config.alibi_bias_max=16"),
        ("mpt", {"attn_config": {"qk_ln": True}}, "attn_config.qk_ln=true"),
        ("mpt", {"expansion_ratio": 2}, "expansion_ratio=2"),
        ("bloom", {"apply_residual_connection_post_layernorm": True}, "apply_residual"),
        ("t5", {"num_decoder_layers": 1}, "num_decoder_layers=1"),
        ("t5", {"dense_act_fn": "tanh"}, 'dense_act_fn="tanh"'),
    ],
    ids=str,
)
def test_a_field_that_could_change_the_result_is_refused_by_name(case, edits, message):
    with pytest.raises(UsageError, match=message):
        translated(case, **edits)


def test_all_refused_fields_are_named_at_once(tmp_path):
    folder = copy_of("llama", tmp_path, hidden_act="tanh", novel=1, **scaled(rope_type="axial"))
    with pytest.raises(UsageError) as refusal:
        open_checkpoint(folder)
    heading, *lines = str(refusal.value).splitlines()
    assert str(folder) in heading
    named = [line.strip().partition("=")[0] for line in lines]
    assert named == ["hidden_act", "novel", "rope_parameters.rope_type"]


def test_harmless_fields_change_nothing():
    harmless = {"attention_dropout": 0.5, "torch_dtype": "float16", "top_k": 5, "pruned_heads": {}}
    assert translated("llama", **harmless) == translated("llama")


def test_older_spellings_mean_the_same():
    bloom = {"hidden_size": GONE, "n_embed": 24, "n_head": GONE, "num_attention_heads": 6}
    assert translated("bloom", **bloom) == translated("bloom")
    assert translated("gpt_neo", attention_layers=GONE) == translated("gpt_neo")
    for case in ("t5", "t5_gated"):
        assert translated(case, dense_act_fn=GONE, is_gated_act=GONE) == translated(case)
    both = {"rope_theta": 70, "partial_rotary_factor": 0.75}
    assert translated("gpt_neox-sequential", **both) == translated("gpt_neox-sequential")


YARN = {"factor": 4.0, "original_max_position_embeddings": 32768}


@pytest.mark.parametrize("family", ["llama", "olmo3", "gemma3_text"])
def test_one_scaling_may_be_written_in_both_spellings(family):
    old = {"model_type": family, "rope_theta": 5e5, "rope_scaling": YARN | {"type": "yarn"}}
    new = YARN | {"rope_type": "yarn", "rope_theta": 5e5}
    both = old | {"rope_parameters": new if family == "llama" else {"full_attention": new}}
    assert families.translate(both) == families.translate(old)


def test_an_unscaled_olmo_3_may_have_one_section_for_all_layers():
    plain = {"rope_type": "default", "rope_theta": 70}
    nested = scaled(full_attention=plain, sliding_attention=plain)
    assert translated("olmo3", **scaled(**plain)) == translated("olmo3", **nested)


LLAMA_3 = {"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 8192}
LLAMA_3 |= {"low_freq_factor": 1, "high_freq_factor": 4}
ADDED_YARN = {"rope_scaling": YARN | {"rope_type": "yarn"}}


def stating(family, longest, **fields):
    return {"model_type": family, "max_position_embeddings": longest} | fields


# The lengths are those of the publishers' reports and model cards.
@pytest.mark.parametrize(
    ("values", "trained", "unscaled"),
    [
        pytest.param(stating("llama", 131072, rope_scaling=LLAMA_3), 131072, 8192, id="Llama 3.1"),
        pytest.param(CONFIGS["allenai/Olmo-3.1-32B-Instruct"], 65536, 8192, id="OLMo 3"),
        pytest.param(CONFIGS["microsoft/Phi-4-mini-instruct"], 131072, 4096, id="Phi-4-mini"),
        pytest.param(CONFIGS["google/gemma-3-4b-it"], 131072, None, id="Gemma 3"),
        pytest.param(CONFIGS["Qwen/Qwen3-8B"], 32768, None, id="Qwen3"),
        pytest.param(stating("qwen3", 131072, **ADDED_YARN), 32768, 32768, id="Qwen3 with YaRN"),
        pytest.param(
            stating("qwen3_5_text", 131072, **ADDED_YARN), 32768, 32768, id="Qwen3.5 with YaRN"
        ),
        pytest.param(
            stating("granitemoehybrid", 32768, num_local_experts=0), 32768, None, id="Granite 4"
        ),
        pytest.param(stating("qwen2", 131072), 32768, None, id="Qwen2.5"),
        pytest.param(stating("mistral", 32768, sliding_window=4096), 8192, None, id="Mistral v0.1"),
        pytest.param(stating("mistral", 32768, sliding_window=None), 32768, None, id="v0.2"),
        pytest.param(stating("mistral", 1024000, sliding_window=None), 131072, None, id="NeMo"),
    ],
)
def test_the_training_length_is_the_one_last_trained_at(values, trained, unscaled):
    config = families.translate(values)[1]
    assert (config["train.length"], config.get(OPTION + "original_length")) == (trained, unscaled)


def test_t5_sets_every_option_of_its_method():
    config = translated("t5")
    assert {key for key in resolve(config).settings.flat if key.startswith(OPTION)} <= config.keys()
    assert None not in config.values()


def test_a_value_that_a_method_refuses_is_blamed_on_the_checkpoint(tmp_path):
    scaling = scaled(rope_type="longrope", short_factor=[1], long_factor=[2])
    with pytest.raises(UsageError, match=r"Cannot import .*short_factor needs 4 numbers"):
        open_checkpoint(copy_of("llama", tmp_path, **scaling))


def test_start_and_end_tokens(tmp_path):
    def tokens(folder):
        checkpoint = open_checkpoint(folder)
        return checkpoint.start_token, checkpoint.end_tokens

    assert tokens(FIXTURES / "t5") == (0, (2,))
    assert tokens(copy_of("llama", tmp_path)) == (1, (2,))
    assert tokens(copy_of("llama", tmp_path, bos_token_id=None, eos_token_id=None)) == (None, ())
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    assert tokens(copy_of("llama", tmp_path)) == (1, (2, 7))
    assert tokens(copy_of("llama", tmp_path, bos_token_id=272)) == (None, (2, 7))


def test_a_default_token_outside_the_vocabulary_is_not_used(tmp_path):
    folder = copy_of("gpt2", tmp_path, bos_token_id=GONE, eos_token_id=GONE)  # 50,256 of 272
    checkpoint = open_checkpoint(folder)
    assert (checkpoint.start_token, checkpoint.end_tokens) == (None, ())


def test_damaged_generation_settings_are_refused(tmp_path):
    (copy_of("gpt2", tmp_path) / "generation_config.json").write_text("{")
    with pytest.raises(UsageError, match=r"generation_config\.json"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("name", ["full_attn_mod", "interpolate_factor"])
def test_the_fields_of_phi_4_mini_are_read_at_its_values_only(name):
    assert translated("phi3-longrope", **{name: 1}) == translated("phi3-longrope")
    with pytest.raises(UsageError, match=f"{name}=2: posemb implements only 1"):
        translated("phi3-longrope", **{name: 2})


@pytest.mark.parametrize("name", CONFIGS)
def test_a_published_config_is_read_and_written_back(name):
    config = families.translate(CONFIGS[name])[1]
    experiment = resolve(config)
    written = export_config.config_json(experiment.model_config, experiment.settings.flat)
    assert written["model_type"] == CONFIGS[name].get("text_config", CONFIGS[name])["model_type"]
    assert families.translate(written)[1] == config


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_a_published_config_has_the_parameters_that_transformers_counts(name):
    model = resolve(families.translate(CONFIGS[name])[1]).abstract_model()
    assert count(parameters(model)) == PUBLISHED["parameters"][name]


@pytest.mark.parametrize(
    ("layers", "first", "pattern"), [(2, 1, "odd"), (3, 0, "all"), (3, 1, "GLL"), (5, 3, "GGGLL")]
)
def test_windowed_layers_become_the_shortest_pattern(layers, first, pattern):
    edits = {"layer_types": GONE, "num_hidden_layers": layers, "max_window_layers": first}
    assert translated("qwen2", **edits)["model.window_layers"] == pattern
