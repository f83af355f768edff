import json

import matplotlib
import matplotlib.pyplot as plt
import pytest

from tests.helpers import ROOT


@pytest.mark.slow
@pytest.mark.draws
@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda p: p.name)
def test_notebook_runs(path, tmp_path, monkeypatch, optimised):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    names = {}
    for cell in json.loads(path.read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    assert plt.get_fignums()
    plt.close("all")
    assert path.stem == "tour" or list(tmp_path.glob("runs/*/results.csv"))
