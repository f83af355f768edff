"""Fills in the defaults that follow from other keys, and refuses keys that do not go together."""

import io
import os
from typing import Any

from posemb.config.declaring import nest
from posemb.config.schema import BUILTIN, BYTES, KEYS, TEXT, Data, Model, Settings, Train
from posemb.config.tokens import with_tokens
from posemb.data import hub, records, tasks, tfds
from posemb.data.files import absolute
from posemb.data.objectives import ARCHITECTURES
from posemb.data.sources import short_names
from posemb.data.tokenizers.loading import HUB
from posemb.data.tokenizers.training import SIZED, TRAINED
from posemb.errors import UsageError, require, suggest
from posemb.evaluation.evaluator import default_protocols
from posemb.evaluation.windows import SCORED_PART
from posemb.models.config import WINDOW_PATTERNS
from posemb.system import user_code
from posemb.system.paths import is_remote
from posemb.system.text import format_of

MULTIPLES = (1, 2, 4, 8, 16)  # of the training length, at which a model is scored
ON_TEXT = {"decoder": "causal_lm", "encoder": "masked_lm", "encoder_decoder": "continuation"}
MIXER_PERIOD = 4  # layers, as in Qwen3.5 and Kimi Linear
# Only a target's first tokens need its source, so a small encoder-decoder learns to read that only
# from many short rows. Under a bias it also needs Muon: AdamW stalls on a plateau.
SHORT_ROWS, CONTINUATION_OPTIMIZER = {"length": 16, "batch_size": 64}, "muon"
OF_ATTENTION = (
    *("model.qk_norm", "model.kv_shift", "model.output_gate", "model.learned_sinks"),
    *("model.attention_dropout", "model.attention_softcap", "model.clip_qkv"),
    "eval.diagnostic_windows",
)
MASKS = ("model.window", "model.mask_block", "eval.mask")  # which also apply to a copy head
TASK_EXAMPLES, VOCABULARY = 256, 8192
TARGETS, SPAN_TARGETS, WINDOWS, WHOLE_WINDOWS = 8192, 32768, 32, 8


def completed(settings: Settings) -> Settings:
    for step in (
        with_continuation,
        _with_mixer,
        _with_model,
        _with_training,
        _with_objective,
        with_tokens,
        _with_data,
        _with_only_source,
        _with_evaluation,
    ):
        settings = step(settings)
    return settings


def _require_divides(part: str, size: int, whole: str, total: int) -> None:
    require(total % size == 0, f"{part}={size} does not divide {whole}={total}. Change either.")


def with_continuation(settings: Settings) -> Settings:
    """It must be the first step, since later ones no longer know which keys were given."""
    if objective_of(settings) != "continuation" or settings.train.init_from:
        return settings
    return settings.replace(train=continuation_defaults(settings.train))


def continuation_defaults(train: Train) -> dict[str, Any]:
    """Those that apply beside the keys that `train` was given."""
    given = train.model_fields_set
    defaults: dict[str, Any] = {"optimizer": CONTINUATION_OPTIMIZER}
    if not given & {"length", "source_length"}:
        defaults |= SHORT_ROWS
    return {name: value for name, value in defaults.items() if name not in given}


def _with_mixer(settings: Settings) -> Settings:
    model = settings.model
    is_causal = model.architecture == "decoder" and settings.data.objective != "prefix_lm"
    for name in ("mixer", "copy_head"):
        require(
            is_causal or not getattr(model, name),
            f"model.{name} serves only a causal decoder with no encoder. Unset it.",
        )
    if model.mixer is None:
        require(
            not (model.mixer_layers or model.mixer_options),
            "model.mixer_layers and model.mixer_options do nothing without model.mixer. Set that.",
        )
        return settings
    period = min(model.layers, MIXER_PERIOD)
    pattern = model.mixer_layers or ("M" * (period - 1) + "A" if period > 1 else "M")
    require(
        "M" in pattern and set(pattern) <= set("MA"),
        f"model.mixer_layers cannot be {pattern!r}. Give a pattern that repeats, of M (the mixer) "
        "and A (attention), with at least one M.",
    )
    require(
        set(pattern) == set(pattern[: model.layers]),
        f"model.mixer_layers={pattern} leaves these {model.layers} layers all of one kind. Raise "
        "model.layers, or shorten the pattern.",
    )
    settings = settings.replace(
        model={"mixer": user_code.absolute(model.mixer), "mixer_layers": pattern}
    )
    idle = () if settings.model.attention_blocks else OF_ATTENTION
    for key in idle if settings.model.attention_layers else (*idle, *MASKS):
        require(
            not settings.get(key),
            f"{key} does nothing while no block has attention. Unset it, or add an A to "
            "model.mixer_layers.",
        )
    return settings


