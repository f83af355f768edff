"""Published architectures and layer patterns as `model.*` keys, for any vocabulary and length."""

import math

from posemb import methods
from posemb.config.declaring import Flat, under
from posemb.config.load import checked, flatten
from posemb.config.method_options import declared_options, wraps
from posemb.config.rules import with_continuation
from posemb.config.schema import METHOD, OPTIONS, Settings, is_method_key
from posemb.config.values import fit
from posemb.errors import require, require_choice
from posemb.methods._building import built_in

TINY_SUFFIX = "-tiny"
TINY: Flat = {"model.width": 128, "model.layers": 2, "model.heads": 4}
TINY_WINDOW = 16  # a quarter of the default training length


def _preset(width: int, layers: int, heads: int, feed_forward_width: int, block: Flat) -> Flat:
    sizes = {"width": width, "layers": layers, "heads": heads}
    settings = sizes | {"feed_forward_width": feed_forward_width} | block
    return {f"model.{key}": value for key, value in settings.items()}


_GPT2: Flat = {
    "biases": "all",
    "tie_embeddings": True,
    "position_embedding_type": "learned_absolute",
}
_GPT_NEO = _GPT2 | {
    "biases": "not_qkv",
    "attention_scale": 1.0,
    "window": 256,
    "window_layers": "odd",
}
_LLAMA: Flat = {"norm": "rms", "activation": "swiglu", "position_embedding_type": "rope"}
_MIXTRAL = _LLAMA | {"kv_heads": 8, "experts": 8, "active_experts": 2, "position_options.base": 1e6}
_FOX_PRO = _LLAMA | {
    "position_embedding_type": "fox",
    "qk_norm": True,
    "kv_shift": "gated",
    "output_gate": "normed",
}
_T5: Flat = {
    "architecture": "encoder_decoder",
    "norm": "rms",
    "norm_epsilon": 1e-6,
    "activation": "relu",
    "attention_scale": 1.0,
    "tie_embeddings": True,
    "output_scale": 512**-0.5,
    "position_embedding_type": "relative",
    "position_options.num_buckets": 32,
    "position_options.max_distance": 128,
    "position_options.gain": 1.0,
}
_BERT = _GPT2 | {
    "architecture": "encoder",
    "norm_placement": "post",
    "norm_epsilon": 1e-12,
    "embedding_norm": True,
    "activation": "gelu_exact",
}
_DEBERTA = _BERT | {"norm_epsilon": 1e-7, "position_embedding_type": "deberta"}

PRESETS: dict[str, Flat] = {
    "gpt2": _preset(768, 12, 12, 3072, _GPT2),  # 124M
    "gpt_neo": _preset(2048, 24, 16, 8192, _GPT_NEO),  # 1.3B
    "llama2": _preset(4096, 32, 32, 11008, _LLAMA),  # 7B
    "mistral": _preset(4096, 32, 32, 14336, _LLAMA | {"kv_heads": 8, "window": 4096}),  # 7B v0.1
    "mixtral": _preset(4096, 32, 32, 14336, _MIXTRAL),  # 8x7B
    "phi3": _preset(3072, 32, 32, 8192, _LLAMA | {"window": 2047}),  # mini, 4k
    "fox_pro": _preset(1024, 24, 16, 2560, _FOX_PRO),  # 360M
    "t5": _preset(512, 6, 8, 2048, _T5),  # small
    "bert": _preset(768, 12, 12, 3072, _BERT),  # base
    "deberta": _preset(768, 12, 12, 3072, _DEBERTA),  # v3 base
}
# These presets mix windowed RoPE layers with global layers of the method named. They set no sizes.
PATTERNS = {"local_rope": "nope", "local_rope_temperature": "length_temperature"}
PERIOD = 4  # layers, as in Command A and Llama 4
NAMES = (*PRESETS, *(name + TINY_SUFFIX for name in PRESETS), *PATTERNS)


def with_preset(name: str, given: Flat) -> Flat:
    """Returns the preset's keys overridden by `given`, which must hold only keys the user set."""
    require_choice("model.preset", name, NAMES)
    given = checked(given)
    if name in PATTERNS:
        return _pattern(name, given) | given
    published = PRESETS[name.removesuffix(TINY_SUFFIX)]
    preset = dict(published)
    if name.endswith(TINY_SUFFIX):
        preset |= TINY | ({"model.window": TINY_WINDOW} if "model.window" in preset else {})
    if not _keeps_options(published, preset | given):
        preset = {key: value for key, value in preset.items() if not key.startswith(OPTIONS)}
    return preset | _in_proportion(published, preset | given) | given


