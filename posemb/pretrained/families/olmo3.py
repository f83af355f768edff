"""OLMo 3: OLMo 2 with a window in three layers of four. Only the others are scaled."""

from posemb.config.declaring import Flat
from posemb.models.config import ModelConfig
from posemb.pretrained import rope
from posemb.pretrained.families import _llama, _local_global, olmo2
from posemb.pretrained.fields import Fields

PREFIX, START, END = olmo2.PREFIX, olmo2.START, olmo2.END
BASE = 500000.0
sources = olmo2.sources


def settings(fields: Fields) -> Flat:
    block = olmo2.block_settings(fields)
    if fields.raw(rope.BASE, BASE) != BASE and not fields.raw(rope.NEW):
        fields.refuse(
            rope.BASE,
            "transformers 4 gives it to the local layers too and transformers 5 does not, so "
            "give each kind of layer its base under rope_parameters",
        )
    return block | _local_global.settings(
        fields, block["layers"], every=4, length=2048, base=BASE, local_base=BASE
    )


def config(model_config: ModelConfig, flat: Flat) -> Flat:
    written = _llama.block_config(model_config, "Olmo3ForCausalLM") | _local_global.config(
        model_config, flat
    )
    local_base = model_config.plain_rope_base or BASE
    if not written[rope.BASE] == local_base == BASE:
        plain, scaling = {"rope_type": "default"}, written.pop("rope_scaling")
        written["rope_parameters"] = {
            _llama.GLOBAL: (scaling or plain) | {rope.BASE: written.pop(rope.BASE)},
            _llama.LOCAL: plain | {rope.BASE: local_base},
        }
    return written
