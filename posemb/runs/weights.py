"""Where trained weights come from: a run's checkpoints, or a published model."""

import abc
from typing import Any

import jax.numpy as jnp

from posemb.config.declaring import Flat
from posemb.config.plugin_options import Find, find_plugin
from posemb.config.resolve import Experiment, resolve
from posemb.config.schema import Settings
from posemb.data.corpus import Corpus, Trained
from posemb.data.tokenizers.base import Tokenizer
from posemb.errors import UsageError
from posemb.models.parameters import Parameters
from posemb.runs.corpus import prepare_corpus
from posemb.runs.provenance import Origin


class WeightSource(abc.ABC):
    saved: Settings  # as trained
    code_digests: dict[str, str]  # of users' plug-ins, by role
    step: int | None = None  # the training step of the weights, once they are read
    wanted_step: int | None = None  # if not the newest

    @property
    @abc.abstractmethod
    def tokenizer(self) -> Tokenizer: ...

    @property
    def trained(self) -> Trained:
        """The text that the model is known to have been trained on."""
        return Trained()

    def corpus(self, experiment: Experiment) -> Corpus:
        return prepare_corpus(experiment.settings, tokenizer=self.tokenizer, task=experiment.task)

    @abc.abstractmethod
    def weights(self, like: Parameters, split: bool, dtype: Any = jnp.float32) -> Parameters:
        """Reads the weights onto the mesh. `dtype` is for published ones; a run's are float32."""

    @abc.abstractmethod
    def identity(self) -> Origin: ...

    def finder(self, changes: Flat) -> Find:
        return find_plugin

    def at(self, step: int | str) -> list["WeightSource"]:
        """One weight source for each checkpoint that `step` names."""
        raise UsageError("A published model has one set of weights. Leave out the step.")

    def experiment(self, changes: Flat) -> Experiment:
        return resolve(self.saved, changes, self.finder(changes))
