"""The order of turns in the race."""

from collections import Counter

from benchmarks.peers import EXPERT, PEERS
from benchmarks.race import LIMIT, ON_TENSORFLOW, OURS, one_round

FIELD = [*PEERS, OURS, ON_TENSORFLOW, LIMIT]


def test_close_rivals_get_equal_turns_back_and_forth():
    order = one_round(FIELD, 3)
    assert order[-9:] == [EXPERT, OURS, LIMIT, LIMIT, OURS, EXPERT, EXPERT, OURS, LIMIT]
    assert Counter(order[:-9]) == Counter(set(FIELD) - {EXPERT, OURS, LIMIT})


def test_with_one_turn_each_everybody_runs_once():
    assert Counter(one_round(FIELD, 1)) == Counter(FIELD)