def expanded(base: Flat, changes: Flat) -> tuple[Flat, Flat]:
    """Returns the config and its overrides, with `model.preset` replaced by the preset's keys."""
    name = (base | changes).get("model.preset")
    if name is None:
        return base, changes
    base, changes = ({k: v for k, v in f.items() if k != "model.preset"} for f in (base, changes))
    base = {key: value for key, value in base.items() if value is not None}
    if name in PATTERNS:
        given = base | {key: value for key, value in changes.items() if value is not None}
        if given.get(METHOD) != base.get(METHOD):  # the config's options were another method's
            given = {k: v for k, v in given.items() if k in changes or not k.startswith(OPTIONS)}
        changes = {k: v for k, v in changes.items() if not k.startswith((METHOD, OPTIONS))}
        return with_preset(name, _as_inner(given)), changes
    if not any(key.endswith("position_embedding_type") for key in changes):
        # The config's method overrides the preset's, so it inherits its options or wraps it.
        changes = {k: v for k, v in base.items() if is_method_key(k)} | changes
        base = {k: v for k, v in base.items() if not is_method_key(k)}
    sizes = {k: v for k, v in changes.items() if v is not None and not is_method_key(k)}
    preset = with_preset(name, base | sizes)
    # `shaw` and `fope` would inherit T5's options by name, but mean something else by them.
    if preset[METHOD] == "relative" and _is_replaced("relative", changes.get(METHOD)):
        preset = {k: v for k, v in preset.items() if k in base or not k.startswith(OPTIONS)}
    return preset, changes


def _as_inner(given: Flat) -> Flat:
    """Makes the method that the user chose the `inner` one, which serves the local layers."""
    if given.get(METHOD, "interleave") == "interleave":
        return given
    inner = flatten(under(given, OPTIONS), f"{OPTIONS}inner_options.")
    rest = {key: value for key, value in given.items() if not key.startswith((METHOD, OPTIONS))}
    return rest | inner | {f"{OPTIONS}inner": given[METHOD]}


def _pattern(name: str, given: Flat) -> Flat:
    settings = with_continuation(Settings.of(given))  # which may decide the length
    layers = settings.model.layers
    period = fit("every", settings.model.position_options.get("every") or min(layers, PERIOD), int)
    require(period <= layers, f"every={period} exceeds model.layers. Lower it.")
    require(period > 1, f"model.preset={name} needs model.layers of 2 or more. Raise it.")
    return {
        "model.window": max(settings.train.length // 4, 1),
        "model.window_layers": "L" * (period - 1) + "G",
        METHOD: "interleave",
        OPTIONS + "every": period,
        OPTIONS + "other": PATTERNS[name],
    }


def _in_proportion(published: Flat, flat: Flat) -> Flat:
    """Scales the preset's dependent sizes to the width and heads that the user chose."""
    width, heads = flat["model.width"], flat["model.heads"]
    hidden = published["model.feed_forward_width"] * width / published["model.width"]
    sizes: Flat = {"model.feed_forward_width": math.ceil(hidden)}
    if "model.kv_heads" in published:
        group = published["model.heads"] // published["model.kv_heads"]
        sizes["model.kv_heads"] = heads // math.gcd(heads, group)
    if "model.output_scale" in published:  # it makes up for the size of tied embeddings
        sizes["model.output_scale"] = width**-0.5 if flat["model.tie_embeddings"] else 1.0
    return sizes


def _keeps_options(published: Flat, flat: Flat) -> bool:
    """Whether a stack uses the preset's method, or one that is built on RoPE as that is."""
    model = Settings.of(flat).model
    if not any(map(model.follows, model.choices)):
        return False
    own, chosen = published[METHOD], flat[METHOD]
    return chosen == own or (_is_rotary(own) and _is_rotary(chosen))


def _is_rotary(spec: str) -> bool:
    return spec in methods.__all__ and "rotary_percentage" in declared_options(built_in(spec))


def _is_replaced(own: str, chosen: str | None) -> bool:
    """Whether another built-in method takes this one's place, and does not wrap it."""
    return chosen != own and chosen in methods.__all__ and not wraps(built_in(str(chosen)))
