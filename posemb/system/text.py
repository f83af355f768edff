"""Reads local or remote text files, compressed or not: whole, in blocks or by line."""

import codecs
import importlib
import io
import itertools
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath
from typing import IO

from etils import epath

from posemb.errors import UsageError, require
from posemb.system.paths import WRONG_PATH

AnyPath = str | os.PathLike[str]
OnRead = Callable[[int], None]  # called with the number of bytes just read from storage

# Imported when needed, since Python can be built without some.
ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
COMPRESSION = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": ZSTD, ".zstd": ZSTD}
BLOCK = 1 << 20
LONGEST_LINE = 1 << 26


def printable(path: str) -> str:
    """Makes a path safe to print or store, by escaping any byte that is not UTF-8."""
    return path.encode(errors="surrogateescape").decode(errors="backslashreplace")


def format_of(path: AnyPath) -> str:
    """Returns the extension in lower case, ignoring compression: `a.JSONL.gz` gives `.jsonl`."""
    name = PurePath(os.fspath(path).lower())
    return (name.with_suffix("") if name.suffix in COMPRESSION else name).suffix


def read_text(path: AnyPath) -> str:
    """Reads UTF-8, or the encoding that a byte-order mark declares, normalising line endings."""
    return "".join(text_blocks(path))


def text_blocks(
    path: AnyPath,
    encoding: str = "utf-8",
    remedy: str = "Save it as UTF-8 text.",
    on_read: OnRead | None = None,
) -> Iterator[str]:
    """Yields the file's text in blocks of bounded size. A byte-order mark overrides `encoding`."""
    blocks = _byte_blocks(path, on_read)
    head = next(blocks, b"")
    if (marked := json.detect_encoding(head)) in ("utf-8-sig", "utf-16", "utf-32"):
        encoding = marked  # without a byte-order mark, detect_encoding only guesses
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    line = 1
    for block in itertools.chain([head], blocks, [None]):
        try:
            text = decoder.decode(block or b"", final=block is None)
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line += error.object[: error.start].decode(error.encoding, "ignore").count("\n")
            name = encoding.removesuffix("-sig")
            raise UsageError(f"{path}, line {line}, is not {name} text. {remedy}") from None
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise UsageError(f"{path}, line {line}, has a NUL byte, so it is not text. {remedy}")
        line += text.count("\n")
        yield text


def lines_of(path: AnyPath, blocks: Iterable[str]) -> Iterator[str]:
    """Yields lines without their newlines. Unlike `splitlines`, it splits only at a newline."""
    unfinished: list[str] = []
    size, number = 0, 1
    for block in blocks:
        first, *others = block.split("\n")
        unfinished.append(first)
        size += len(first)
        require(
            size <= LONGEST_LINE,
            f"{path}, line {number}, is over {LONGEST_LINE:,} characters, the most that one "
            "record may have. Put such a document in a plain text file, which has no limit.",
        )
        if others:
            yield "".join(unfinished)
            yield from others[:-1]
            unfinished, size, number = others[-1:], len(others[-1]), number + len(others)
    if size:
        yield "".join(unfinished)


def _byte_blocks(path: AnyPath, on_read: OnRead | None) -> Iterator[bytes]:
    done = 0
    try:
        with epath.Path(path).open("rb") as stored:
            for block in _decompressed(path, stored):
                if on_read:
                    on_read(stored.tell() - done)
                    done = stored.tell()
                yield block
    except WRONG_PATH as error:
        reason = error.strerror or type(error).__name__
        raise UsageError(f"Cannot read {path}: {reason}. Check the path.") from None
    except OSError as error:  # the storage's fault, not the user's
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None


def _decompressed(path: AnyPath, stored: IO[bytes]) -> Iterator[bytes]:
    suffix = PurePath(os.fspath(path)).suffix.lower()
    if suffix not in COMPRESSION:
        yield from iter(lambda: stored.read(BLOCK), b"")
        return
    module = importlib.import_module(COMPRESSION[suffix])
    options = {}
    if module.__name__ == ZSTD:  # large dumps are made with `zstd --long=31`
        options["options"] = {module.DecompressionParameter.window_log_max: 31}
    try:
        with module.open(stored, **options) as file:
            yield from iter(lambda: file.read(BLOCK), b"")
        if stored.read(1):  # bz2 and lzma take a damaged later stream for the end
            raise EOFError("it goes on after its end")
    except Exception as error:  # each library has exceptions of its own
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        raise UsageError(
            f"{path} is not a whole {suffix} file ({error}). Fetch it again, or correct its name."
        ) from None
