"""Lists the files of a dataset on the Hugging Face Hub, and fetches each one when it is needed."""

import collections
import contextlib
import dataclasses
import json
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fsspec.utils import glob_translate

from posemb.data import records
from posemb.data.cache import Cache, entry_name
from posemb.data.documents import TOKEN_FORMATS
from posemb.data.files import File
from posemb.errors import UsageError, require, suggest
from posemb.system import console
from posemb.system.text import format_of

PREFIX = "hf:"
NAME = re.compile(r"hf:([\w.-]+/[\w.-]+)(?:/([^@]+))?(?:@(.+))?")
LISTING = "files.json"
FORMATS = (*records.FORMATS, *TOKEN_FORMATS, ".txt")
NOT_DATA = ("config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json")
# If a card does not list a split's files, the Hub looks for these words in their paths.
SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test", "testing", "eval", "evaluation"},
}


def is_dataset(location: str) -> bool:
    return location.startswith(PREFIX) and not location.startswith(f"{PREFIX}//")  # that is a path


@dataclasses.dataclass(frozen=True)
class Dataset:
    repository: str
    config: str | None
    revision: str | None
    split: str

    @classmethod
    def of(cls, location: str, split: str = "train") -> "Dataset":
        name = NAME.fullmatch(location)
        if name is None:
            raise UsageError(f"Write {PREFIX}OWNER/NAME[/CONFIG][@REVISION], not {location!r}.")
        return cls(name[1], name[2], name[3], split)

    def __str__(self) -> str:
        return PREFIX + self.repository + (f"/{self.config}" if self.config else "")

    def files(self, cache: Cache) -> tuple[list[File], list[str]]:
        """Returns the split's files, whose version is the commit, and notes on them.

        The cache keeps the list, so later commands read the same commit and need no network.
        """

        def build(folder: Path) -> None:
            (folder / LISTING).write_text(json.dumps(self._listing()))

        entry = cache.entry(entry_name("hub", *dataclasses.astuple(self)), build)
        commit, sizes = json.loads((entry / LISTING).read_bytes())
        ((kind, _),) = collections.Counter(map(format_of, sizes)).most_common(1)
        files = [
            File(name, size, commit) for name, size in sizes.items() if format_of(name) == kind
        ]
        notes = [
            f"The {self.split} split of {self}@{commit} has {len(files):,} file(s), with "
            f"{sum(file.size for file in files) / 2**20:,.1f} MiB."
        ]
        if others := [name for name in sizes if format_of(name) != kind]:
            notes.append(f"Left out {len(others):,} file(s) that are not {kind}, like {others[0]}.")
        return files, notes

    def fetched(self, file: File) -> File:
        """Returns the local copy, from huggingface_hub's own cache if that has it."""
        import huggingface_hub

        console.note_once(f"Reading {file.path} of {self}.")
        with self._explained():
            path = huggingface_hub.hf_hub_download(
                self.repository, file.path, repo_type="dataset", revision=file.version
            )
        return File.at(path)

    def _listing(self) -> tuple[str, dict[str, int]]:
        import huggingface_hub

        with self._explained():
            info = huggingface_hub.dataset_info(
                self.repository, revision=self.revision, files_metadata=True
            )
        sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
        names = sorted(filter(_is_data, sizes))
        config = self._config(info.card_data.get("configs") if info.card_data else None)
        splits = {name: some for name, some in _splits(config, names).items() if some}
        require(
            splits,
            f"{self} has no files of data ({', '.join(FORMATS)}). posemb runs no dataset's "
            "script. Check the name, or choose a copy of it in Parquet.",
        )
        require(
            self.split in splits,
            f"{self} has no split {self.split!r}. Set data.split, data.validation_split or "
            f"data.eval_split to one of {list(splits)}.",
        )
        return str(info.sha), {name: sizes[name] for name in splits[self.split]}

    def _config(self, declared: list[dict[str, Any]] | None) -> dict[str, Any]:
        """The card's entry for this config. If the card has none, a config is a folder."""
        if not declared:
            return {"data_dir": self.config}
        configs = {str(config["config_name"]): config for config in declared}
        marked = (name for name, config in configs.items() if config.get("default"))
        default = next(marked, next(iter(configs)) if len(configs) == 1 else "default")
        name = self.config or default
        require(
            name in configs,
            f"{PREFIX}{self.repository} has no config {name!r}. Name one, as in "
            f"{PREFIX}{self.repository}/CONFIG. {suggest(name, configs)}",
        )
        return configs[name]

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        from huggingface_hub import errors

        sign_in = "run `hf auth login` or set HF_TOKEN"
        try:
            yield
        except errors.GatedRepoError:
            problem = f"{self} is gated. Accept its terms on its page on the Hub, then {sign_in}."
        except errors.RepositoryNotFoundError:
            problem = f"The Hub has no dataset {self}. Check the name; if it is private, {sign_in}."
        except errors.RevisionNotFoundError:
            problem = f"{self} has no revision {self.revision!r}. Give a branch, tag or commit."
        except Exception as error:  # the HTTP library's own errors, which differ by version
            cause = str(error).strip().partition("\n")[0]
            problem = (
                f"Cannot fetch {self} ({type(error).__name__}: {cause}). Check the connection and "
                "the free disk space, or download its files and give their folder."
            )
        else:
            return
        raise UsageError(problem)


def _is_data(name: str) -> bool:
    is_hidden = any(part.startswith((".", "__")) for part in name.split("/"))
    return format_of(name) in FORMATS and posixpath.basename(name) not in NOT_DATA and not is_hidden


def _splits(config: dict[str, Any], names: list[str]) -> dict[str, list[str]]:
    """The files of each split, by the config's patterns or else by the words in their paths."""
    folder, declared = config.get("data_dir") or "", config.get("data_files")

    def matching(patterns: str | list[str]) -> list[str]:
        listed = [patterns] if isinstance(patterns, str) else patterns
        paths = (posixpath.normpath(posixpath.join(folder, pattern)) for pattern in listed)
        return list(filter(re.compile("|".join(map(glob_translate, paths))).match, names))

    if isinstance(declared, list) and declared and isinstance(declared[0], dict):
        return {str(entry["split"]): matching(entry["path"]) for entry in declared}
    if declared:
        return {"train": matching(declared)}
    words = {name: re.split(r"[-._ /0-9]", name.removeprefix(folder)) for name in matching("**")}
    splits = {
        split: [name for name in words if not wanted.isdisjoint(words[name])]
        for split, wanted in SPLIT_WORDS.items()
    }
    return splits if any(splits.values()) else {"train": list(words)}
