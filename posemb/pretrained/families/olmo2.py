"""OLMo 2: norms after each branch, and on queries and keys over all heads together."""

from posemb.config.declaring import Flat
from posemb.models.config import ModelConfig
from posemb.pretrained import rope, rope_export
from posemb.pretrained.families import _llama
from posemb.pretrained.fields import Fields
from posemb.pretrained.layout import Sources

PREFIX, START, END = "model.", None, 50279


def settings(fields: Fields) -> Flat:
    return block_settings(fields) | rope.settings(fields, length=2048)


def block_settings(fields: Fields) -> Flat:
    _llama.refuse_biases(fields)
    block = _llama.block_settings(fields, feed_forward_width=11008, vocabulary=50304, epsilon=1e-5)
    return block | {"norm_placement": "output", "qk_norm": "all_heads"}


def config(model_config: ModelConfig, flat: Flat) -> Flat:
    return _llama.block_config(model_config, "Olmo2ForCausalLM") | rope_export.config(
        model_config, flat
    )


def sources(model_config: ModelConfig) -> Sources:
    return _llama.sources(model_config, _llama.OUTPUT_NORMS)
