"""The `data.*` keys: their types, their defaults, and the values that cannot work."""

import dataclasses
import io
import os
from typing import Any, Literal

from posemb import plugins
from posemb.data import objectives, tasks, tfds
from posemb.data.files import absolute
from posemb.data.sources import BUILTIN, Rows
from posemb.data.splits import SplitBy
from posemb.data.tokenizers.loading import BYTES, HUB
from posemb.data.tokenizers.training import SIZED, TRAINED
from posemb.errors import UsageError, require, require_positive, suggest
from posemb.paths import is_remote

# These leave the trained weights as they are.
FREE_DATA_KEYS = (
    *("data.eval_source", "data.eval_target_source", "data.eval_split", "data.eval_text_key"),
    *("data.cache_dir", "data.overlap"),
)
# A run identifies its corpus and tokenizer by content, so these may change if the files move.
SOURCE_KEYS = (
    *("data.source", "data.target_source", "data.split", "data.data_dir", "data.encoding"),
    *("data.text_key", "data.source_key", "data.target_key", "data.rows", "data.tokenizer"),
    *("data.validation_source", "data.validation_target_source", "data.validation_split"),
    "data.special_tokens",
)
PATH_KEYS = (
    *("data.source", "data.target_source", "data.eval_source", "data.eval_target_source"),
    *("data.validation_source", "data.validation_target_source", "data.data_dir", "data.cache_dir"),
)
DEFAULT_VOCABULARY, LARGEST_VOCABULARY = 8192, 1 << 22


@dataclasses.dataclass(frozen=True)
class Data:
    """What the model reads."""

    source: str = BUILTIN
    """A file, a folder, a glob, `tfds:NAME`, `task:NAME`, or `builtin` for Python's standard
    library."""
    eval_source: str | None = None
    """Text or pairs to evaluate on in place of the test split."""
    split: str | None = None
    """The TFDS split of `data.source`, or a slice such as `train[:10%]`. Unset, it is `train`."""
    eval_split: str | None = None
    """The TFDS split of `data.eval_source`. Unset, it is `test`."""
    validation_source: str | None = None
    """Text or pairs to use as the validation split."""
    validation_split: str | None = None
    """The TFDS split of `data.validation_source`. Unset, it is `validation`."""
    data_dir: str | None = None
    """The folder of TFDS datasets. Unset, it is `$TFDS_DATA_DIR` or `~/tensorflow_datasets`."""
    text_key: str | None = None
    """The key, column or feature that holds a document. Unset, it is `text`."""
    eval_text_key: str | None = None
    """The same for `data.eval_source`, if it differs."""
    encoding: str | None = None
    """The encoding of files that have no byte-order mark. Unset, it is UTF-8."""
    rows: Rows | None = None
    """Whether the records of a file are `documents`, or the `lines` of one document. Unset, it is
    `auto`, which joins them if they keep their line endings and many are blank, as in WikiText."""
    split_by: SplitBy | None = None
    """How documents are held out: by a `hash` of each, or at even steps of rank by `size`, which
    any added file shifts. Unset, it is `hash`."""
    overlap: Literal["skip", "score"] | None = None
    """What evaluation and validation do with passages that were trained on. Unset, it is `skip`.
    Use `score` to compare with figures that others measured on the whole of a benchmark."""
    test_documents: int | None = None
    """Documents, or distinct sources of pairs, held out for the test. Unset, it is about a tenth of
    them, more in a small corpus, and at most 10,000."""
    validation_documents: int | None = None
    """The same for validation, which needs at least 1."""
    tokenizer: str = BYTES
    """`bytes`, `characters`, `words`, `whitespace`, `bpe`, `unigram`, `wordpiece`, a path, or
    `hf:NAME`."""
    vocabulary_size: int | None = None
    """The most tokens that `words`, `bpe`, `unigram` or `wordpiece` may have. Unset, it is 8,192,
    and it can be at most 4,194,304."""
    max_tokens: int | None = None
    """Trains on only this many first tokens of the text."""
    packing: Literal["concatenate", "documents"] | None = None
    """With `documents`, attention never crosses from one document of a row to the next. Unset, it
    is `concatenate`. It applies to `causal_lm` and `masked_lm`."""
    start_token: bool | None = None
    """Opens every row that a decoder reads with a start token. Unset, it is on for a task and for
    a published model whose tokenizer adds one, and a fine-tuned model follows its parent."""
    special_tokens: bool | None = None
    """Reads text that spells one of a loaded tokenizer's special tokens, such as `</s>`, as that
    token. Unset, it is on, and a fine-tuned model follows its parent."""
    cache_dir: str | None = None
    """A local folder for tokenised text. Unset, it is `$POSEMB_CACHE_DIR` or
    `~/.cache/posemb/data`."""
    objective: objectives.Name | None = None
    """What the model predicts. Unset, it follows from the source and the architecture."""
    mask_rate: float | None = None
    """The share of tokens that `masked_lm` and `span_corruption` hide. Unset, it is 0.15."""
    mean_span: float | None = None
    """The mean length of a span in `span_corruption`. Unset, it is 3."""
    symbols: int | None = None
    """How many letters a task uses, from 2 to 26. Unset, it is 16."""
    min_length: int | None = None
    """The shortest problem of a task in training. Unset, it is the shortest that the task has."""
    task_options: dict[str, Any] = dataclasses.field(default_factory=dict)
    """An option of the task."""
    target_source: str | None = None
    """For pairs in parallel files, the targets of `data.source`."""
    eval_target_source: str | None = None
    """For pairs in parallel files, the targets of `data.eval_source`."""
    validation_target_source: str | None = None
    """For pairs in parallel files, the targets of `data.validation_source`."""
    source_key: str | None = None
    """The key, column or feature that holds a pair's source. Unset, it is `source`."""
    target_key: str | None = None
    """The key, column or feature that holds a pair's target. Unset, it is `target`."""


