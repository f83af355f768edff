"""XLA, Triton and ptxas compile for an H100, an A100 and an L4 on a machine that has none."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, flags, write_corpus
from tests.processes import finish, launch

PLUGIN = Path(sys.prefix, "cuda")  # apart, since JAX would load it in every process
WITH_PLUGIN = {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, PLUGIN))), "XLA_FLAGS": ""}
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (PLUGIN.exists() or os.environ.get("CI")), reason="`make test-all` installs the plugin"
    ),
]


def test_the_kernel_uses_tensor_cores_spills_nothing_and_is_linear_in_memory():
    said = finish(launch(module="tests.attention.for_h100", env=WITH_PLUGIN))
    found = json.loads(said.splitlines()[-1])
    three = dict.fromkeys(("flash_forward", "flash_dq", "flash_dkv"), {"spilled": 0, "wgmma": True})  # noqa: RUF024
    four = three | {"flash_dtable": three["flash_dq"]}
    assert found["learned"]["programs"] == found["long"]["programs"] == four
    assert found["fixed"]["programs"] == found["gated"]["programs"] == three
    assert found["wide"]["programs"].keys() == found["float32"]["programs"].keys() == four.keys()
    assert found["learned"]["scratch"] < 128 << 20  # one byte per pair and head would be 3 GiB
    assert found["long"]["scratch"] <= 1.1 * 64 * found["learned"]["scratch"]


def test_the_kernel_spills_nothing_on_an_a100_or_an_l4():
    said = finish(launch(module="tests.attention.for_older_cards", env=WITH_PLUGIN))
    assert list(json.loads(said.splitlines()[-1]).values()) == [0] * 2 * (4 + 3), said


def test_the_kernel_fits_a_card_with_little_shared_memory():
    finish(launch(module="tests.attention.for_l4", env=WITH_PLUGIN))


def test_a_whole_step_and_evaluation_compile_for_eight(tmp_path):
    config = {"data.source": write_corpus(tmp_path / "text", count=200), "model.layers": 2}
    config |= {"train.fsdp": True, "eval.lengths": "512,4096", "eval.targets": 512}
    words = "train", "--dry-run", "--target", "h100:8", "--config", ROOT / "configs" / "gpu.py"
    said = finish(launch(*words, *flags(config), env=WITH_PLUGIN, cwd=tmp_path))
    assert re.search(r"training +causal\+bias on pallas", said)
    step, evaluation = map(
        float, re.findall(r"peak ([\d.]+) GiB of (?:59.3|75.1) per device: fits", said)
    )
    assert 0.1 < step < 1
    assert 0.05 < evaluation < 1
    assert not (tmp_path / "runs").exists()
