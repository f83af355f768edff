import importlib.metadata
import tomllib

import numpy as np
import pytest

from posemb.attention.backends import FUSED
from posemb.config.load import read_config
from posemb.config.resolve import resolve
from posemb.data.examples import Batch
from posemb.experiment.backend_checks import backends_for
from posemb.sweeps import spec
from posemb.system import mesh
from posemb.training import targets
from tests.helpers import ROOT


@pytest.mark.parametrize("name", ["gpu", "c4", "pg19", "wmt", "sweeps/gpu"])
def test_every_layer_of_a_gpu_config_trains_on_a_fused_kernel(name):
    flat = read_config(ROOT / "configs" / f"{name}.py")
    sweep = spec.parse(spec.merged(flat, {})) if "sweep.seeds" in flat else None
    small = {"model.layers": 1, "data.tokenizer": "bytes", "data.vocabulary_size": None}
    for config in [sweep.base | point for point in sweep.points] if sweep else [flat]:
        experiment = resolve(config, small)
        ids, source = (np.ones((1, width), np.int32) for width in experiment.objective.widths)
        batch = Batch(ids, ids, ids, segments=ids if name in ("c4", "wmt") else None)
        if source.size:
            batch = batch._replace(source=source, source_segments=source)
        with mesh.targeting(targets.unspecified("gpu", 1)):
            used = backends_for(experiment.abstract_model(), batch)
        assert used
        assert set(used.values()) <= set(FUSED)


@pytest.mark.parametrize("path", sorted((ROOT / "configs" / "papers").glob("*.py")))
def test_each_paper_s_config_builds_a_model_for_its_longest_length(path):
    experiment = resolve(read_config(path), {"model.layers": 1, "model.vocabulary_size": 8192})
    assert experiment.abstract_model().supports(experiment.settings.eval.lengths[-1])


def test_each_cuda_version_that_jax_offers_has_an_extra():
    ours = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    offered = importlib.metadata.metadata("jax").get_all("Provides-Extra")
    versions = {f"jax[{extra}]" for extra in offered if extra.removeprefix("cuda").isdigit()}
    assert versions
    assert versions <= {needed for extra in ours.values() for needed in extra}
