"""A method from the user's own file, and who may run the copy that a run keeps."""

import json
import os
import re
import shutil
import sys

import pytest

import posemb
from posemb.cli.main import main
from posemb.config.resolve import resolve
from tests.helpers import METHOD, OPTION, ROOT, TINY

TUTORIAL = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
(EXAMPLE,) = re.findall(r"```python .*?\n(.*?)```", TUTORIAL, re.DOTALL)
# Leaves a mark each time that the file is executed.
MARK = "\nimport os\nos.environ['POSEMB_TEST_EXECUTED'] = __file__\n"


@pytest.fixture(scope="module")
def original(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    (folder / "m.py").write_text(EXAMPLE + MARK)
    posemb.train(
        TINY | {"data.source": corpus, METHOD: f"{folder}/m.py:LogDistance"}, folder / "run"
    )
    return folder / "m.py"


@pytest.fixture
def own_run(original, tmp_path, monkeypatch):
    original.write_text(EXAMPLE + MARK)
    monkeypatch.setenv("POSEMB_TEST_EXECUTED", "")
    for name in [name for name in sys.modules if name.startswith("posemb_user_")]:
        monkeypatch.delitem(sys.modules, name)
    return shutil.copytree(original.parent / "run", tmp_path / "run")


def executed():
    return os.environ["POSEMB_TEST_EXECUTED"]


def test_evaluation_uses_the_original_while_it_is_unchanged(own_run, original):
    assert (own_run / "decoder_method.py.txt").read_text() == original.read_text()
    assert posemb.evaluate(own_run)[0]["variant"] == ""
    assert executed() == str(original)


@pytest.mark.parametrize(
    "change", [lambda p: p.write_text(EXAMPLE + MARK + "#"), lambda p: p.unlink()]
)
def test_the_stored_copy_runs_only_on_request(own_run, original, change, tmp_path):
    change(original)
    with pytest.raises(posemb.UsageError, match="--use-stored-method"):
        posemb.load(own_run)
    assert main(["report", str(own_run), "--out", str(tmp_path / "report")]) == 0
    assert not executed()
    assert main(["eval", "--workdir", str(own_run), "--use-stored-method"]) == 0
    assert executed().endswith("decoder_method.py.txt")


def test_a_config_cannot_pass_off_a_file_in_the_run_as_the_original(own_run):
    shutil.copy(own_run / "decoder_method.py.txt", own_run / "m.py")
    config = json.loads((own_run / "config.json").read_text())
    config["model"]["position_embedding_type"] = f"{own_run}/m.py:LogDistance"
    (own_run / "config.json").write_text(json.dumps(config))
    with pytest.raises(posemb.UsageError, match="part of the run's folder"):
        posemb.evaluate(own_run)
    for command in ("train", "eval"):
        assert (
            main([command, "--workdir", str(own_run), "--config", str(own_run / "config.json")])
            == 2
        )
    assert not executed()


def test_an_altered_copy_is_refused(own_run):
    (own_run / "decoder_method.py.txt").write_text(MARK)
    with pytest.raises(posemb.UsageError, match="not the code that this run was trained with"):
        posemb.load(own_run, use_stored_method=True)
    assert not executed()


def test_resuming_after_the_method_changed_is_refused(own_run, original, tiny):
    original.write_text(EXAMPLE + "# edited")
    with pytest.raises(posemb.UsageError, match="method's code has changed"):
        posemb.train(tiny | {METHOD: f"{original}:LogDistance"}, own_run)


def test_a_method_in_a_package_with_inherited_options(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab" / "__init__.py").write_text("from posemb.methods.rope import RoPE")
    (tmp_path / "lab" / "ideas.py").write_text(
        "from . import RoPE\nclass Mine(RoPE):\n"
        "    def __init__(self, dims, *, rngs, twist=1, **rest):\n"
        "        super().__init__(dims, rngs, **rest)\n"
    )
    found = resolve({METHOD: "lab.ideas:Mine", OPTION + "twist": "2.5", OPTION + "base": "50"})
    assert found.settings.model.position_options["twist"] == 2.5
    assert found.build_position("decoder").base == 50


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = (", "SyntaxError"),
        ("from posemb.methods.rope import RoPE as M", "only imports M.*posemb.methods.rope:RoPE"),
        ("import posemb\nclass M(posemb.Position):\n def biases(self): pass", "overrides no hook"),
        (
            "import posemb\nclass M(posemb.Position):\n def encode(self, q, k, *_): return q, k",
            "q, k and extras",
        ),
        (
            "from posemb.methods.alibi import ALiBi\nclass M(ALiBi):\n"
            " def __init__(self, dims, rngs, base=None):\n"
            "  super().__init__(dims, rngs)\n  self.base = 2 * (base or 1)",
            "Rename the attribute",
        ),
        ("\nimport not_installed_anywhere", "line 2: ModuleNotFoundError"),
        ("class M: pass", "no subclass of posemb.Position named 'M'"),
        (
            "import posemb\nclass M(posemb.Position):\n def __init__(self, dims, rngs): pass",
            "must call super",
        ),
        ("import posemb\nclass M(posemb.Position):\n def __init__(self): pass", "must start with"),
        ("import posemb\nclass M(posemb.Position):\n bias = 1", "hides a hook"),
        (
            "import posemb\nclass M(posemb.Position):\n def bias(self, d, layer): return d",
            "must return",
        ),
    ],
)
def test_a_faulty_method_leaves_no_folder(tiny, tmp_path, source, message):
    (tmp_path / "m.py").write_text(source)
    with pytest.raises(posemb.UsageError, match=message):
        posemb.train(tiny | {METHOD: f"{tmp_path}/m.py:M"}, tmp_path / "run")
    assert not (tmp_path / "run").exists()