def _with_model(settings: Settings) -> Settings:
    model = settings.model
    defaults: dict[str, Any] = {"kv_heads": model.heads, "feed_forward_width": 4 * model.width}
    for name, default in {"active_experts": 2, "balance_weight": 0.01}.items():
        defaults[name] = default if model.experts else None
        require(
            model.experts or getattr(model, name) is None,
            f"model.{name} does nothing without model.experts. Set that too.",
        )
    settings = settings.filled(model=defaults)
    model = settings.model
    if model.head_width is None:
        _require_divides("model.heads", model.heads, "model.width", model.width)
    _require_divides("model.kv_heads", model.kv_heads or model.heads, "model.heads", model.heads)
    require(
        (model.active_experts or 0) <= (model.experts or 0),
        f"model.active_experts={model.active_experts} exceeds model.experts={model.experts}. "
        "Change either.",
    )
    require(
        not model.parallel_residual or model.norm_placement not in ("post", "deep"),
        "model.parallel_residual has no sum between its branches for a norm to follow. "
        "Unset it, or set model.norm_placement to output, pre or sandwich.",
    )
    require(
        not model.cross_position or model.architecture == "encoder_decoder",
        "Only model.architecture=encoder_decoder has cross-attention. Unset model.cross_position.",
    )
    _check_shards(model)
    _check_masks(model)
    _check_position_layers(model)
    return settings


def _check_shards(model: Model) -> None:
    obstacles = {
        "it serves only a decoder": model.architecture != "decoder",
        "model.dropout and model.attention_dropout draw for whole rows": model.dropout
        or model.attention_dropout,
        "model.experts are balanced over whole rows": model.experts,
        "model.mixer and model.copy_head read whole rows": model.mixer or model.copy_head,
    }
    for reason, applies in obstacles.items():
        require(
            model.sequence_shards == 1 or not applies,
            f"model.sequence_shards must be 1 here, since {reason}.",
        )


def _check_masks(model: Model) -> None:
    layers = model.window_layers
    pattern = WINDOW_PATTERNS.get(layers, layers)
    require(
        set(pattern) <= set("LG"),
        f"model.window_layers cannot be {layers!r}. Choose all, even or odd, or a pattern of local "
        "and global layers that repeats, such as LLLG.",
    )
    require(
        model.window or layers == "all",
        f"model.window_layers={layers} does nothing without model.window. "
        "Set a window, or model.window_layers=all.",
    )
    require(
        "L" in model.letters(pattern) or not model.window,
        f"Layers count from 0, so model.window_layers={layers} leaves none of these "
        f"{model.depth} with attention under a window. Change it.",
    )
    require(
        not model.global_window or "G" in model.letters(pattern),
        f"model.window_layers={layers} leaves no layer for model.global_window. Unset that.",
    )
    require(
        not model.sinks or model.window or model.mask_block,
        "model.sinks does nothing while every token is visible. Set model.window, or unset it.",
    )


def _check_position_layers(model: Model) -> None:
    pattern = model.position_layers or "M"
    require(
        not model.position_layers or ("M" in model.letters(pattern) and set(pattern) <= set("MRN")),
        f"model.position_layers cannot be {pattern!r}. Give a pattern that repeats, of M (the "
        f"method), R (plain RoPE) and N (none), with an M among these {model.depth} layers, "
        "in one that has attention.",
    )
    require(
        ("R" in model.letters(pattern)) == (model.plain_rope_base is not None),
        "model.plain_rope_base is the base of the R layers in model.position_layers. Set both "
        "or neither.",
    )


def default_warmup(steps: int) -> int:
    return steps // 10


def _with_training(settings: Settings) -> Settings:
    train, is_wsd = settings.train, settings.train.schedule == "wsd"
    require(
        is_wsd or train.decay_fraction is None, "train.decay_fraction needs train.schedule=wsd."
    )
    require(
        not train.fsdp or train.parallelism == "jit",
        "pmap keeps whole weights on each device. Unset train.fsdp or train.parallelism.",
    )
    _require_divides(
        "train.micro_batches", train.micro_batches, "train.batch_size", train.batch_size
    )
    # A published model's folder records it as a run of no steps.
    require(train.steps or train.init_from, "train.steps must be above 0, not 0.")
    require(
        (train.warmup_steps or 0) < max(train.steps, 1),
        f"train.warmup_steps={train.warmup_steps} must be below train.steps={train.steps}. "
        "Change either.",
    )
    defaults = {
        "warmup_steps": default_warmup(train.steps),
        "decay_fraction": 0.2 if is_wsd else None,
    }
    return settings.filled(train=defaults).replace(
        train={"optimizer": user_code.absolute(train.optimizer)}
    )


