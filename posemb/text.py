"""Reads text files as people save them."""

import codecs
from pathlib import Path

from posemb.errors import UsageError

# UTF-32 comes first: its little-endian mark begins with UTF-16's.
MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def read_text(path: Path) -> str:
    """UTF-8, or whatever a byte-order mark declares, with every line ending made a newline."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    encoding = next((name for mark, name in MARKS if raw.startswith(mark)), "utf-8")
    remedy = "Save it as UTF-8 text, or leave it out."
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}, is not {encoding} text. {remedy}") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UsageError(f"{path}, line {line}, has a NUL byte, so it is not text. {remedy}")
    return text.replace("\r\n", "\n").replace("\r", "\n")
