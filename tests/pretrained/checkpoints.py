"""The tiny checkpoints that transformers wrote, and ways to run and to edit them."""

import functools
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy
from flax import nnx

from posemb.config.resolve import resolve
from posemb.models.parameters import parameters, rebuilder
from posemb.pretrained import open_checkpoint

FIXTURES = Path(__file__).parent / "fixtures"
CASES = sorted(path.parent.name for path in FIXTURES.glob("*/expected.npz"))
PUBLISHED = json.loads((FIXTURES / "published.json").read_text())
TOLERANCE = 1e-4
GONE = ...  # the same in every process, since it appears in test ids


def copy_of(case, folder, **edits):
    """A variant such as llama-yarn has a config of its own and llama's weights."""
    for part in (case.partition("-")[0], case):
        shutil.copytree(FIXTURES / part, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text()) | edits
    kept = {name: value for name, value in config.items() if value is not GONE}
    (folder / "config.json").write_text(json.dumps(kept))
    return folder


def edit_weights(folder, edit):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    edit(tensors)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")


def expected(case):
    return dict(np.load(FIXTURES / case / "expected.npz"))


def abstract(config):
    return nnx.eval_shape(resolve(config).build)


def weights_of(folder, overrides=None, **options):
    checkpoint = open_checkpoint(folder)
    like = parameters(abstract(checkpoint.config | (overrides or {})))
    return checkpoint.weights(like, **options)


def load(spec, overrides=None, **options):
    """A jitted function from weights and inputs to logits, and the checkpoint's weights."""
    checkpoint = open_checkpoint(spec)
    model = abstract(checkpoint.config | (overrides or {}))
    rebuild = rebuilder(model)
    run = jax.jit(lambda weights, tokens, source=None: rebuild(weights)(tokens, source))
    return run, checkpoint.weights(parameters(model), **options)


@functools.cache
def load_fixture(name):
    """On the host, since each mix of placed and unplaced arrays would be compiled anew."""
    run, weights = load(FIXTURES / name)
    return run, jax.device_get(weights)


def gap(run, weights, wanted):
    found = run(weights, wanted["tokens"], wanted.get("source"))
    return np.abs(np.asarray(found) - wanted["logits"]).max()
