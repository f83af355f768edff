"""Random models that can be exported: each family, and each RoPE scaling."""

import jax
import numpy as np
from flax import nnx

from posemb.config.resolve import resolve
from posemb.models.parameters import parameters, rebuilder
from posemb.pretrained import open_checkpoint
from tests.pretrained.checkpoints import FIXTURES

TOKENS = np.random.default_rng(0).integers(256, size=(1, 40), dtype=np.int32)
NEOX = {"model.width": 32, "model.layers": 2, "model.heads": 4, "train.length": 16}
LLAMA = NEOX | {"model.norm": "rms", "model.activation": "swiglu", "model.kv_heads": 2}


def method(name, **options):
    chosen = {f"model.position_options.{option}": value for option, value in options.items()}
    return {"model.position_embedding_type": name} | chosen


def like(case):
    """A tiny checkpoint's config, without its scaling."""
    config = open_checkpoint(FIXTURES / case).config
    return {k: v for k, v in config.items() if not k.endswith(("factor", "original_length"))}


SCALINGS = {
    "rope": method("rope"),
    "linear": method("rope", seq_len_interpolation_factor=2.5, base=50),
    "ntk": method("ntk", factor=3, base=50),
    "dynamic_ntk": method("dynamic_ntk", factor=2, original_length=12),
    "yarn": method("yarn", factor=4, original_length=24, pairing="adjacent", base=50),
    "yarn_tuned": method(
        "yarn", factor=3, beta_fast=2, beta_slow=0.2, truncate=False, attention_factor=1.4
    ),
    "llama3": method("llama3", factor=8, low_freq_factor=0.5, high_freq_factor=2, base=50),
    "longrope": method("longrope", factor=3, long_factor="linear"),
    "mrrope": method("mrrope", factor=4, base=50, beta_fast=2, beta_slow=0.2),
    "p_rope": method("p_rope", proportion=0.5, factor=2, pairing="adjacent"),
}
WIDE_HEADS = {"model.heads": 2}
EXPORTS = {
    **{f"llama-{name}": LLAMA | scaling for name, scaling in SCALINGS.items()},
    **{
        f"neox-{name}": NEOX | WIDE_HEADS | scaling | partial
        for name, scaling in SCALINGS.items()
        for partial in [
            {} if name == "p_rope" else {"model.position_options.rotary_percentage": 0.5}
        ]
    },
    **{name: like(name) for name in ("mistral", "mpt")},
    **{
        f"{name}-yarn": like(name) | SCALINGS["yarn"]
        for name in ("qwen3", "smollm3", "olmo2", "gemma2", "gemma3_text")
    },
    "smollm3-window": like("smollm3-window"),
    "smollm3-from_windowed_qwen2": like("qwen2"),
    "olmo3-yarn": like("olmo3") | method("yarn", factor=4),
    "olmo3-ntk": like("olmo3") | method("ntk", factor=4),
    "gemma3_text-dynamic_ntk": like("gemma3_text") | SCALINGS["dynamic_ntk"],
    "phi3-longrope": like("phi3_mini") | SCALINGS["longrope"],
    "phi3-yarn": like("phi3_mini") | SCALINGS["yarn"],
    "phi3-linear": like("phi3_mini") | SCALINGS["linear"],
    "neox-unbiased_norms": NEOX | {"model.norm": "layer_no_bias"},
    "llama-listed": LLAMA
    | method("longrope", factor=3, short_factor=(1, 1.2, 1.5, 2), long_factor=(1.1, 2, 3, 5)),
    "llama-biased": LLAMA
    | {"model.biases": "qkv", "model.head_width": 6, "model.tie_embeddings": True}
    | {"model.activation": "geglu", "model.norm_epsilon": 0.02, "model.dropout": 0.1},
    "neox-adjacent": NEOX
    | method("rope", pairing="adjacent", rotary_percentage=0.75)
    | {"model.biases": "qkv", "model.parallel_residual": True, "model.activation": "gelu_exact"},
    "neox-tied": NEOX
    | {"model.biases": "all", "model.tie_embeddings": True, "model.activation": "relu"}
    | {"model.norm_epsilon": 0.02, "model.attention_scale": 8**-0.5},
}


def random_model(config):
    """A model with weights large enough for position to matter, and its resolved config."""
    experiment, draw = resolve(config), np.random.default_rng(0)
    model = nnx.eval_shape(experiment.build)

    def random(path, like):
        centre = float(path[-1].key == "scale")
        return jax.device_put(draw.normal(centre, 0.25, like.shape).astype(np.float32))

    return rebuilder(model)(
        jax.tree.map_with_path(random, parameters(model))
    ), experiment.settings.flat