def with_data(flat: dict[str, Any]) -> dict[str, Any]:
    flat = dict(flat)
    for key in (*SOURCE_KEYS, *FREE_DATA_KEYS):
        require(flat[key] != "", f"{key} is empty. Give it a value, or unset it.")
    for key in PATH_KEYS:
        if flat[key] and (key.endswith("_dir") or _is_path(flat[key])):
            flat[key] = absolute(flat[key])
    if (source := flat["data.source"]).startswith(tasks.PREFIX):
        flat["data.source"] = tasks.PREFIX + plugins.absolute(source.removeprefix(tasks.PREFIX))
    require(
        not is_remote(flat["data.cache_dir"] or ""),
        "data.cache_dir must be a local folder, since its files are mapped into memory.",
    )
    require_positive(**{k: flat[k] for k in ("data.max_tokens", "data.validation_documents")})
    require((flat["data.test_documents"] or 0) >= 0, "data.test_documents must be 0 or more.")
    _check_sources(flat)
    return flat | _tokenizer_keys(flat)


def _is_path(source: str) -> bool:
    return source != BUILTIN and not source.startswith((tasks.PREFIX, tfds.PREFIX))


def _check_sources(flat: dict[str, Any]) -> None:
    source, other, third = (
        flat[f"data.{name}source"] or BUILTIN for name in ("", "eval_", "validation_")
    )
    in_tfds = [one.startswith(tfds.PREFIX) for one in (source, other, third)]
    for key, is_used, needed in (
        ("data.split", in_tfds[0], "data.source=tfds:NAME"),
        ("data.eval_split", in_tfds[1], "data.eval_source=tfds:NAME"),
        ("data.validation_split", in_tfds[2], "data.validation_source=tfds:NAME"),
        ("data.data_dir", any(in_tfds), "a source tfds:NAME"),
        ("data.encoding", any(map(_is_path, (source, other, third))), "a source made of files"),
        ("data.eval_text_key", other != BUILTIN, "data.eval_source"),
        ("data.target_source", _is_path(source), "a file as data.source"),
        ("data.eval_target_source", _is_path(other), "a file as data.eval_source"),
        ("data.validation_target_source", _is_path(third), "a file as data.validation_source"),
    ):
        require(is_used or flat[key] is None, f"{key} does nothing without {needed}. Unset it.")
    for key, value in (("data.eval_source", other), ("data.validation_source", third)):
        require(
            not value.startswith(tasks.PREFIX),
            f"{key} cannot be a task. Give text or pairs, or train on the task.",
        )
    require(
        not (flat["data.validation_source"] and flat["data.validation_documents"]),
        "data.validation_source takes the place of data.validation_documents. Unset one.",
    )
    try:
        io.TextIOWrapper(io.BytesIO(), flat["data.encoding"] or "utf-8")
    except (LookupError, ValueError):
        raise UsageError(
            f"data.encoding cannot be {flat['data.encoding']!r}. Give Python's name for a text "
            "encoding, such as cp1252, shift_jis or utf-16-le."
        ) from None


def _tokenizer_keys(flat: dict[str, Any]) -> dict[str, Any]:
    name, size = flat["data.tokenizer"], flat["data.vocabulary_size"]
    if name not in (BYTES, *TRAINED) and not name.startswith(HUB):
        require(
            "/" in name or "." in name or os.path.exists(name),
            f"data.tokenizer cannot be {name!r}. {suggest(name, (BYTES, *TRAINED))} It may also "
            "be a path, or hf:NAME.",
        )
        name = absolute(name)
    require(
        name == BYTES or not flat["data.source"].startswith(tasks.PREFIX),
        "A task is written in bytes. Unset data.tokenizer.",
    )
    if name not in SIZED:
        require(size is None, f"data.vocabulary_size is only for {', '.join(SIZED)}. Unset it.")
        return {"data.tokenizer": name}
    size = DEFAULT_VOCABULARY if size is None else size
    least = 257 if name in ("bpe", "unigram") else 2  # these two hold every byte
    require(
        least <= size <= LARGEST_VOCABULARY,
        f"data.vocabulary_size must be from {least} to {LARGEST_VOCABULARY} for {name}.",
    )
    return {"data.vocabulary_size": size}
