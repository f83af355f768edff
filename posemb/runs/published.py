"""A published model as a source of weights."""

import dataclasses
import functools
import os
from typing import Any

import jax
import jax.numpy as jnp

from posemb import pretrained
from posemb.config.declaring import Flat
from posemb.config.resolve import Experiment
from posemb.config.rules import objective_of
from posemb.config.schema import TEXT, Settings, names_source
from posemb.config.tokens import with_tokens_of
from posemb.data.objectives import Objective
from posemb.data.tokenizers.base import Tokenizer
from posemb.data.tokenizers.loading import load_tokenizer
from posemb.errors import require
from posemb.models.parameters import Parameters
from posemb.runs.corpus import TOKENIZER as STORED_TOKENIZER
from posemb.runs.corpus import stored_tokenizer
from posemb.runs.folder import RunFolder
from posemb.runs.provenance import Origin
from posemb.runs.weights import WeightSource
from posemb.system import mesh

LENGTH, OBJECTIVE, TOKENIZER = "train.length", "data.objective", "data.tokenizer"
T5_NOISE = (0.15, 3.0)  # the share of tokens that its training hid, and their spans' mean length


class Published(WeightSource):
    def __init__(self, spec: str | os.PathLike[str], revision: str | None = None) -> None:
        """If `revision` is given, from an earlier `identity`, any other revision is refused."""
        on_hub = str(spec).startswith("hf:")
        self.checkpoint = pretrained.open_checkpoint(
            f"{spec}@{revision}" if revision and on_hub else spec
        )
        require(
            revision is None or revision == self.checkpoint.revision,
            f"{spec} has changed since this folder was made. Choose another workdir.",
        )
        name = self.checkpoint.name
        self._pinned = f"{name}@{self.checkpoint.revision}" if on_hub else name
        self._recorded_objective: str | None = None
        self.code_digests = {}
        self.saved = Settings.of(self.checkpoint.config).replace(
            data={"tokenizer": self._pinned},
            train={"init_from": self._pinned, "steps": 0, "fsdp": True},
        )
        self._set_length(self.saved.train.length)

    @classmethod
    def recorded_in(cls, folder: RunFolder) -> "Published":
        """The model whose results a folder holds, as it was described when they were scored."""
        recorded, provenance = folder.read()
        assert provenance.parent is not None
        model = cls(provenance.parent.name, provenance.parent.revision)
        model._set_length(recorded.train.length)
        model._recorded_objective = recorded.data.objective
        if recorded.data.tokenizer != recorded.train.init_from:
            model.saved = model.saved.replace(
                data={"tokenizer": str(folder.path / STORED_TOKENIZER)}
            )
        return model

    def describe(self, changes: Flat) -> None:
        """Takes from the user what a checkpoint may misstate or lack: its length and tokenizer."""
        if LENGTH in changes:
            self._set_length(changes[LENGTH])
        self.use_tokenizer(changes.get(TOKENIZER))

    def _set_length(self, length: int) -> None:
        lengths = (length, 2 * length, 4 * length)  # published models are long and large already
        self.saved = self.saved.replace(train={"length": length}, eval={"lengths": lengths})

    def use_tokenizer(self, spec: str | None) -> None:
        """Call it before `tokenizer`. A checkpoint's own tokenizer may be named, but no other."""
        if spec is None or spec == self.saved.data.tokenizer:
            return
        if self.checkpoint.files.has_tokenizer():
            require(
                load_tokenizer(spec).files == load_tokenizer(self._pinned).files,
                f"{self.checkpoint.name} has a tokenizer of its own, and {spec} differs from it. "
                f"Unset {TOKENIZER}.",
            )
        else:
            self.saved = self.saved.replace(data={"tokenizer": spec})

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        checkpoint, rows = self.checkpoint, self.saved.model.vocabulary_size or 0
        is_own = self.saved.data.tokenizer == self._pinned
        require(
            not is_own or checkpoint.files.has_tokenizer(),
            f"{checkpoint.name} holds no tokenizer. Set {TOKENIZER} to the one that it was trained "
            "with: a folder, a file or hf:NAME.",
        )
        tokenizer = load_tokenizer(self.saved.data.tokenizer).within(rows)
        # A T5's tokenizer is assumed to have sentinels, which its embedding may disprove.
        if max(tokenizer.specials.sentinels, default=0) >= rows:
            tokenizer.specials = dataclasses.replace(tokenizer.specials, sentinels=())
        if self.saved.model.architecture == "encoder_decoder" and not is_own:
            start = checkpoint.start_token
            tokenizer.specials = dataclasses.replace(tokenizer.specials, start=start)
        generation = checkpoint.generation
        tokenizer.metadata = dataclasses.replace(tokenizer.metadata, generation=generation)
        return tokenizer

    @property
    def objective(self) -> str | None:
        """The objective under which it reads plain text, or None if the user has to say."""
        own = self.checkpoint.objective
        if own == "span_corruption":
            t5 = Objective(
                "span_corruption", "encoder_decoder", self.saved.train.length, 0, *T5_NOISE
            )
            if len(self.tokenizer.specials.sentinels) < t5.spans.count:
                return None  # so it cannot have been trained as T5 was
        return None if own is None else self._recorded_objective or own

    def with_defaults(self, changes: Flat) -> Flat:
        """Adds the keys whose default follows from its tokenizer or from the data to score."""
        wanted = with_tokens_of(self.tokenizer, Settings.of(self.saved.flat | changes))
        objective = objective_of(wanted, self.objective)
        defaults = {"eval.position_windows": 0} if objective == "causal_lm" else {}
        tokens = {key: wanted.get(key) for key in ("data.start_token", "data.special_tokens")}
        return defaults | changes | tokens | {OBJECTIVE: objective}

    def experiment(self, changes: Flat) -> Experiment:
        return super().experiment(self.with_defaults(changes))

    def require_text(self, changes: Flat) -> None:
        """Scoring needs the user to name a text, and any objective that cannot be told."""
        name = self.checkpoint.name
        require(
            changes.get("data.eval_source") or names_source(changes),
            f"{name} has no test split. Set data.eval_source to the text to score it on.",
        )
        is_text = self.with_defaults(changes)[OBJECTIVE] in TEXT
        require(
            self.objective or changes.get(OBJECTIVE) or not is_text,
            f"The files of {name} do not tell what it was trained to do, and any other objective "
            f"would give a meaningless score. Set {OBJECTIVE}=span_corruption if it restores "
            "missing spans, as T5 1.1 does, or continuation if it continues text, as Flan-T5 does.",
        )

    def require_as_recorded(self, folder: RunFolder) -> None:
        """A folder's rows share one label, so they must all be of one description of the model."""
        if not folder.holds_run:
            return
        recorded, plain = folder.settings(), self.experiment({}).settings
        for key in (LENGTH, OBJECTIVE) if self.objective else (LENGTH,):
            require(
                recorded.get(key) == plain.get(key),
                f"{folder.path} holds results under {key}={recorded.get(key)}, not "
                f"{plain.get(key)}. Choose another workdir. To add to those results, leave out "
                "--model and that key.",
            )
        require(
            self.saved.data.tokenizer == self._pinned
            or self.tokenizer.digest == stored_tokenizer(folder.path).digest,
            f"{folder.path} holds results under another {TOKENIZER}. Choose another workdir.",
        )

    def weights(self, like: Parameters, split: bool, dtype: Any = jnp.float32) -> Parameters:
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, dtype), like)
        mesh.require_room(
            mesh.bytes_per_device(shapes, split),
            f"The weights of {self.checkpoint.name} need",
            "Set model.dtype=bfloat16, or use more devices.",
        )
        return self.checkpoint.weights(like, dtype, split)

    def identity(self) -> Origin:
        name, revision = self.checkpoint.name, self.checkpoint.revision
        short = revision.removeprefix("sha256:")[:8]
        return Origin(name, f"{name.rpartition('/')[2]} #{short}", revision)
