"""Finds a checkpoint's files, in a folder or on the Hugging Face hub."""

import dataclasses
import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

from posemb.data.tokenizers.loading import ADDED_FILE, FILES
from posemb.data.tokenizers.vocab_and_merges import MERGES, VOCABULARY
from posemb.errors import UsageError, require

HUB = "hf:"
CONFIG, GENERATION = "config.json", "generation_config.json"
ADAPTER = "adapter_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "spiece.model")
SMALL_FILES = (CONFIG, GENERATION, ADAPTER, INDEX, *TOKENIZER_FILES)
SHARD_NAME = re.compile(r"\w[\w.-]*\.safetensors")


@dataclasses.dataclass(frozen=True)
class Files:
    name: str  # hf:NAME, or an absolute path
    folder: Path
    commit: str | None = None  # a folder has none

    def json(self, name: str) -> dict[str, Any]:
        try:
            content = json.loads((self.folder / name).read_bytes())
        except FileNotFoundError:
            raise UsageError(
                f"{self.name} has no {name}, so it is not a model in transformers' format."
            ) from None
        except (OSError, ValueError, RecursionError) as error:
            raise UsageError(f"Cannot read {name} of {self.name}: {error}") from None
        require(isinstance(content, dict), f"{name} of {self.name} must hold a JSON object.")
        return content

    def shards(self) -> list[Path]:
        """The weight files, downloaded if need be. As in transformers, a whole file comes first."""
        if not self._fetch([WEIGHTS]):
            return [self.folder / WEIGHTS]
        require(
            (self.folder / INDEX).is_file(),
            f"{self.name} has no {WEIGHTS} and no {INDEX}. Pickled weights such as "
            "pytorch_model.bin can run code, so posemb does not read them: load the model in "
            "transformers, call save_pretrained(FOLDER), and give that folder.",
        )
        homes = self.json(INDEX).get("weight_map")
        if not isinstance(homes, dict) or not homes:
            raise UsageError(f"{INDEX} of {self.name} has no weight_map. Save the model again.")
        names = sorted(set(map(str, homes.values())))
        for name in names:
            require(
                SHARD_NAME.fullmatch(name),
                f"{INDEX} of {self.name} names {name!r}. A shard must be a .safetensors file in "
                "the same folder, named without a path.",
            )
        absent = self._fetch(names)
        require(not absent, f"{self.name} lacks {', '.join(absent)}, which its {INDEX} names.")
        return [self.folder / name for name in names]

    def has_tokenizer(self) -> bool:
        names = [*FILES, VOCABULARY]
        return any((self.folder / name).is_file() for name in names) or self._fetch(names) != names

    def digest(self) -> str:
        """Hashes the config, the tokenizer and the weights."""
        small = [path for name in SMALL_FILES if (path := self.folder / name).is_file()]
        if not {path.name for path in small} & set(FILES):
            older = (self.folder / name for name in (VOCABULARY, MERGES, ADDED_FILE))
            small += filter(Path.is_file, older)
        total = hashlib.sha256()
        for path in (*small, *self.shards()):
            with path.open("rb") as file:
                total.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
        return f"sha256:{total.hexdigest()}"

    def _fetch(self, names: list[str]) -> list[str]:
        """Downloads these files if needed, and returns the names that the checkpoint lacks."""

        def absent() -> list[str]:
            return [name for name in names if not (self.folder / name).is_file()]

        if self.commit and absent():
            _download(self.name.removeprefix(HUB), self.commit, [CONFIG, *names], progress=True)
        return absent()


def is_checkpoint(spec: str | os.PathLike[str]) -> bool:
    """Whether this names a Hugging Face model. A run's config.json has no `model_type`."""
    folder = os.path.expanduser(spec)
    if str(spec).startswith(HUB) or os.path.isfile(os.path.join(folder, ADAPTER)):
        return True
    try:
        content = json.loads(Path(folder, CONFIG).read_bytes())
    except (OSError, ValueError, RecursionError):
        return False
    return isinstance(content, dict) and "model_type" in content


def locate(spec: str | os.PathLike[str]) -> Files:
    """From the hub, this fetches the config and the tokenizer, and fixes the commit."""
    if not str(spec).startswith(HUB):
        folder = Path(os.path.abspath(os.path.expanduser(spec)))
        require(
            folder.is_dir(),
            f"There is no folder {folder}. For a model on the hub, write {HUB}OWNER/NAME.",
        )
        return Files(str(folder), folder)
    repository, at, revision = str(spec).removeprefix(HUB).partition("@")
    require(
        repository and (revision or not at),
        f"Write {HUB}OWNER/NAME or {HUB}OWNER/NAME@REVISION, not {spec!r}.",
    )
    folder = _download(repository, revision or None, list(SMALL_FILES), progress=False)
    return Files(HUB + repository, folder, commit=folder.name)


def _download(repository: str, revision: str | None, names: list[str], progress: bool) -> Path:
    import huggingface_hub
    from huggingface_hub import errors
    from huggingface_hub.utils import tqdm

    class Silent(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})

    name = HUB + repository
    sign_in = "run `hf auth login` or set HF_TOKEN"
    try:
        return Path(
            huggingface_hub.snapshot_download(
                repository,
                revision=revision,
                allow_patterns=names,
                tqdm_class=None if progress else Silent,
            )
        )
    except errors.HFValidationError as error:
        problem = f"{name} is not a model's name. {error} Give a folder without {HUB}."
    except errors.GatedRepoError:
        problem = f"{name} is gated. Accept its terms on its page on the hub, then {sign_in}."
    except errors.RepositoryNotFoundError:
        problem = f"The hub has no {name}. Check the name; if the model is private, {sign_in}."
    except errors.RevisionNotFoundError:
        problem = f"{name} has no revision {revision!r}. Give a branch, a tag or a commit."
    except Exception as error:  # the HTTP library's own errors, which differ by version
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        problem = (
            f"Cannot download {name} ({type(error.__cause__ or error).__name__}: {cause}). "
            "Check the name and revision, the connection and the free disk space, or give a "
            "local folder."
        )
    raise UsageError(problem)
