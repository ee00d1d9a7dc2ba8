"""Which versions load, retire and answer. `2'` is version 2 after its files have changed."""

from collections import Counter

import pytest

from deployments.contract.settings import VersionSettings
from deployments.contract.source import Source, SourceFile, TagSources
from deployments.contract.table import ModelEntry, Table
from deployments.dispatch.resolve import Resolver
from deployments.sources.policy import Known, decide


def source(name):
    return Source("m", int(name.strip("'")), {"model/m": SourceFile("m", name)})


def decision(disk, ready="", loading="", failed="", labels=None, before=None, **policy):
    names = {source(name).revision: name for name in f"{disk} {ready} {loading} {failed}".split()}
    known = [
        Known(source(name).revision, source(name).version, admitted=group is ready, failed=group is failed)
        for group in (ready, loading, failed)
        for name in group.split()
    ]
    sources = TagSources(
        {source(name).version: source(name) for name in disk.split()}, VersionSettings(**policy)
    )
    result = decide(sources if disk else None, known, labels or {}, before)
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
        ({"disk": "1", "ready": "2", "failed": "1"}, ("", "", "2")),
        ({"disk": "1 2 3", "ready": "1", "loading": "2"}, ("3", "2", "1")),
        ({"disk": "", "ready": "1", "loading": "2"}, ("", "1 2", "")),
        ({"disk": "1 2 3", "serve": "latest 2"}, ("3 2", "", "")),
        ({"disk": "1 2 3", "ready": "2", "failed": "3", "serve": "latest 2"}, ("1", "", "2")),
        ({"disk": "1 2 3", "ready": "3", "serve": "all"}, ("2 1", "", "3")),
        ({"disk": "1 2 3", "ready": "1 3", "serve": [1]}, ("", "3", "1")),
        ({"disk": "1", "ready": "1", "serve": [5]}, ("", "", "1")),
        ({"disk": "1 2 3", "traffic": {1: 90, 2: 10}}, ("3 2 1", "", "")),
    ],
)
def test_decisions(situation, load_retire_route):
    assert decision(**situation)[0] == load_retire_route


def test_traffic_goes_only_to_versions_that_are_ready():
    canary = {"disk": "1 2", "traffic": {1: 90, 2: 10}}
    assert decision(ready="1", loading="2", **canary)[1].traffic == {1: 90}
    assert decision(ready="1 2", **canary)[1].traffic == {1: 90, 2: 10}


@pytest.mark.parametrize(
    ("situation", "traffic", "shadow"),
    [
        ({"ready": "2 3", "loading": "1", "before": {2: 100}, "traffic": {1: 100}}, {2: 100}, None),
        ({"ready": "2 3", "failed": "1", "before": {2: 100}, "traffic": {1: 100}}, {2: 100}, None),
        ({"ready": "3", "loading": "1", "traffic": {1: 100}}, {}, None),
        ({"ready": "3", "failed": "1", "traffic": {1: 100}}, {3: 1}, None),
        ({"ready": "1 2", "failed": "3", "before": {1: 100}, "traffic": {2: 10, 3: 90}}, {1: 100}, None),
        ({"ready": "2 3", "shadow": 3}, {2: 1}, 3),
        ({"ready": "3", "loading": "2", "shadow": 3}, {}, 3),
        ({"ready": "3", "loading": "2", "shadow": 3, "before": {3: 1}}, {3: 1}, None),
    ],
)
def test_no_version_takes_traffic_before_it_is_meant_to(situation, traffic, shadow):
    result = decision("1 2 3", **situation)[1]
    assert (result.traffic, result.shadow) == (traffic, shadow) and result.routes.keys() >= traffic.keys()


def test_a_label_moves_only_when_its_new_version_is_ready():
    def stable(**states):
        sources = TagSources({n: source(str(n)) for n in (1, 2, 3)}, VersionSettings(labels={"stable": 2}))
        known = [Known(source(str(n)).revision, n, admitted=n != 2) for n in (1, 3)]
        result = decide(sources, [*known, Known(source("2").revision, 2, **states)], {"stable": 1})
        return result.version_labels["stable"], sorted(result.routes)

    assert stable() == stable(failed=True) == (1, [1, 3])
    assert stable(admitted=True) == (2, [2, 3])


def test_a_canary_gets_its_part_of_every_stretch_of_requests():
    resolver = Resolver()
    resolver.update(Table(1, {"m": ModelEntry(routes={1: None, 2: None}, traffic={1: 90, 2: 10})}))
    for _ in range(5):
        assert Counter(resolver.resolve("m")[0] for _ in range(10)) == {1: 9, 2: 1}
