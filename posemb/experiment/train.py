"""`posemb.train`: check every stage, then train or resume, then evaluate."""

import os
from collections.abc import Mapping
from typing import Any

from posemb.data.corpus import Corpus
from posemb.experiment.request import Request
from posemb.experiment.stages import Staged
from posemb.runs.folder import RunFolder
from posemb.runs.results import Row
from posemb.system import hosts, lock
from posemb.training import parallel


def train(
    config: Any, workdir: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None
) -> list[Row]:
    """Train a model, then evaluate it at each of `eval.lengths`.

    Calling it again with the same arguments resumes the run, and a larger `train.steps` extends it.

    Args:
        config: A `ConfigDict` such as `posemb.default_config()`, or a dict of config keys.
        workdir: The run's folder, local or `gs://`. It must be new, empty, or hold this run.
        overrides: Dotted keys and their values, applied on top of `config`.

    Returns:
        The rows of `results.csv` as dicts, one for each variant, protocol and length.

    Raises:
        UsageError: The config or the data is wrong, or the folder holds another run.
        RunError: Training diverged, ran out of memory, or could not save a checkpoint.
    """
    return checked_stages(config, workdir, overrides).last().run()


def checked_stages(
    config: Any, workdir: str | os.PathLike[str], overrides: Mapping[str, Any] | None
) -> Staged:
    def corpus_of(request: Request) -> Corpus:
        # These need no text, which may take minutes to prepare.
        parallel.check_batch(request.experiment.settings)
        lock.require_free(folder.path)
        return request.corpus()

    hosts.check()
    folder = RunFolder(workdir)
    return Staged(config, overrides, folder, corpus_of=corpus_of)
