"""Which versions load, retire and answer. `2'` is version 2 after its files have changed."""

from collections import Counter

import pytest

from deployments.contract.errors import TagserveError
from deployments.contract.settings import VersionSettings
from deployments.contract.source import Source, SourceFile, TagSources
from deployments.contract.table import ModelEntry, Table, VersionStatus
from deployments.contract.verdict import Verdict
from deployments.dispatch.resolve import Resolver
from deployments.sources.policy import Known, Tag, baseline, decide

STANDINGS = {
    "ready": {"admitted": True},
    "unfit": {"admitted": True, "fitness": "unfit"},
    "loading": {},
    "unjudged": {"needs_baseline": True},
    "retrying": {"failed": True},
    "failed": {"failed": True, "given_up": True},
    "rejected": {"failed": True, "given_up": True, "rejected": True},
}


def source(name):
    return Source("m", int(name.strip("'")), {"model/m": SourceFile("m", name)})


def view(disk, before=(), stored=(), **given):
    """Each of `STANDINGS` lists revisions. The other arguments are `versions` settings."""
    known = [
        Known(source(name).revision, source(name).version, **standing)
        for group, standing in STANDINGS.items()
        for name in given.pop(group, "").split()
    ]
    versions = {source(name).version: source(name) for name in disk.split()}
    passes = tuple(Verdict(digest="0", version=each, passed=True) for each in stored)
    return Tag(TagSources(versions, VersionSettings(**given), verdicts=passes), known, dict(before))


def decision(**situation):
    names = {source(name).revision: name for number in "123" for name in (number, f"{number}'")}
    result = decide(view(**situation))
    words = [[names[each.revision] for each in result.load], [names[each] for each in result.retire]]
    words.append(sorted(names[each] for each in result.routes.values()))
    return tuple(" ".join(each) for each in words), result


@pytest.mark.parametrize(
    ("situation", "load_retire_route"),
    [
        ({"disk": "1 2"}, ("2", "", "")),
        ({"disk": "1 2", "ready": "1"}, ("2", "", "1")),
        ({"disk": "1 2", "ready": "1", "loading": "2"}, ("", "", "1")),
        ({"disk": "1 2", "ready": "1 2"}, ("", "1", "2")),
        ({"disk": "1 2", "ready": "1", "failed": "2"}, ("", "", "1")),
        ({"disk": "1 2", "failed": "2"}, ("1", "", "")),
        ({"disk": "1 2'", "ready": "1", "failed": "2"}, ("2'", "2", "1")),
        ({"disk": "1'", "ready": "1"}, ("1'", "", "1")),
        ({"disk": "1'", "ready": "1", "failed": "1'"}, ("", "", "1")),
        ({"disk": "1'", "ready": "1 1'"}, ("", "1", "1'")),
        ({"disk": "1", "ready": "2"}, ("1", "", "2")),
        ({"disk": "1", "ready": "2", "failed": "1", "before": {2: 1}}, ("", "", "2")),
        ({"disk": "1 2 3", "ready": "1", "loading": "2"}, ("3", "2", "1")),
        ({"disk": "1 2 3", "unjudged": "3", "rejected": "2"}, ("1", "", "")),
        ({"disk": "1 2 3", "ready": "1 2", "loading": "3", "serve": "latest 2"}, ("", "", "1 2")),
        ({"disk": "1 2 3", "serve": "latest 2"}, ("3 2", "", "")),
        ({"disk": "1 2 3", "ready": "2", "failed": "3", "serve": "latest 2"}, ("1", "", "2")),
        ({"disk": "1 2 3", "ready": "3", "serve": "all"}, ("2 1", "", "3")),
        ({"disk": "1 2 3", "ready": "1 3", "serve": [1]}, ("", "3", "1")),
        ({"disk": "1", "ready": "1", "serve": [5], "before": {1: 1}}, ("", "", "1")),
        ({"disk": "1 2 3", "traffic": {1: 90, 2: 10}}, ("3 2 1", "", "")),
    ],
)
def test_decisions(situation, load_retire_route):
    assert decision(**situation)[0] == load_retire_route


def test_a_version_that_the_scan_found_broken_makes_way_before_any_server_has_tried_it():
    versions = {1: source("1"), 2: Source("m", 2, problem="It is empty.")}
    assert [each.version for each in decide(Tag(TagSources(versions, VersionSettings()))).load] == [2, 1]


CANARY = {1: 99, 2: 1}


