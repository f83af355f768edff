"""A run's corpus and tokenizer: preparing them, recording them, and finding them again."""

import dataclasses
import os
import re
from pathlib import Path
from typing import Any, get_args

import numpy as np
from etils import epath

from posemb.config.schema import Data, Settings, SplitBy
from posemb.data.cache import Cache
from posemb.data.contamination import Trained
from posemb.data.corpus import Corpus, Recipe, load_corpus, task_corpus
from posemb.data.sampler import Sampler
from posemb.data.sources import Source, short_names
from posemb.data.splits import HeldOut
from posemb.data.tokenizers import loading
from posemb.data.tokenizers.base import Tokenizer
from posemb.data.tokenizers.training import TRAINED
from posemb.errors import UsageError, require
from posemb.runs import compat, trust
from posemb.system import console, storage
from posemb.system.paths import StrictPath, is_remote

TOKENIZER, TRAINED_FILE = "tokenizer", "corpus/trained.json"
MOST_DIGESTS = 1 << 15  # half a megabyte
ENTRY = re.compile("(text|ids)-[0-9a-f]{16}")


def prepare_corpus(
    settings: Settings,
    folder: epath.Path | None = None,
    tokenizer: Tokenizer | None = None,
    task: Sampler | None = None,
) -> Corpus:
    """A given `tokenizer`, or else one that `folder` holds, takes the place of data.tokenizer."""
    data, chosen = settings.data, tokenizer
    if folder is not None and loading.stored_type(_inside(folder, TOKENIZER)) is not None:
        chosen = stored_tokenizer(folder)
        require_same_tokenizer(folder, chosen, tokenizer or data.tokenizer)
    if chosen is None and data.tokenizer not in TRAINED:
        chosen = loading.load_tokenizer(data.tokenizer)
    chosen = chosen and chosen.reading(data.special_tokens)
    recipe = chosen or Recipe(data.tokenizer, data.vocabulary_size)
    if task:
        return task_corpus(task, recipe)
    weights = {source_of(data, location=name): weight for name, weight in data.weights.items()}
    validation = source_of(data, "validation") if data.validation_source else None
    cache = Cache.at(data.cache_dir)
    _require_use_for_keys(data, list(weights), cache)
    corpus = load_corpus(weights, recipe, cache, HeldOut.of(data), data.max_tokens, validation)
    names = short_names([part.location for part in corpus.parts])
    for name, (*_, part) in zip(names, corpus.parts, strict=True):
        sizes = [f"{split} has {len(some):,} pairs" for split, some in part.pairs.items()]
        sizes += [
            f"{split} has {len(d):,} document{'' if len(d) == 1 else 's'}, {d.total:,} tokens"
            for split, d in part.splits.items()
        ]
        console.note_once(f"Data{name and f' from {name}'}: {'; '.join(sizes)}.")
    return dataclasses.replace(
        corpus,
        packed=data.packing == "documents",
        long_weight=data.long_weight,
        long_length=data.long_length,
        splice=data.splice,
        splice_reach=data.splice_reach,
    )


def source_of(data: Data, purpose: str = "train", location: str | None = None) -> Source:
    """As `Source.of`, but it refuses a dataset on the Hub that only a run's folder has named."""
    source = Source.of(data, purpose, location)
    trust.require_own_dataset(source.location)
    return source


def _require_use_for_keys(data: Data, sources: list[Source], cache: Cache) -> None:
    if data.eval_source or data.validation_source:
        return
    if key := "text_key" if data.text_key else "rows" if data.rows == "lines" else None:
        require(
            any(source.holds_records(source.files(cache)[0]) for source in sources),
            f"data.{key} does nothing for the plain text of {data.described}. Unset it.",
        )
    require(
        not data.token_type or any(source.holds_ids(source.files(cache)[0]) for source in sources),
        f"data.token_type does nothing for the text of {data.described}. Unset it.",
    )


