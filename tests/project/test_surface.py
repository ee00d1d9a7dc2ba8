"""A program written against a release keeps working. A later one may only add to the surface."""

from tests.support.surface import declared, released


def test_nothing_that_was_released_is_gone_or_changed():
    assert released("declared") - set(declared()) == set()
