"""Which cards are ours, with a driver that the tests play."""

import inspect
import sys

import pynvml
import pytest

from deployments.contract.errors import TagserveError
from deployments.machine.cards import card_memory, given_cards
from deployments.machine.devices import Device
from tests.support.driver import pynvml as played
from tests.support.simulated_card import T4, Cards

SLICED = T4 | {"model": "A100", "slices": [{"uuid": "MIG-77", "model": "A100 1g", "memory": 5 * 2**30}]}


@pytest.fixture
def given(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", played)
    monkeypatch.setenv("SIMULATED_CARDS", str(tmp_path))

    def ask(listed, count=None, cards=(T4,) * 4, order=""):
        Cards(tmp_path, cards)
        monkeypatch.setenv("CUDA_DEVICE_ORDER", order)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed or "")
        if listed is None:
            monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        return ",".join(given_cards(count))

    return ask


@pytest.mark.parametrize(
    ("listed", "count", "expected"),
    [
        (None, None, "0,1,2,3"),
        (None, 2, "0,1"),
        ("3", None, "3"),
        ("3, 1,2", 2, "3,1"),
        ("2,9,1", None, "2"),
        ("1,-1,2", None, "1"),
        ("", None, ""),
        ("none", 0, ""),
        ("GPU-22aa-bb,GPU-00", None, "GPU-22aa-bb,GPU-00"),
    ],
)
def test_only_listed_cards_are_taken(given, listed, count, expected):
    assert given(listed, count) == expected


@pytest.mark.parametrize(
    ("listed", "count", "cards", "says"),
    [
        ("3", 2, [T4] * 4, "--gpus is 2, but CUDA_VISIBLE_DEVICES allows only these: 3"),
        ("", 1, [T4], "allows only these: none"),
        ("GPU-99", None, [T4], "GPU GPU-99 is not known to the NVIDIA driver"),
        ("MIG-GPU-00aa-bb/1/0", None, [SLICED], "GPU MIG-GPU-00aa-bb/1/0 is not known"),
        (None, None, [SLICED], "GPU 0 is cut into MIG slices"),
        ("1", None, [T4, T4 | {"model": "L4"}], "may number them differently"),
    ],
)
def test_what_is_unclear_is_refused_by_name(given, listed, count, cards, says):
    with pytest.raises(TagserveError, match=says):
        given(listed, count, cards)


def test_a_slice_has_its_own_memory_and_unlike_cards_can_be_named(given):
    assert given("MIG-77", cards=[SLICED]) == "MIG-77" and card_memory("MIG-77") == 5 * 2**30
    assert given("1", cards=[T4, T4 | {"model": "L4"}], order="PCI_BUS_ID") == "1"


def test_a_card_has_what_cuda_gets_and_a_share_needs_its_memory_free(given):
    given(None, cards=[T4 | {"used": 12 * 2**30}, T4 | {"old_driver": True}])
    assert [round(card_memory(name) / 2**30, 2) for name in "01"] == [14.56, 15]
    assert Device.gpu("0", 0.15, card_memory()).shortage() is None
    assert "Only 2624 MB are free" in Device.gpu("0", 0.2, card_memory()).shortage()


def test_without_a_driver_cards_are_logical_or_absent(given):
    assert [given("0,1", count, cards=[]) for count in (None, 2)] == ["", "0,1"]


def test_the_played_driver_has_the_real_one_s_calls():
    for name, function in vars(played).items():
        if name.startswith("nvml") and callable(function):
            inspect.signature(getattr(pynvml, name)).bind(*inspect.signature(function).parameters)
    assert played.NVML_DEVICE_MIG_ENABLE == pynvml.NVML_DEVICE_MIG_ENABLE
