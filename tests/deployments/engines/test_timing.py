"""A choice by speed survives a busy machine, or is not kept."""

import itertools
import time
from types import SimpleNamespace

import numpy as np

from deployments.engines import selection, timing
from deployments.machine.devices import Device
from deployments.snapshots.cache import Cache, publish
from deployments.snapshots.snapshot import is_whole, write_choice
from tests.support import models
from tests.support.inprocess import Loaded

ALONE = np.eye(2)


def test_a_drift_in_the_machine_s_speed_cancels():
    judged = timing.judge(np.outer([1, 3, 1.5, 2, 4], [0.012, 0.01]), ALONE)
    assert (judged.winner, judged.is_clear) == (1, True)


def test_noise_makes_a_small_lead_unclear_but_not_a_large_one_or_a_tie():
    def is_clear(lead, noise):
        rounds = np.array([[0.1, 0.1 * lead * (1 + noise) ** (-1) ** at] for at in range(10)])
        return timing.judge(rounds, ALONE).is_clear

    assert is_clear(3, 0.3) and is_clear(1, 0.005) and not is_clear(1.1, 0.3)


def test_on_a_cpu_time_spent_waiting_does_not_count():
    waiting = SimpleNamespace(run=lambda *_: time.sleep(0.2))
    on_cpu, on_card = (timing.seconds_a_call(waiting, "", {}, each) for each in (Device(1), Device(1, "0")))
    assert on_cpu < on_card / 2


def test_a_choice_within_the_noise_goes_once_it_has_expired_and_nobody_uses_it(tmp_path, monkeypatch):
    cpu, path = Device.cpu(), models.save(models.classifier(), tmp_path / "m.keras")
    snapshot = Loaded(path, device=cpu).snapshot
    cache, now = Cache(snapshot.folder.parents[1]), time.time()
    monkeypatch.setattr(timing, "_MOST_SECONDS", 0)

    def select(*seconds):
        turns = itertools.cycle(seconds)
        monkeypatch.setattr(timing, "seconds_a_call", lambda *_: next(turns))
        (built := tmp_path / "built").mkdir()
        write_choice(built, selection.select_engine(snapshot, cpu, built))
        publish(built, snapshot.engine_folder(cpu))

    def is_kept(after):
        with monkeypatch.context() as later:
            later.setattr(time, "time", lambda: now + after)
            cache.drop_expired_choices(snapshot.key)
        return is_whole(snapshot.engine_folder(cpu))

    cache.pin(snapshot.key).close()
    select(0.01, 0.02)
    assert is_kept(1e9)
    select(0.01, 0.02, 0.04)
    with cache.pin(snapshot.key):
        assert is_kept(1e9)
    assert is_kept(0) and not is_kept(1000)
