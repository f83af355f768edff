"""Where documents come from: the standard library, a file, a folder or a glob."""

import dataclasses
import functools
import glob
import hashlib
import os
import sysconfig
import tokenize
from collections.abc import Iterable, Iterator
from pathlib import Path

from posemb import console
from posemb.data import tasks
from posemb.errors import require
from posemb.text import read_text

BUILTIN = "builtin"
# Installed packages, tests, and generated tables, which are not text that anyone wrote.
NOT_BUILTIN = {
    *("site-packages", "dist-packages", "test", "tests", "idle_test"),
    *("encodings", "pydoc_data"),
}
RECORD_SUFFIXES = {".jsonl", ".ndjson", ".parquet", ".gz", ".zst"}


@dataclasses.dataclass(frozen=True)
class Document:
    name: str
    text: bytes  # UTF-8

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.text).hexdigest()


def absolute(source: str) -> str:
    """The same source, named so that it is found from any working directory."""
    if source == BUILTIN or source.startswith(tasks.PREFIX):
        return source
    return os.path.abspath(os.path.expanduser(source))


def read_documents(source: str) -> list[Document]:
    """One document per file, longest first. Neither names nor listing order affect the order."""
    if source == BUILTIN:
        return _distinct(_standard_library())
    found = [Document(str(path), read_text(path).encode()) for path in _files(source)]
    filled = [document for document in found if document.text.strip()]
    require(filled, f"The corpus {source} holds no text. Point to a text file or a folder of them.")
    documents = _distinct(filled)
    _say_left_out("empty", [document.name for document in found if not document.text.strip()])
    kept = {document.name for document in documents}
    _say_left_out("duplicate", [document.name for document in filled if document.name not in kept])
    return documents


def _distinct(documents: Iterable[Document]) -> list[Document]:
    by_digest = {document.digest: document for document in documents}
    return sorted(by_digest.values(), key=lambda document: (-len(document.text), document.digest))


def _standard_library() -> Iterator[Document]:
    root = Path(sysconfig.get_path("stdlib"))
    for folder, subfolders, names in os.walk(root):
        # The build's own settings would make the corpus differ between machines.
        subfolders[:] = [s for s in subfolders if s not in NOT_BUILTIN and "config-" not in s]
        for name in names:
            if name.endswith(".py") and not name.startswith(("_sysconfigdata", "sitecustomize")):
                path = Path(folder, name)
                with tokenize.open(path) as file:
                    if text := file.read():
                        yield Document(path.relative_to(root).as_posix(), text.encode())


def _files(source: str) -> list[Path]:
    matches = [source] if os.path.exists(source) else glob.glob(source, recursive=True)
    require(
        matches,
        f"There is no corpus at {source}. Give {BUILTIN!r}, a text file, a folder or a glob.",
    )
    files = {Path(match) for match in matches if not os.path.isdir(match)}
    hidden = []
    for match in filter(os.path.isdir, matches):
        for folder, subfolders, names in os.walk(match, followlinks=True):
            hidden += [os.path.join(folder, n) for n in subfolders + names if n.startswith(".")]
            subfolders[:] = [name for name in subfolders if not name.startswith(".")]
            files.update(Path(folder, name) for name in names if not name.startswith("."))
    _say_left_out("hidden", hidden)
    # Runs kept among the text would otherwise change the corpus that they were trained on.
    runs = {
        f
        for f in {f for path in files for f in path.parents}
        if (f / "provenance.json").exists() and (f / "tokenizer").is_dir()
    }
    of_runs = {path for path in files if not runs.isdisjoint(path.parents)}
    _say_left_out("run", [str(path) for path in of_runs])
    files -= of_runs
    for path in files:
        require(
            path.suffix.lower() not in RECORD_SUFFIXES,
            f"{path} is not plain text. Write each of its documents to a text file of its own.",
        )
    return sorted(files)


def _say_left_out(kind: str, names: list[str]) -> None:
    if names:
        console.note(f"Left out {len(names)} {kind} file(s), such as {min(names)}.")
