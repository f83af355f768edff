"""A program that follows the manual of a release keeps working."""

from tests.surface import released, surface


def test_all_that_was_released_is_still_there():
    assert sorted(released() - surface()) == []
