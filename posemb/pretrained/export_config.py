"""Finds the family whose config.json can express a model, or says why none can.

Each family writes the nearest config that it has. Reading that back shows what would be lost, so
a setting that no family knows of is refused without being listed anywhere.
"""

import math
from typing import Any

from posemb.config.declaring import Flat, under
from posemb.config.schema import METHOD, OPTIONS, Settings
from posemb.errors import require
from posemb.models.config import ModelConfig
from posemb.pretrained import families, rope, rope_export

CANNOT = "No family that posemb writes can express this model."
LEAVE_LOGITS_ALONE = (
    *("dtype", "matmul_precision", "attention_backend", "remat"),
    *("dropout", "attention_dropout"),
)
FOLLOW_OTHERS = ("active_experts", "balance_weight", "classes")
# Maps a setting of ours to other values that can express it, by storing zeros as the extra biases.
HELD_BY = {
    ("biases", "none"): ("qkv", "all"),
    ("biases", "qkv"): ("all",),
    ("biases", "not_qkv"): ("all",),
    ("norm", "layer_no_bias"): ("layer",),
}


def config_json(model_config: ModelConfig, flat: Flat) -> dict[str, Any]:
    """Returns the config of the first family by name that fits, so a Llama is not a Mistral."""
    architecture = flat["model.architecture"]
    require(
        architecture == "decoder",
        f"{CANNOT}\n  model.architecture={architecture}: posemb exports only decoder-only models",
    )
    mixer = flat["model.mixer"]
    require(not mixer, f"{CANNOT}\n  model.mixer={mixer}: posemb imports hybrids, but exports none")
    configs = {
        name: {"model_type": name} | write(model_config, flat)
        for name in families.NAMES
        if (write := getattr(families.find(name), "config", None))
    }
    lost = {name: _obstacles(model_config, flat, config) for name, config in configs.items()}
    norms = {"model.norm", "model.norm_placement"}  # these say best which family was meant
    name = min(lost, key=lambda name: (len(norms & lost[name].keys()), len(lost[name])))
    heading = f"{CANNOT} The nearest is {name}:"
    reasons = [f"{key}={flat[key]}: {why}" for key, why in lost[name].items()]
    require(not reasons, "\n  ".join([heading, *reasons]))
    return configs[name]


def loaded_by(config: dict[str, Any]) -> str:
    """The versions of transformers that read this config.json as it is meant.

    Versions 5.0 to 5.12 give all of OLMo 3's layers one RoPE, and 4 ignores `rope_parameters`.
    """
    if config["model_type"] == "olmo3" and config.get("rope_parameters"):
        return "Only transformers 5.13 and later"
    if config["model_type"] == "olmo3" and config.get("rope_scaling"):
        return "Only transformers 4.57, or 5.13 and later,"
    return "transformers"


def _obstacles(model_config: ModelConfig, flat: Flat, config: dict[str, Any]) -> dict[str, str]:
    """Maps each config key whose value this config.json would lose to the reason."""
    imported = families.translate(config)[1]
    reasons = {
        f"model.{name}": why for name, why in _block_obstacles(model_config, imported).items()
    }
    if imported[METHOD] in rope.METHODS.values():
        reasons |= rope_export.obstacles(model_config, flat, imported)
    elif imported[METHOD] != flat[METHOD]:
        reasons[METHOD] = f"it has {imported[METHOD]}"
    else:
        chosen = [name for name, value in under(flat, OPTIONS).items() if value]
        reasons |= {OPTIONS + name: "it has no such option" for name in chosen}
    if flat["data.objective"] == "prefix_lm":
        reasons["data.objective"] = "its mask is always causal"
    return reasons


def _block_obstacles(model_config: ModelConfig, imported: Flat) -> dict[str, str]:
    given = {name: value for name, value in under(imported, "model.").items() if value is not None}
    model = Settings.of(imported).model.filled(kv_heads=model_config.heads)
    written = ModelConfig.of_model(model, model_config.vocabulary)
    ours, theirs = _meaning(model_config), _meaning(written)
    reasons = {
        name: "it has no such setting" if name not in given else f"it would have {given[name]}"
        for name, value in ours.items()
        if name not in LEAVE_LOGITS_ALONE + FOLLOW_OTHERS and not _holds(name, value, theirs[name])
    }
    if "window" in reasons:
        reasons.pop("window_layers", None)
    if "head_width" in reasons:
        reasons["head_width"] = "its heads share the width equally"
        if model_config.attention_scale is None:
            reasons.pop("attention_scale", None)
    if "kv_heads" in reasons:
        reasons["kv_heads"] = "it has a key and a value for every head"
    if model_config.width % model_config.heads:
        reasons["heads"] = "its heads must divide the width"
    return reasons


def _meaning(model_config: ModelConfig) -> dict[str, Any]:
    """Returns the config's fields in a canonical form, so that equivalent settings are equal."""
    layers = range(model_config.layers)
    return vars(model_config) | {
        "attention_scale": model_config.attention_scale or model_config.head_width**-0.5,
        "window_layers": tuple(model_config.mask(True, n).window for n in layers),
        "position_layers": tuple(map(model_config.position_kind, layers)),
    }


def _holds(name: str, ours: Any, theirs: Any) -> bool:
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=1e-7)  # the same in float32
    return ours == theirs or theirs in HELD_BY.get((name, ours), ())
