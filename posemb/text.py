"""Reads text files as people save them: whole, in blocks or by line, wherever they are kept."""

import codecs
import importlib
import io
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath
from typing import IO

from etils import epath

from posemb.errors import UsageError, require
from posemb.paths import WRONG_PATH

AnyPath = str | os.PathLike[str]
OnRead = Callable[[int], None]  # hears how many more of a file's stored bytes have been read

# UTF-32 comes first: its little-endian mark begins with UTF-16's.
MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
# Imported when needed, since Python can be built without the last two.
COMPRESSION = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma"}
ZSTD = (".zst", ".zstd")
BLOCK = 1 << 20
ZSTD_BLOCK = 1 << 12  # its output cannot be limited, so its input is
LONGEST_LINE = 1 << 26


def printable(path: str) -> str:
    """A name that can be written anywhere: a byte that is not UTF-8 is spelled out, as \\xe9."""
    return path.encode(errors="surrogateescape").decode(errors="backslashreplace")


def format_of(path: AnyPath) -> str:
    """The extension in lower case, looking through that of any compression."""
    name = PurePath(os.fspath(path).lower())
    return (name.with_suffix("") if name.suffix in (*COMPRESSION, *ZSTD) else name).suffix


def read_text(path: AnyPath) -> str:
    """UTF-8, or whatever a byte-order mark declares, with every line ending made a newline."""
    return "".join(text_blocks(path))


def text_blocks(
    path: AnyPath,
    encoding: str = "utf-8",
    remedy: str = "Save it as UTF-8 text.",
    on_read: OnRead | None = None,
) -> Iterator[str]:
    """The file's text, a bounded amount at a time. A byte-order mark outranks `encoding`."""
    blocks, head = _byte_blocks(path, on_read), b""
    while len(head) < len(codecs.BOM_UTF32) and (block := next(blocks, None)) is not None:
        head += block
    encoding = next((name for mark, name in MARKS if head.startswith(mark)), encoding)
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
    """Without their newlines. Unlike `splitlines`, this leaves U+2028 and its kin alone."""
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
    module = COMPRESSION.get(suffix)
    file = importlib.import_module(module).open(stored) if module else stored
    try:
        yield from _unzstd(stored) if suffix in ZSTD else iter(lambda: file.read(BLOCK), b"")
        if module and stored.read(1):  # bz2 and lzma take a damaged later stream for the end
            raise EOFError("it goes on after its end")
    except Exception as error:  # each library has exceptions of its own
        is_damage = (module or suffix in ZSTD) and not isinstance(error, MemoryError)
        if not is_damage or getattr(error, "errno", None):
            raise
        raise UsageError(
            f"{path} is not a whole {suffix} file ({error}). Fetch it again, or correct its name."
        ) from None


def _unzstd(file: IO[bytes]) -> Iterator[bytes]:
    """The library's stream reader takes a file that was cut short for a whole one."""
    import zstandard

    decompressor, frame = zstandard.ZstdDecompressor(max_window_size=1 << 31), None
    for block in iter(lambda: file.read(ZSTD_BLOCK), b""):
        while block:
            if frame is None or frame.eof:
                frame = decompressor.decompressobj()
            yield frame.decompress(block)
            block = frame.unused_data if frame.eof else b""
    if frame is not None and not frame.eof:
        raise EOFError("it ends inside a frame")
