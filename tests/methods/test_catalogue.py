"""The docs' catalogue follows the code."""

import runpy

from posemb.config.catalogue import catalogue
from tests.helpers import METHODS, ROOT

FOLDER = ROOT / "docs" / "catalogue"
REMEDY = "Run python docs/catalogue/make.py"


def test_the_page_is_current_and_has_a_picture_of_each_method():
    page = runpy.run_path(str(FOLDER / "make.py"))["page"]()
    assert FOLDER.with_suffix(".md").read_text(encoding="utf-8") == page, REMEDY
    assert {path.stem for path in FOLDER.glob("*.png")} == set(METHODS), REMEDY


def test_each_docstring_has_a_formula_and_what_it_was_checked_against():
    assert [e["name"] for e in catalogue() if not (e["details"] and e["checked_against"])] == []
