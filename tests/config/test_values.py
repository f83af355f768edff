"""What is typed as an override is read back as it was."""

import contextlib
import json
from typing import Any

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from posemb import UsageError
from posemb.config.values import fit

TEXT = st.text("ab1 ,#=$()[]'\"\\\né", max_size=12)
WORD = st.text("ab1#=$/.'", min_size=1, max_size=5).filter(lambda word: word[0] != "'")
# As in a shell line or a path: brackets are closed, and may hold commas.
NAME = st.builds("{}{}".format, WORD, st.sampled_from(["", "(a)", "[1,2]", " $(pwd)"]))


@given(st.lists(NAME, max_size=4), st.sampled_from(["{}", "({})", "[{}]"]))
@example(["export PYTHONPATH=$(pwd)"], "{}")
@example(["[a]/b", "2024", "1e3", "1#2", "true"], "{}")
def test_a_list_of_bare_text(items, form):
    assert fit("key", form.format(",".join(items)), tuple[str, ...]) == tuple(items)


@given(st.lists(TEXT, max_size=4), st.sampled_from([repr, json.dumps, list]))
def test_a_list_of_any_text_in_quotes(items, write):
    assert fit("key", write(items), tuple[str, ...]) == tuple(items)


def test_text_in_quotes_is_not_split_after_it_is_read():
    assert fit("key", '"rope,seed=0"', tuple[str, ...]) == ("rope,seed=0",)


@given(TEXT)
@example("None#1")
def test_text(text):
    assert fit("key", text, str | None) == fit("key", text, str) == text


@given(st.lists(st.lists(st.integers() | st.floats(-1e99, 1e99), max_size=3), max_size=3))
def test_nested_numbers(rows):
    expected = tuple(map(tuple, rows))
    for text in (repr(rows), repr(expected)):
        assert fit("key", text, tuple) == fit("key", text, Any) == expected


@given(TEXT, st.sampled_from([Any, tuple, tuple[str, ...], int | str, tuple[int, ...] | None]))
@example("'1'", Any)
@example("{[]}", Any)
def test_a_value_that_fits_is_never_changed_again(text, kind):
    with contextlib.suppress(UsageError):
        value = fit("key", text, kind)
        assert fit("key", json.loads(json.dumps(value)), kind) == value


def test_nothing_is_dropped_as_a_comment():
    with pytest.raises(UsageError, match="whole number"):
        fit("train.steps", "100#0", int)
