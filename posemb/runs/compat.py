"""What runs of earlier releases meant. No other file knows of an earlier release.

Each function upgrades what was read from one file, in memory. The tables record the past, so an
entry is never changed or removed.

- Format 1 was written by release 0.1.0.
- Format 2 has `format_version` in provenance.json too, and its hash of a user's file covers the
  local modules that the file imports.
"""

from collections.abc import Mapping
from typing import Any

from etils import epath

from posemb.errors import require
from posemb.system.storage import read_json
from posemb.system.user_code import UserCode

FORMAT, VERSION_KEY = 2, "format_version"

# What every run did before each of these keys existed. A label leaves out a key with this value, so
# adding a key changes no label. A new key that decides weights needs an entry, unless that is None.
EARLIER_KEYS: dict[str, Any] = {
    "model.learned_sinks": False,
    "model.embedding_scale": 1.0,
    "model.residual_scale": 1.0,
    "model.output_gate": False,
    "model.copy_head": False,
    "data.start_token": False,
    "data.special_tokens": False,
    "train.optimizer": "adamw",
    "train.data_order": 0,
}
# The same for keys that only some objectives have.
EARLIER_CORPUS_KEYS: dict[str, Any] = {"data.overlap": "score"}
EARLIER_TEXT_KEYS: dict[str, Any] = {"data.split_by": "size", "data.rows": "documents"}
# The same for methods' options.
EARLIER_OPTIONS: dict[str, Any] = {"other": "nope", "ungated_heads": 0, "first_ungated_layer": 0}
# Options' defaults that have changed, by class. Labels never showed these values, and still do not.
EARLIER_DEFAULTS: dict[str, dict[str, Any]] = {
    "Relative": {"num_buckets": 32, "max_distance": 128, "gain": 1.0},
    "CoPE": {"max_positions": 64},
    "Shaw": {"max_distance": 16},
    "Sandwich": {"width": None, "first_frequency": 1},
    "SelfExtend": {"group_size": 8},
}
# The columns that earlier tables lack. They read as blank.
LATER_COLUMNS = {
    "results.csv": {"devices", "attention", "metric", "metric_value", "options"},
    "evaluator_metrics.csv": {"kind"},
}


def config(flat: Mapping[str, Any], where: object) -> dict[str, Any]:
    """Upgrades the dotted keys of a config.json."""
    version = _version(flat, where)
    flat = {key: value for key, value in flat.items() if key != VERSION_KEY}
    return _from_format_1(flat) if version == 1 else flat


def provenance(record: dict[str, Any], where: object) -> dict[str, Any]:
    if _version(record, where) == 1 and (parent := record["parent"]) and "config" in parent:
        config = _from_format_1(parent["config"])
        # A parent's tokens were not recorded. For most objectives, its config gives them.
        tokens = config["train.steps"] * config["train.batch_size"] * config["train.length"]
        is_known = (
            config["data.objective"] in ("causal_lm", "masked_lm")
            and " at step " not in parent["label"]
        )
        return record | {
            "parent": parent
            | {"config": config, "tokens": tokens if is_known else 0, "flops": None}
        }
    return record


def trained_text(record: dict[str, Any], folder: epath.Path) -> dict[str, Any]:
    """Upgrades the corpus/trained.json of the run in `folder`."""
    if "ancestors" not in record:
        data = read_json(folder / "config.json")["data"]
        # There was one list of digests for all ancestors, and no count of held-out documents.
        digests = record["inherited"]
        merged: dict[str, Any] = {
            "digests": digests,
            "count": len(digests) // 16,
            "entry": None,
            "held_out": {},
        }
        held_out = {name: data.get(f"{name}_documents") for name in ("test", "validation")}
        record = record | {"held_out": held_out, "ancestors": [merged] if digests else []}
    by_size = {"split_by": "size"}
    return by_size | record | {"ancestors": [by_size | run for run in record["ancestors"]]}


def generation(
    stored: dict[str, Any], parent: Mapping[str, Any] | None, start: int | None, end: int | None
) -> dict[str, Any]:
    """A tokenizer's settings for generation. `parent` is the config of the run's parent."""
    if stored or not parent or parent["train.steps"]:
        return stored
    return {"bos_token_id": start, "eos_token_id": end}  # a published parent's were not stored


def is_recorded_code(code: UserCode, digest: str | None) -> bool:
    """Whether a run's hash is of this code. Format 1 hashed the file without its imports."""
    return digest in (code.digest, UserCode(code.path, code.content).digest)


def recorded(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """A recipe as provenance.json and labels have it, which a new key or option leaves as it is."""
    unrecorded = (*EARLIER_KEYS.items(), *EARLIER_TEXT_KEYS.items(), ("model.sinks", 0))
    kept: dict[str, Any] = {}
    for key, value in recipe.items():
        option = key.rpartition(".")[2] if "position_options." in key else None
        if (option, value) == ("long_factor", "linear"):
            kept[key] = None
        elif (option, value) not in [*EARLIER_OPTIONS.items()] and (key, value) not in unrecorded:
            kept[key] = value
    return kept


def earlier_defaults(method: type) -> dict[str, Any]:
    for base in method.__mro__:
        if base.__module__.startswith("posemb.") and base.__name__ in EARLIER_DEFAULTS:
            return EARLIER_DEFAULTS[base.__name__]
    return {}


def _from_format_1(flat: dict[str, Any]) -> dict[str, Any]:
    earlier = dict(EARLIER_KEYS)
    if flat.get("data.objective") != "task":
        earlier |= EARLIER_CORPUS_KEYS
    if flat.get("data.objective") not in ("task", "pairs"):
        earlier |= EARLIER_TEXT_KEYS
    flat = earlier | flat
    # longrope with no factors was linear interpolation, and streaming implied no sinks.
    flat |= {k: "linear" for k, v in flat.items() if k.endswith(".long_factor") and v is None}
    methods = [v for k, v in flat.items() if k.endswith(("embedding_type", ".inner", ".other"))]
    if "streaming" in methods and flat.get("model.sinks") is None:
        flat["model.sinks"] = 0
    return flat | _earlier_targets(flat)


def _earlier_targets(flat: dict[str, Any]) -> dict[str, Any]:
    """A window of `fixed_targets` scored as many targets at every length."""
    protocols, lengths = flat.get("eval.protocols") or (), flat.get("eval.lengths")
    is_used = any(name == "fixed_targets" or ":" in name for name in protocols)
    shares = {"causal_lm": None, "prefix_lm": None, "masked_lm": flat.get("data.mask_rate")}
    if (
        not (is_used and lengths)
        or flat.get("eval.targets_per_window")
        or flat["data.objective"] not in shares
    ):
        return {}
    rate = shares[flat["data.objective"]]
    return {
        "eval.targets_per_window": max(round(rate * lengths[0] / 2) if rate else lengths[0] // 4, 1)
    }


def _version(record: Mapping[str, Any], where: object) -> int:
    version = record.get(VERSION_KEY, 1)
    require(
        version in range(1, FORMAT + 1),
        f"{where} has format version {version!r}, and this posemb reads up to {FORMAT}. "
        "Upgrade posemb.",
    )
    return version
