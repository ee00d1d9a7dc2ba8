"""Stands in for NVIDIA's driver, and describes the cards in `$SIMULATED_CARDS/cards.json`."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

NVML_DEVICE_MIG_ENABLE = 1
nvmlMemory_v2 = 2


class NVMLError(Exception):
    pass


def _find(matches):
    cards = json.loads(Path(os.environ["SIMULATED_CARDS"], "cards.json").read_text())
    slices = [each for card in cards for each in card.get("slices", ())]
    for number, card in (*enumerate(cards), *((None, each) for each in slices)):
        if matches(number, card):
            return card
    raise NVMLError("Not Found")


def nvmlInit():
    pass


def nvmlSystemGetDriverVersion():
    return "570.86.15"


def nvmlDeviceGetHandleByIndex(index):
    return _find(lambda number, card: number == index)


def nvmlDeviceGetHandleByUUID(uuid):
    return _find(lambda number, card: card["uuid"] == uuid)


def nvmlDeviceGetUUID(handle):
    return handle["uuid"]


def nvmlDeviceGetName(handle):
    return handle["model"]


def nvmlDeviceGetMemoryInfo(handle, version=None):
    if version and handle.get("old_driver"):
        raise NVMLError("Function Not Found")
    return SimpleNamespace(
        total=handle["memory"], reserved=handle.get("reserved", 0), used=handle.get("used", 0)
    )


def nvmlDeviceGetCudaComputeCapability(handle):
    return tuple(handle["capability"])


def nvmlDeviceGetMigMode(device):
    if "slices" not in device:
        raise NVMLError("Not Supported")
    return [1, 1]
