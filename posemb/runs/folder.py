"""Creates a run's folder, and guards it against being continued as a different run."""

import json
import os
from pathlib import Path
from typing import Any

from posemb.config import keys, lookup
from posemb.config.experiment import Experiment
from posemb.config.files import FORMAT_VERSION, read_config
from posemb.config.settings import Settings, shapes_training
from posemb.data.corpus import Corpus, fingerprint
from posemb.errors import UsageError, require
from posemb.runs import storage
from posemb.runs.provenance import environment


class RunFolder:
    def __init__(self, workdir: str | os.PathLike[str]) -> None:
        require("://" not in str(workdir), f"The workdir must be a local folder, not {workdir}.")
        require(str(workdir), "The workdir is empty. Name a folder.")
        self.path = Path(workdir).expanduser().resolve()
        self.config_path = self.path / "config.json"
        self.provenance_path = self.path / "provenance.json"
        self.stored_method_path = self.path / "method.py.txt"  # so that nothing imports it

    @property
    def holds_run(self) -> bool:
        return self.config_path.is_file()

    def config(self) -> keys.Flat:
        require(self.holds_run, f"{self.path} holds no run. Name a folder made by `posemb train`.")
        return keys.flatten(Settings()) | keys.checked(read_config(self.config_path))

    def provenance(self) -> dict[str, Any]:
        return storage.read_json(self.provenance_path)

    def check(self, experiment: Experiment, corpus: Corpus) -> None:
        """Refuse, changing nothing, unless this experiment may start or resume here."""
        code = experiment.method.code
        for inner, outer, what in (
            (self.path, Path(experiment.settings.data.source), "workdir is inside the corpus"),
            (code and code.path.resolve(), self.path, "method's file is inside the workdir"),
        ):
            nested = inner and outer.is_absolute() and inner.is_relative_to(outer.resolve())
            require(not nested, f"The {what}. Move one of them.")
        if not self.holds_run:
            require(not self.path.is_file(), f"The workdir {self.path} is a file. Name a folder.")
            # provenance.json is written first, so with it this is our own start, cut short.
            others = [p for p in self.path.glob("*") if not p.name.startswith(".")]
            require(
                not others or self._was_being_created(),
                f"{self.path} holds other files and no run. Choose a new or empty workdir.",
            )
            return
        saved, provenance = _recipe(self.config()), self.provenance()
        wanted = _recipe(experiment.flat)
        differences = [
            f"{key}: {saved.get(key)!r} there, {wanted.get(key)!r} here"
            for key in saved | wanted
            if saved.get(key) != wanted.get(key)
        ]
        require(
            not differences,
            f"{self.path} holds a run with a different config ({'; '.join(differences)}). "
            f"Choose another workdir, or resume that run with --config {self.config_path}.",
        )
        require(
            provenance["method_sha256"] == (code and code.digest),
            f"The method's code has changed since this run began. Restore it from "
            f"{self.stored_method_path}, or choose another workdir.",
        )
        require(
            provenance["corpus_fingerprint"] == corpus.fingerprint,
            f"The corpus {experiment.settings.data.source} differs from the one this run began "
            "with. Restore it, or choose another workdir.",
        )

    def _was_being_created(self) -> bool:
        return self.provenance_path.is_file() and "trained_documents" in self.provenance()

    def begin(self, experiment: Experiment, corpus: Corpus, parameters: int, step: int) -> None:
        """Record the run, or this launch of it. config.json comes last and marks it as whole."""
        code = experiment.method.code
        provenance: dict[str, Any] = {
            "label": _label(experiment, corpus),
            "parameters": parameters,
            "method_sha256": code and code.digest,
            "corpus_fingerprint": corpus.fingerprint,
            "wandb_id": os.urandom(8).hex(),
            "launches": [],
            "trained_documents": [digest[:16] for digest in corpus.trained_digests],
        }
        if self.holds_run:
            provenance = self.provenance()
        if step < experiment.settings.train.steps:
            provenance["launches"].append({"step": step} | environment())
        try:
            storage.write_json(self.provenance_path, provenance)
        except (PermissionError, NotADirectoryError, FileExistsError) as error:
            raise UsageError(f"Cannot write to {self.path}: {error}. Choose another.") from None
        if code:
            storage.write_bytes(self.stored_method_path, code.content)
        storage.write_json(
            self.path / "tokenizer" / "spec.json", {"type": experiment.settings.data.tokenizer}
        )
        storage.write_json(
            self.config_path, {"format_version": FORMAT_VERSION} | keys.nest(experiment.flat)
        )


def _recipe(flat: keys.Flat) -> keys.Flat:
    """The keys that decide the weights. Files count by their content, so they may move."""
    recipe = {k: v for k, v in flat.items() if shapes_training(k) and k != "data.source"}
    return json.loads(json.dumps(recipe | {keys.METHOD: flat[keys.METHOD].rpartition(":")[2]}))


def _label(experiment: Experiment, corpus: Corpus) -> str:
    """The method, its chosen options, and a hash of all that decides the weights but the seed."""
    method = experiment.method
    recipe = _recipe(experiment.flat) | {"seed": None}
    code = method.code.digest if method.code else ""
    digest = fingerprint([json.dumps(recipe, sort_keys=True), corpus.fingerprint, code])
    known = lookup.options(method.cls)
    chosen = [
        f"{name}={value}"
        for name, value in experiment.settings.model.position_options.items()
        if known[name].default not in (None, value)
    ]
    return " ".join([method.name, *chosen, f"#{digest[:8]}"])