def _inside(folder: epath.Path, name: str) -> epath.Path:
    """A path in a run's folder, which may come from anyone, so no link in it may lead outside."""
    if not is_remote(folder):
        root, path = Path(os.path.realpath(folder)), Path(folder, name)
        for one in (path, *path.glob("*")):
            require(
                Path(os.path.realpath(one)).is_relative_to(root),
                f"{one} leads out of the run's folder through a link. Put the run's own files "
                "in its place.",
            )
    return folder / name


def stored_tokenizer(folder: epath.Path) -> Tokenizer:
    return loading.read_stored(_inside(folder, TOKENIZER))


def require_same_tokenizer(folder: epath.Path, stored: Tokenizer, wanted: Tokenizer | str) -> None:
    """A file counts by its content, so it may move, or be gone once the run has its copy."""
    was = loading.stored_type(folder / TOKENIZER)
    if isinstance(wanted, Tokenizer):
        same = wanted.digest == stored.digest
    elif wanted in TRAINED or (wanted == was and not _is_present(wanted)):
        same = wanted == was
    else:
        same = loading.load_tokenizer(wanted).files == stored.files  # the run keeps its special ids
    require(
        same,
        f"The tokenizer asked for differs from the one that {folder} was trained with "
        f"(data.tokenizer={was}, as stored in its {TOKENIZER}/). Restore that, or choose another "
        "workdir.",
    )


def _is_present(spec: str) -> bool:
    return spec != loading.BYTES and not spec.startswith(loading.HUB) and StrictPath(spec).exists()


def write_record(folder: epath.Path, settings: Settings, corpus: Corpus) -> None:
    """Stores the tokenizer in `tokenizer/`, and hashes of the training text in `corpus/`."""
    for name, content in loading.stored_files(corpus.tokenizer, settings.data.tokenizer).items():
        storage.write_bytes(_inside(folder, TOKENIZER) / name, content)
    trained = corpus.trained_digests
    record = _as_json(trained) | {"ancestors": list(map(_as_json, trained.inherited))}
    if trained.others:
        record["others"] = list(map(_as_json, trained.others))
    storage.write_json(_inside(folder, TRAINED_FILE), record)


def read_trained(folder: epath.Path) -> Trained:
    record = storage.read_json(_inside(folder, TRAINED_FILE))
    try:
        record = compat.trained_text(record, folder)
        own = _from_json(record).beside(map(_from_json, record.get("others", ())))
        return own.after(tuple(map(_from_json, record["ancestors"])))
    except (KeyError, TypeError, ValueError):
        raise UsageError(f"{folder / TRAINED_FILE} is damaged. Restore it from a copy.") from None


def _as_json(trained: Trained) -> dict[str, Any]:
    hashes = {"digests": trained.digests[:MOST_DIGESTS], "sketch": trained.sketch}
    return {
        **({"commit": trained.commit} if trained.commit else {}),
        "count": trained.count,
        "entry": trained.entry,
        "held_out": {"test": trained.held_out.test, "validation": trained.held_out.validation},
        "split_by": trained.held_out.by,
        "fingerprint": trained.fingerprint,
    } | {name: x.astype(">u8").tobytes().hex() for name, x in hashes.items() if x is not None}


def _from_json(record: dict[str, Any]) -> Trained:
    def hashes(name: str) -> np.ndarray:
        return np.frombuffer(bytes.fromhex(record[name]), ">u8").astype(np.uint64)

    sketch = hashes("sketch") if "sketch" in record else None
    held_out = HeldOut(**record["held_out"], by=record["split_by"])
    count, entry, fingerprint = record["count"], record["entry"], record.get("fingerprint")
    counts = count, held_out.test or 0, held_out.validation or 0
    is_sound = (
        (entry is None or ENTRY.fullmatch(entry))  # it becomes a path in the cache
        and held_out.by in (None, *get_args(SplitBy))
        and isinstance(fingerprint, str | None)
        and all(isinstance(number, int) and number >= 0 for number in counts)
    )
    if not is_sound:
        raise ValueError(record)
    digests, commit = hashes("digests"), record.get("commit")
    return Trained(digests, count, entry, held_out, fingerprint, sketch, commit=commit)
