"""posemb beside the packages that a machine such as Colab already has."""

import importlib.metadata
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from posemb.cli.main import main
from posemb.system import cuda
from tests.helpers import ROOT

COLAB = {"jaxlib": "0.12.1", "jax-cuda12-plugin": "0.7.2"}


@pytest.fixture
def install(monkeypatch):
    """Pretends that the machine has a GPU and these packages."""

    def pretend(versions):
        def version(name):
            if name not in versions:
                raise importlib.metadata.PackageNotFoundError(name)
            return versions[name]

        packages = [SimpleNamespace(name=name) for name in versions]
        monkeypatch.setattr(importlib.metadata, "version", version)
        monkeypatch.setattr(importlib.metadata, "distributions", lambda: packages)
        monkeypatch.setattr(cuda, "DRIVER_FILES", [__file__])
        monkeypatch.delenv("JAX_PLATFORMS", raising=False)

    return pretend


@pytest.mark.parametrize("more", [{}, {"jax-cuda13-plugin": "0.12.1"}])
def test_a_plugin_of_another_jax_is_refused_with_the_command(install, tmp_path, capsys, more):
    install(COLAB | more)
    assert main(["train", "--workdir", str(tmp_path / "run")]) == 2
    assert "jax-cuda12-plugin[with-cuda]==0.12.1" in capsys.readouterr().err


def test_a_plugin_that_matches_or_is_not_used_passes(install, monkeypatch):
    install(COLAB | {"jax-cuda12-plugin": "0.12.1+local"})
    cuda.check_plugins()
    install(COLAB)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    cuda.check_plugins()
    install(COLAB)
    monkeypatch.setattr(cuda, "DRIVER_FILES", [])
    cuda.check_plugins()


@pytest.mark.parametrize(
    ("versions", "extras"),
    [
        (COLAB, ["jax[cuda12]"]),
        ({"jax_cuda13_plugin": "0.7.2"}, ["jax[cuda13]"]),
        ({"libtpu": "0.0.21.1"}, ["jax[tpu]"]),
        ({"jaxlib": "0.7.2"}, []),
    ],
)
def test_the_notebooks_upgrade_the_accelerators_packages(install, monkeypatch, versions, extras):
    install(versions)
    commands = []
    monkeypatch.chdir(ROOT / "notebooks")
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    monkeypatch.setattr(subprocess, "run", lambda command, check: commands.append(command))
    for path in (ROOT / "notebooks").glob("*.ipynb"):
        cells = json.loads(path.read_text())["cells"]
        exec("".join(next(cell for cell in cells if cell["cell_type"] == "code")["source"]), {})
        command = commands.pop()
        assert command[command.index("..") + 1 :] == extras


def test_remote_paths_go_through_fsspec_though_tensorflow_is_installed(tmp_path):
    (tmp_path / "tensorflow").mkdir()
    (tmp_path / "tensorflow" / "__init__.py").touch()
    program = (
        "import posemb; from etils import epath; "
        "assert epath.Path('az://bucket/text')._backend is epath.backend.fsspec_backend"
    )
    env = {name: value for name, value in os.environ.items() if name != "EPATH_USE_TF"}
    env["PYTHONPATH"] = os.pathsep.join(map(str, (ROOT, tmp_path)))
    subprocess.run([sys.executable, "-c", program], env=env, check=True)