@pytest.mark.parametrize(
    ("situation", "traffic", "unserved"),
    [
        ({"ready": "1 2", "traffic": CANARY}, CANARY, {}),
        ({"ready": "1", "loading": "2", "traffic": CANARY}, {1: 100}, {}),
        ({"ready": "2 3", "loading": "1", "traffic": CANARY}, {2: 1}, {1: 99}),
        ({"ready": "2 3", "failed": "1", "traffic": {1: 100, 2: 0}}, {}, {1: 100}),
        ({"ready": "2 3", "traffic": {7: 100}}, {}, {7: 100}),
        ({"ready": "2", "failed": "1", "traffic": {1: 10, 2: 90}}, {2: 90}, {1: 10}),
        ({"ready": "1", "failed": "2", "traffic": {1: 50, 2: 50}}, {1: 50}, {2: 50}),
        ({"ready": "1 2", "failed": "3", "traffic": {1: 80, 2: 10, 3: 10}}, {1: 90, 2: 10}, {}),
        ({"ready": "2 3", "failed": "1", "before": {2: 100}, "traffic": {1: 100}}, {2: 100}, {}),
        ({"ready": "1 2", "failed": "3", "before": {1: 100}, "traffic": {2: 10, 3: 90}}, {1: 100}, {}),
        (
            {"ready": "1", "rejected": "2", "before": {1: 50, 2: 50}, "traffic": {1: 50, 2: 50}},
            {1: 50},
            {2: 50},
        ),
        ({"ready": "1", "unfit": "3", "before": {1: 1}, "traffic": {3: 100}}, {1: 1}, {}),
        ({"ready": "2 3", "shadow": 3}, {2: 1}, {}),
        ({"ready": "3", "loading": "2", "shadow": 3}, {}, {}),
        ({"ready": "1", "loading": "3", "labels": {"old": 1}}, {}, {}),
        ({"ready": "2", "unjudged": "3"}, {2: 1}, {}),
        ({"ready": "2", "unjudged": "3", "serve": [3]}, {}, {}),
    ],
)
def test_no_version_takes_traffic_that_was_not_meant_for_it(situation, traffic, unserved):
    result = decide(view("1 2 3", **situation))
    assert (result.traffic, result.unserved) == (traffic, unserved) and result.routes.keys() >= traffic.keys()


@pytest.mark.parametrize(
    ("situation", "expected"),
    [
        ({"disk": "3"}, None),
        ({"disk": "3 4", "ready": "4", "traffic": {4: 100}}, None),
        ({"disk": "1 2 3"}, 2),
        ({"disk": "1 2 3", "rejected": "2"}, 1),
        ({"disk": "1 2 3", "failed": "2"}, 1),
        ({"disk": "1 2 3", "retrying": "2"}, 2),
        ({"disk": "1 2 3", "ready": "1 2", "traffic": {1: 90, 2: 10}}, 1),
        ({"disk": "1 2 3", "rejected": "2", "failed": "1"}, 1),
        ({"disk": "2 3", "ready": "2", "traffic": {1: 100}}, 1),
        ({"disk": "2 3'", "ready": "3"}, 3),
        ({"disk": "3", "ready": "2"}, 2),
        ({"disk": "2 3", "rejected": "2", "stored": [1]}, 1),
        ({"disk": "1 2 3", "failed": "2", "stored": [2]}, 2),
        ({"disk": "3", "stored": [1, 3]}, None),
    ],
)
def test_the_baseline_of_version_3(situation, expected):
    assert baseline(view(**situation), 3) == expected


def test_a_label_moves_only_when_its_new_version_is_ready():
    def stable(**states):
        sources = TagSources({n: source(str(n)) for n in (1, 2, 3)}, VersionSettings(labels={"stable": 2}))
        known = [Known(source(str(n)).revision, n, admitted=n != 2) for n in (1, 3)]
        result = decide(
            Tag(sources, [*known, Known(source("2").revision, 2, **states)], labels={"stable": 1})
        )
        return result.version_labels["stable"], sorted(result.routes)

    assert stable() == stable(failed=True) == (1, [1, 3])
    assert stable(admitted=True) == (2, [2, 3])


def test_a_canary_gets_its_part_of_every_stretch_of_requests():
    resolver = Resolver()
    resolver.update(Table(1, {"m": ModelEntry(routes={1: None, 2: None}, traffic={1: 90, 2: 10})}))
    for _ in range(5):
        assert Counter(resolver.resolve("m")[0] for _ in range(10)) == {1: 9, 2: 1}


def test_the_part_of_a_version_that_can_t_answer_is_refused():
    statuses = (VersionStatus(1, "failed", "It is damaged."),)
    (resolver := Resolver()).update(
        Table(1, {"m": ModelEntry({2: None}, {2: 1}, versions=statuses, unserved={1: 99})})
    )
    outcomes = Counter()
    for _ in range(100):
        try:
            outcomes[resolver.resolve("m")[0]] += 1
        except TagserveError as error:
            outcomes[error.message] += 1
    assert outcomes == {2: 1, "m version 1 failed to load. It is damaged.": 99}