def objective_of(settings: Settings, trained: str | None = None) -> str:
    """`trained` is the objective of the model's weights, which it keeps on plain text."""
    data = settings.data
    if data.objective:
        return data.objective
    if data.source.startswith(tasks.PREFIX):
        return "task"
    is_table = format_of(data.source) in records.TABLES and not data.text_key
    if is_table or data.target_source or data.source_key or data.target_key:
        return "pairs"
    return trained if trained in TEXT else ON_TEXT[settings.model.architecture]


def _with_objective(settings: Settings) -> Settings:
    name, source = objective_of(settings), settings.data.source
    is_task = source.startswith(tasks.PREFIX)
    require(
        is_task == (name == "task"),
        f"data.objective={name} cannot read data.source={source}. Unset it.",
    )
    require(
        settings.model.architecture in ARCHITECTURES[name],
        f"The objective {name} needs model.architecture={' or '.join(ARCHITECTURES[name])}.",
    )
    defaults = {}
    for key, only in ((key, declared.only) for key, declared in KEYS.items() if declared.only):
        if name in only.objectives:
            defaults[key] = only.default
        else:
            require(
                settings.get(key) is None,
                f"{key} does nothing for {source if is_task else name}. Unset it.",
            )
    source_length = settings.train.length if name in ("continuation", "pairs") else None
    settings = settings.filled(**nest(defaults))
    return settings.filled(data={"objective": name}, train={"source_length": source_length})


def _is_path(source: str) -> bool:
    return source != BUILTIN and not source.startswith(tasks.PREFIX) and not _has_splits(source)


def _has_splits(source: str) -> bool:
    return source.startswith(tfds.PREFIX) or hub.is_dataset(source)


def _located(source: str) -> str:
    return absolute(source) if _is_path(source) else source


def _with_data(settings: Settings) -> Settings:
    data = settings.data
    require(
        not is_remote(data.cache_dir or ""),
        "data.cache_dir must be a local folder, since its files are mapped into memory.",
    )
    _check_sources(data)
    length = settings.train.length
    require(
        not data.splice or 4 <= length <= (data.splice_reach or length),
        "data.splice needs a train.length of at least 4, and at most data.splice_reach. "
        "Change either.",
    )
    changes: dict[str, Any] = {
        name: absolute(value)
        for name, value in vars(data).items()
        if value and (name.endswith("_dir") or (name.endswith("source") and _is_path(value)))
    }
    if data.sources:
        changes["sources"] = tuple((_located(name), weight) for name, weight in data.sources)
        require(
            len(dict(changes["sources"])) == len(data.sources),
            "data.sources names one source twice. Keep one.",
        )
    if data.source.startswith(tasks.PREFIX):
        require(data.tokenizer == BYTES, "A task is written in bytes. Unset data.tokenizer.")
        changes["source"] = tasks.PREFIX + user_code.absolute(
            data.source.removeprefix(tasks.PREFIX)
        )
    return settings.replace(data=changes | _tokenizer_keys(data.tokenizer, data.vocabulary_size))


def _check_sources(data: Data) -> None:
    source, other, third = (
        data.source,
        data.eval_source or BUILTIN,
        data.validation_source or BUILTIN,
    )
    require(
        not data.sources or source == BUILTIN,
        "data.sources takes the place of data.source. Unset one.",
    )
    for location in filter(hub.is_dataset, data.locations):
        hub.Dataset.of(location)  # refuses a malformed name
    in_tfds = any(one.startswith(tfds.PREFIX) for one in data.locations)
    has_files = any(_is_path(one) or hub.is_dataset(one) for one in data.locations)
    for name, is_used, needed in (
        ("split", any(map(_has_splits, data.weights)), "data.source=tfds:NAME or hf:NAME"),
        ("eval_split", _has_splits(other), "data.eval_source=tfds:NAME or hf:NAME"),
        ("validation_split", _has_splits(third), "data.validation_source=tfds:NAME or hf:NAME"),
        ("data_dir", in_tfds, "a source tfds:NAME"),
        ("encoding", has_files, "a source made of files"),
        ("token_type", has_files, "a source made of files"),
        ("long_length", data.long_weight, "data.long_weight"),
        ("splice_reach", data.splice, "data.splice"),
        ("eval_text_key", other != BUILTIN, "data.eval_source"),
        ("target_source", _is_path(source), "a file as data.source"),
        ("eval_target_source", _is_path(other), "a file as data.eval_source"),
        ("validation_target_source", _is_path(third), "a file as data.validation_source"),
    ):
        require(
            is_used or getattr(data, name) is None,
            f"data.{name} does nothing without {needed}. Unset it.",
        )
    mixed = [("sources", name) for name, _ in data.sources or ()]
    for name, value in (("eval_source", other), ("validation_source", third), *mixed):
        require(
            not value.startswith(tasks.PREFIX),
            f"data.{name} cannot be a task. Give text or pairs, or train on the task.",
        )
    require(
        not (data.validation_source and data.validation_documents),
        "data.validation_source takes the place of data.validation_documents. Unset one.",
    )
    has_records = (
        not data.target_source
        or (data.eval_source and not data.eval_target_source)
        or (data.validation_source and not data.validation_target_source)
    )
    require(
        has_records or not (data.source_key or data.target_key),
        "Parallel files have no keys. Unset data.source_key and data.target_key.",
    )
    try:
        io.TextIOWrapper(io.BytesIO(), data.encoding or "utf-8")
    except (LookupError, ValueError):
        raise UsageError(
            f"data.encoding cannot be {data.encoding!r}. Give Python's name for a text "
            "encoding, such as cp1252, shift_jis or utf-16-le."
        ) from None


