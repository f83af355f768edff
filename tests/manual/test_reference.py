"""The generated pages follow the code."""

import re

import posemb
from docs.generate.__main__ import REFERENCE, pages
from posemb.config.catalogue import catalogue
from posemb.config.schema import ALIASES, KEYS, SWEEP, VARIANTS
from posemb.sweeps import spec
from posemb.sweeps.slurm_keys import Slurm
from tests.helpers import METHODS, ROOT

REMEDY = "Run python -m docs.generate"


def read(name):
    return (REFERENCE / name).read_text(encoding="utf-8")


def test_the_pages_are_current_and_each_method_has_a_picture():
    for path, text in pages().items():
        assert read(path.name) == text, REMEDY
    assert {path.stem for path in (REFERENCE / "methods").iterdir()} == set(METHODS), REMEDY


def test_exactly_the_config_keys_are_listed():
    listed = re.findall(r"^\| `([\w.]+)`", read("config.md"), re.MULTILINE)
    assert set(listed) == {
        "stages",
        *(
            key + ".NAME" * declared.is_open
            for key, declared in KEYS.items()
            if key != VARIANTS[:-1]
        ),
        *ALIASES,
        VARIANTS + "NAME.KEY",
        *(f"{SWEEP}slurm.{key}" for key in Slurm.declared() if key != "options"),
        *(SWEEP + key for key in (*spec.TYPES, "points", "tune.KEY", "slurm.options.NAME")),
    }


def test_each_public_name_is_listed():
    listed = re.findall(r"^::: posemb\.(\w+)", read("python.md"), re.MULTILINE)
    assert set(posemb.__all__) <= set(listed)


def test_each_method_has_a_formula_and_what_it_was_checked_against():
    assert [e["name"] for e in catalogue() if not (e["details"] and e["checked_against"])] == []


def test_links_from_outside_the_site_lead_to_files():
    for path in (*ROOT.glob("*.md"), *ROOT.glob("experiments/**/*.md"), *ROOT.glob("notebooks/*")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", path.read_text(encoding="utf-8")):
            assert (path.parent / target).exists(), f"{path} links to {target}"
