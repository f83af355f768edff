"""A program written against a release keeps working."""

from tests.surface import NEEDS, released, surface


def test_all_that_was_released_is_still_there():
    assert sorted(line for line in released() - surface() if NEEDS not in line) == []


def test_nothing_released_needs_more_than_it_did():
    needs = [line for line in surface() - released() if NEEDS in line]
    assert [line for line in needs if line.partition(NEEDS)[0] in released()] == []
