"""Corpora made the way the commands make them, and documents made by hand."""

import io
import json
import random

import numpy as np

from posemb.config.load import checked
from posemb.config.rules import completed
from posemb.config.schema import Settings
from posemb.data.cache import Cache
from posemb.data.documents import INDEX, Documents, digest_of
from posemb.data.reading import read_source
from posemb.data.sources import Source
from posemb.data.tokenizers.base import ByteTokenizer
from posemb.runs.corpus import prepare_corpus

START, END, MASK, FIRST_SENTINEL = range(256, 260)  # after the bytes


def settings_of(source, **data):
    given = checked({"data": {"source": source, **data}})
    return completed(Settings.of(given))


def prepared(source, **data):
    return prepare_corpus(settings_of(source, **data))


def read(source, **data):
    return read_source(Source.of(settings_of(source, **data).data), Cache.at()).content


def texts(source, **data):
    return [bytes(text).decode() for text in read(source, **data)]


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def bytes_and_end(folder):
    """Saves a tokenizer whose ids are the bytes, and 256 for the end of a text."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    end = {"id": 256, "content": "<|endoftext|>", "special": True} | flags
    spec = json.loads(ByteTokenizer().to_json()) | {"added_tokens": [end]}
    return str(save(folder / "tokenizer.json", json.dumps(spec)))


def ids_of(*texts):
    """What nanoGPT would write under that tokenizer."""
    return np.array([i for text in texts for i in (*text.encode(), 256)], np.uint16)


def noise(seed, size):
    return random.Random(seed).randbytes(size // 2).hex()


def parquet_of(rows, **options):
    import pyarrow.parquet

    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file, row_group_size=2, **options)
    return file.getvalue()


def documents_of(*contents):
    ends = np.cumsum([len(content) for content in contents])
    rows = [
        (end - len(content), len(content), digest_of(content), 0, number + 1, True)
        for number, (content, end) in enumerate(zip(contents, ends, strict=True))
    ]
    return Documents(np.frombuffer(b"".join(contents), np.uint8), np.array(rows, INDEX), ["made"])
