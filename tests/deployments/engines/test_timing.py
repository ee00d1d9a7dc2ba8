"""A choice by speed survives a busy machine, or is not kept."""

import itertools
import math
import time
from types import SimpleNamespace

import numpy as np
import pytest

from deployments.engines import selection, timing
from deployments.machine.devices import Device
from deployments.prepare import launch
from deployments.snapshots.cache import Cache, publish
from deployments.snapshots.snapshot import write_choice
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


def test_a_choice_within_the_noise_is_made_again_once_it_has_expired(tmp_path, monkeypatch):
    snapshot = Loaded(
        models.save(models.classifier(), tmp_path / "m.keras"), device=(cpu := Device.cpu())
    ).snapshot
    monkeypatch.setattr(timing, "_MOST_SECONDS", 0)
    selected = []
    monkeypatch.setattr(launch, "_run", lambda *_: selected.append(True))

    def expiry(*seconds):
        turns = itertools.cycle(seconds)
        monkeypatch.setattr(timing, "seconds_a_call", lambda *_: next(turns))
        (built := tmp_path / "built").mkdir()
        write_choice(built, selection.select_engine(snapshot, cpu, built))
        publish(built, snapshot.engine_folder(cpu))
        return snapshot.choice(cpu).expires

    def is_selected_again(after):
        selected.clear()
        now = time.time()
        with monkeypatch.context() as later:
            later.setattr(time, "time", lambda: now + after)
            launch.select_once(Cache(), snapshot, cpu)
        return bool(selected)

    assert expiry(0.01, 0.02) == math.inf and not is_selected_again(1e9)
    assert expiry(0.01, 0.02, 0.04) == pytest.approx(time.time() + 600, abs=60)
    assert not is_selected_again(0) and is_selected_again(700)
