"""SmolLM3: Llama with no position term in every fourth layer."""

from posemb.config.declaring import Flat
from posemb.models.config import ModelConfig
from posemb.pretrained import rope, rope_export
from posemb.pretrained.families import _llama
from posemb.pretrained.families._shared import as_published, pattern
from posemb.pretrained.fields import Fields

PREFIX, START, END = "model.", 128000, 128001
sources = _llama.sources


def settings(fields: Fields) -> Flat:
    fields.ignore("max_window_layers")  # left from Qwen2's config; transformers does not read it
    block = _llama.block_settings(
        fields,
        feed_forward_width=11008,
        vocabulary=128256,
        width=2048,
        layers=36,
        heads=16,
        kv_heads=4,
        tied=True,
    )
    turned = _rope_layers(fields, block["layers"])
    return {
        **block,
        **_llama.bias_settings(fields),
        **_llama.switched_window(fields, block["layers"], None, lambda n: not turned[n]),
        "position_layers": None if all(turned) else pattern("NM"[one] for one in turned),
        **as_published(rope.settings(fields, length=32768, base=2e6), {}, adds_yarn=True),
    }


def _rope_layers(fields: Fields, layers: int) -> list[bool]:
    every = fields.size("no_rope_layer_interval", 4)
    # Despite its name, 1 here means RoPE. transformers reads no further than the last layer.
    listed = fields.get("no_rope_layers", tuple[int, ...] | None)
    turned = [bool(one) for one in listed or [(n + 1) % every for n in range(layers)]][:layers]
    if len(turned) == layers and any(turned):
        return turned
    name = "no_rope_layers" if listed else "no_rope_layer_interval"
    fields.refuse(name, f"it must cover the {layers} layers, and give RoPE to at least one")
    return [True] * layers


def config(model_config: ModelConfig, flat: Flat) -> Flat:
    return {
        **_llama.block_config(model_config, "SmolLM3ForCausalLM"),
        **_llama.bias_config(model_config),
        **_llama.switched_window_config(model_config),
        "no_rope_layers": [
            int(model_config.position_kind(n) != "N") for n in range(model_config.layers)
        ],
        **rope_export.config(model_config, flat),
    }
