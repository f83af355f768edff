"""A run's corpus and tokenizer: preparing them, recording them, and finding them again."""

import dataclasses
import os
import re
from pathlib import Path
from typing import Any, get_args

import numpy as np
from etils import epath

from posemb.config.schema import Settings, SplitBy
from posemb.data.cache import Cache
from posemb.data.contamination import Trained
from posemb.data.corpus import Corpus, Recipe, load_corpus
from posemb.data.sampler import Sampler
from posemb.data.sources import Source
from posemb.data.splits import HeldOut
from posemb.data.tokenizers import loading
from posemb.data.tokenizers.base import Tokenizer
from posemb.data.tokenizers.training import TRAINED
from posemb.errors import UsageError, require
from posemb.runs import compat
from posemb.system import console, storage
from posemb.system.paths import StrictPath, is_remote

TOKENIZER, TRAINED_FILE = "tokenizer", "corpus/trained.json"
MOST_DIGESTS = 1 << 15  # half a megabyte
ENTRY = re.compile("text-[0-9a-f]{16}")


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
    source, cache = task or Source.of(data), Cache.at(data.cache_dir)
    if isinstance(source, Source):
        _require_records_for_keys(settings, source, cache)
    chosen = chosen and chosen.reading(data.special_tokens)
    recipe = chosen or Recipe(data.tokenizer, data.vocabulary_size)
    validation = Source.of(data, "validation") if data.validation_source else None
    corpus = load_corpus(source, recipe, cache, HeldOut.of(data), data.max_tokens, validation)
    sizes = [f"{name} has {len(some):,} pairs" for name, some in corpus.pairs.items()]
    sizes += [
        f"{name} has {len(d):,} document{'' if len(d) == 1 else 's'}, {d.total:,} tokens"
        for name, d in corpus.splits.items()
    ]
    if sizes:
        console.note_once(f"Data: {'; '.join(sizes)}.")
    return dataclasses.replace(corpus, packed=data.packing == "documents")


def _require_records_for_keys(settings: Settings, source: Source, cache: Cache) -> None:
    data = settings.data
    key = "text_key" if data.text_key else "rows" if data.rows == "lines" else None
    if key and not (data.eval_source or data.validation_source):
        require(
            source.holds_records(source.files(str(cache.root))[0]),
            f"data.{key} does nothing for the plain text of {data.source}. Unset it.",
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
    own = dataclasses.replace(trained, digests=trained.digests[:MOST_DIGESTS])
    ancestors = [_as_json(run) for run in trained.inherited]
    storage.write_json(_inside(folder, TRAINED_FILE), _as_json(own) | {"ancestors": ancestors})


def read_trained(folder: epath.Path) -> Trained:
    record = storage.read_json(_inside(folder, TRAINED_FILE))
    try:
        record = compat.trained_text(record, folder)
        return _from_json(record).after(tuple(map(_from_json, record["ancestors"])))
    except (KeyError, TypeError, ValueError):
        raise UsageError(f"{folder / TRAINED_FILE} is damaged. Restore it from a copy.") from None


def _as_json(trained: Trained) -> dict[str, Any]:
    hashes = {"digests": trained.digests, "sketch": trained.sketch}
    return {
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
    return Trained(hashes("digests"), count, entry, held_out, fingerprint, sketch)
