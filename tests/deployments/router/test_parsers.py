"""Damaged input is refused on purpose, and never by a crash."""

import random

import pytest

from tests.support.parsers import PARSERS

PIECES = [b"[", b"]", b",", b"{", b"}", b'"', b"null", b"-1", b"1e999", b"9" * 30, b"\xff", b"\0", b"\\ud800", b"[]", b"{}", b"\xd9\xa1"]  # fmt: skip


def mutated(sample, chance):
    data = bytearray(sample)
    for _ in range(chance.randint(1, 3)):
        start = chance.randrange(len(data) + 1)
        own = sample[chance.randrange(len(sample)) :][: chance.randint(1, 12)]
        data[start : start + chance.choice((0, 1, 1, 4))] = chance.choice(
            (b"", chance.randbytes(1), chance.choice(PIECES), own)
        )
    return bytes(data)


@pytest.mark.parametrize("name", PARSERS)
@pytest.mark.parametrize("count", [300, pytest.param(1500, marks=pytest.mark.slow)])
def test_mutations_of_good_input(name, count):
    parse, samples = PARSERS[name]
    chance = random.Random(name)
    assert all(map(parse, samples))
    for data in (mutated(chance.choice(samples), chance) for _ in range(count)):
        try:
            parse(data)
        except Exception as error:
            raise AssertionError(data) from error