def _with_only_source(settings: Settings) -> Settings:
    """Accepts a source as `data.sources` has it, or by its short name."""
    data, wanted = settings.data, settings.eval.only_source
    if wanted is None:
        return settings
    is_given = data.validation_source if settings.eval.split == "validation" else data.eval_source
    require(
        len(data.weights) > 1 and not is_given,
        "eval.only_source needs a split that is held out of several data.sources. Unset it.",
    )
    named = dict(zip(short_names(list(data.weights)), data.weights, strict=True))
    location = named.get(wanted) or _located(wanted)
    require(
        location in data.weights,
        f"eval.only_source={wanted} is not one of data.sources. {suggest(wanted, named)}",
    )
    return settings.replace(eval={"only_source": location})


def _tokenizer_keys(name: str, size: int | None) -> dict[str, Any]:
    if name in SIZED:
        require(
            size is None or size > 256 or name not in ("bpe", "unigram"),
            f"data.vocabulary_size must be from 257 for {name}, which holds every byte.",
        )
        return {"vocabulary_size": size or VOCABULARY}
    require(size is None, f"data.vocabulary_size is only for {', '.join(SIZED)}. Unset it.")
    if name in (BYTES, *TRAINED) or name.startswith(HUB):
        return {}
    require(
        "/" in name or "." in name or os.path.exists(name),
        f"data.tokenizer cannot be {name!r}. {suggest(name, (BYTES, *TRAINED))} It may also "
        "be a path, or hf:NAME.",
    )
    return {"tokenizer": absolute(name)}


def _with_evaluation(settings: Settings) -> Settings:
    options, train, objective = settings.eval, settings.train, str(settings.data.objective)
    lengths = options.lengths or tuple(train.length * n for n in MULTIPLES)
    protocols = options.protocols or default_protocols(objective, settings.model.architecture)
    shortest = lengths[0]
    require(
        objective != "span_corruption" or 3 <= train.length <= shortest,
        "span_corruption needs a train.length of at least 3, and no eval.lengths below it.",
    )
    require(
        (options.stride or 0) <= shortest,
        f"eval.stride={options.stride} would skip tokens at length {shortest}. Lower it.",
    )
    require(
        shortest <= max(train.length, train.source_length or 0) or not options.variants,
        "A variant may cost something within the training length. "
        f"Add {train.length} to eval.lengths, to show that.",
    )
    require(
        (options.targets_per_window or 0) <= shortest,
        f"eval.targets_per_window={options.targets_per_window} exceeds the shortest length, "
        f"{shortest}. Lower it.",
    )
    require(
        settings.data.eval_source is None or options.split == "test",
        "data.eval_source takes the place of the test split, so it cannot go with "
        "eval.split=validation. Unset one of them.",
    )
    # Enough for an interval, also where a few long windows would hold the usual number.
    enough = [TARGETS, WINDOWS * (options.targets_per_window or shortest // 4)]
    if objective in ("causal_lm", "prefix_lm") and not options.targets_per_window:
        enough = [SPAN_TARGETS, WINDOWS * (lengths[-1] // SCORED_PART)]
    if {"nonoverlapping", "sliding"} & set(protocols):
        enough.append(WHOLE_WINDOWS * lengths[-1])
    defaults = {
        "targets": max(enough) if objective in TEXT else None,
        "examples": TASK_EXAMPLES if objective == "task" else None,
    }
    protocols = tuple(dict.fromkeys(map(user_code.absolute, protocols)))
    return settings.filled(eval=defaults).replace(eval={"lengths": lengths, "protocols": protocols})
