"""Every key of the block, against a float64 model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy.special import log_softmax

import posemb
from posemb.config.resolve import resolve
from posemb.models import loss
from posemb.models.parameters import named, parameters, rebuilder
from tests.helpers import SMALL, close, model_config, small_model, tokens
from tests.models.reference import Reference

FAMILIES = {
    "mixtral": {
        **{"norm": "rms", "activation": "swiglu", "kv_heads": 1, "head_width": 6},
        **{"experts": 4, "window": 3, "window_layers": "odd", "sinks": 2, "qk_norm": True},
    },
    "neox": {
        **{"parallel_residual": True, "biases": "all", "activation": "gelu_exact"},
        **{"norm_placement": "sandwich", "mask_block": 3, "norm_epsilon": 0.1},
    },
    "gemma_olmo_mpt": {
        **{"norm_placement": "output", "qk_norm": "all_heads", "norm": "layer_no_bias"},
        **{"attention_softcap": 1.5, "output_softcap": 2.0, "clip_qkv": 2.0},
        **{"embedding_scale": 4.0, "learned_sinks": True, "tie_embeddings": True},
    },
    "fox_pro_granite": {
        **{"kv_shift": "gated", "qk_norm": True, "output_gate": "normed", "norm": "rms"},
        **{"residual_scale": 0.3},
    },
    "t5": {
        **{"architecture": "encoder_decoder", "norm_placement": "deep", "activation": "geglu"},
        **{"attention_scale": 0.6, "tie_embeddings": True, "output_scale": 0.25},
    },
    "bert": {
        **{"architecture": "encoder", "norm_placement": "post", "activation": "relu"},
        **{"embedding_norm": True, "biases": "not_qkv", "window": 2, "sinks": 4},
    },
}
# Each option, and the others that it needs.
SINGLE = [
    *(({"activation": a}, {}) for a in ("gelu_exact", "relu", "swiglu", "geglu")),
    *(({"biases": biases}, {}) for biases in ("qkv", "not_qkv", "all")),
    *(({"norm_placement": placement}, {}) for placement in ("post", "sandwich", "output", "deep")),
    *(({key: True}, {}) for key in ("parallel_residual", "qk_norm", "tie_embeddings")),
    *(({key: 3}, {}) for key in ("head_width", "mask_block", "window", "experts")),
    *(({key: 0.5}, {}) for key in ("norm_epsilon", "output_scale", "attention_scale")),
    *(({"window_layers": layers}, {"window": 3}) for layers in ("even", "odd")),
    *(({"sinks": 2}, {key: 2}) for key in ("window", "mask_block")),
    *(({"active_experts": active}, {"experts": 3}) for active in (1, 3)),
    *(({"kv_shift": shifted}, {}) for shifted in ("keys", "keys_and_values")),
    ({"kv_shift": "keys"}, {"qk_norm": True, "kv_heads": 1}),
    ({"kv_shift": "keys_and_values"}, {"architecture": "encoder_decoder"}),
    *(({key: 0.5}, {}) for key in ("clip_qkv", "output_softcap", "embedding_scale")),
    ({"attention_softcap": 0.5}, {"architecture": "encoder_decoder"}),
    ({"learned_sinks": True}, {"architecture": "encoder_decoder"}),
    ({"qk_norm": "all_heads"}, {"qk_norm": True, "kv_heads": 1}),
    ({"norm_placement": "output"}, {"parallel_residual": True}),
    *(({"norm": norm}, {}) for norm in ("rms", "layer_no_bias")),
    ({"embedding_norm": True}, {}),
    ({"output_gate": True}, {"architecture": "encoder_decoder"}),
    ({"kv_shift": "gated"}, {"qk_norm": "all_heads", "kv_heads": 1}),
    ({"residual_scale": 0.5}, {}),
    ({"parallel_residual": True}, {"architecture": "encoder_decoder"}),
]


def config(options):
    return {f"model.{key}": value for key, value in options.items()}


def checked_logits(options, length=11):
    options = {"layers": 2} | options
    model, ids = small_model("alibi", **config(options)), tokens(2, length)
    source = tokens(2, 7, seed=1) if model.source_stack else None
    found = jax.jit(lambda values: rebuilder(model)(values)(ids, source))(parameters(model))
    expected = Reference(model, options).logits(ids[1], None if source is None else source[1])
    close(found[1], expected, 1e-4)
    return expected


@pytest.mark.parametrize("family", FAMILIES)
def test_combined_options_match_a_float64_model(family):
    checked_logits(FAMILIES[family])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", "bert", "gemma_olmo_mpt"])
def test_long_inputs_match_a_float64_model(family):
    checked_logits(FAMILIES[family], length=200)


@pytest.mark.slow
@pytest.mark.parametrize(("option", "needed"), SINGLE, ids=str)
def test_each_option_matches_a_float64_model_and_changes_the_result(option, needed):
    options = {"layers": 2} | needed
    before = Reference(small_model("alibi", **config(options)), options).logits(
        tokens(2, 11)[1], tokens(2, 7, seed=1)[1] if "architecture" in needed else None
    )
    assert np.abs(checked_logits(needed | option) - before).max() > 3e-4


def test_the_chunked_loss_honours_the_output_cap(monkeypatch):
    monkeypatch.setattr(loss, "chunk_tokens", lambda vocabulary: 4)
    options, ids = {"layers": 1, "output_softcap": 1.0}, tokens(1, 11)
    model = small_model("alibi", **config(options))
    expected = -log_softmax(Reference(model, options).logits(ids[0, :-1]), -1)
    found = jax.jit(lambda: model.score(ids[:, :-1], ids[:, 1:]).nats)()
    close(found[0], expected[np.arange(10), ids[0, 1:]])


def test_deep_norm_shrinks_all_but_the_query_and_key_matrices():
    options = config({"norm_placement": "deep", "layers": 2, "width": 64})
    weights = named(parameters(posemb.build(SMALL | options).decoder.blocks[0]))
    for name in (name for name in weights if name.endswith("kernel")):
        beta = 1 if name.startswith(("attention.query", "attention.key")) else 16**-0.25
        assert np.std(weights[name]) == pytest.approx(0.02 * beta, rel=0.05)


@pytest.mark.parametrize("dtype", [pytest.param("float32", marks=pytest.mark.slow), "bfloat16"])
def test_weights_may_be_stored_in_bfloat16(dtype):
    options = FAMILIES["mixtral"] | {"active_experts": 4, "biases": "all", "tie_embeddings": True}
    options["layers"], ids = 2, tokens(1, 6)
    model = small_model("alibi", **config(options | {"dtype": dtype}))
    model = rebuilder(model)(jax.tree.map(lambda x: x.astype(jnp.bfloat16), parameters(model)))
    found = jax.jit(lambda: model(ids))()
    assert found.dtype == jnp.float32
    close(found[0], Reference(model, options).logits(ids[0]), 1e-4 if dtype == "float32" else 0.15)


def test_a_model_of_mixtrals_size_is_described_without_being_allocated():
    options = {"width": 4096, "layers": 2, "heads": 32, "kv_heads": 8, "vocabulary_size": 32000}
    options |= {"feed_forward_width": 14336, "experts": 8, "norm": "rms", "activation": "swiglu"}
    sizes = named(parameters(nnx.eval_shape(resolve(config(options)).build)))
    layer = sum(x.size for name, x in sizes.items() if name.startswith("decoder.blocks.0."))
    # All 32 layers give the published count.
    assert sum(x.size for x in sizes.values()) + 30 * layer == 46_702_792_704


def test_flops_count_active_experts_gates_and_each_layers_own_mask():
    options = {
        "position_embedding_type": "nope",
        "head_width": 3,
        "activation": "swiglu",
        "experts": 5,
        "active_experts": 2,
    }
    sizes = model_config(
        width=8,
        layers=2,
        heads=2,
        kv_heads=1,
        feed_forward_width=32,
        window=2,
        window_layers="odd",
        sinks=1,
        **options,
    )
    matrices = 2 * (2 * 8 * 6 + 2 * 8 * 3 + 2 * 3 * 8 * 32 + 8 * 5)
    pairs = (1 + 2 + 3 + 4) + (1 + 2 + 3 + 3)
    assert sizes.stack_flops(4, True) == 2 * (4 * matrices + 2 * 6 * pairs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"balance_weight": 0.1}, "balance_weight does nothing"),
        ({"active_experts": 1}, "active_experts does nothing"),
        ({"experts": 2, "active_experts": 3}, "exceeds"),
        ({"experts": 1, "active_experts": 1}, "model.experts"),
        ({"experts": 2, "balance_weight": -1.0}, "model.balance_weight"),
        ({"sinks": 4}, "sinks does nothing"),
        ({"window_layers": "even"}, "does nothing without model.window"),
        ({"window_layers": "odd", "window": 4}, "count from 0"),
        ({"dropout": 1.0}, "model.dropout"),
        ({"attention_dropout": -0.1}, "model.attention_dropout"),
        ({"attention_scale": 0.0}, "model.attention_scale"),
        ({"output_softcap": 0.0}, "model.output_softcap"),
        ({"qk_norm": "whole"}, "all_heads"),
        ({"parallel_residual": True, "norm_placement": "post"}, "pre or sandwich"),
        ({"activation": "swish"}, "swiglu"),
        ({"kv_shift": True}, "keys, keys_and_values"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(posemb.UsageError, match=message):
        resolve(SMALL | config(options))
