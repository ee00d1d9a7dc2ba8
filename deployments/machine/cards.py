"""This machine's NVIDIA cards, as their driver describes them, and which of them are ours."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile

from deployments.contract.errors import TagserveError, listing

# What each process takes on a card before its engine allocates anything.
CUDA_CONTEXT_BYTES = 500 * 2**20


@dataclass(frozen=True)
class Card:
    uuid: str
    model: str
    memory_bytes: int
    """What CUDA gets, which is less than the board has."""
    capability: tuple[int, int] | None
    """The CUDA compute capability, or None for a MIG slice."""
    is_sliced: bool
    used_bytes: int = 0
    """What all programs hold at present."""


def find_card(name: str) -> Card | None:
    """Finds a card by any name in CUDA_VISIBLE_DEVICES: a number, a UUID or its start, or a slice's UUID."""
    import pynvml

    if name.startswith("GPU-"):
        matches = [card for card in all_cards() if card.uuid.startswith(name)]
        return matches[0] if len(matches) == 1 else None
    try:
        pynvml.nvmlInit()
        capability, is_sliced = None, False
        if name.isdecimal():
            handle = pynvml.nvmlDeviceGetHandleByIndex(int(name))
            capability = tuple(pynvml.nvmlDeviceGetCudaComputeCapability(handle))
            with suppress(pynvml.NVMLError):  # most cards have no such mode
                is_sliced = pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE
        else:
            handle = pynvml.nvmlDeviceGetHandleByUUID(name)
        # A container may be shown a sliced card, and yet be refused its memory.
        usable, used = (0, 0) if is_sliced else _memory(handle)
        uuid, model = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
        return Card(uuid, model, usable, capability, is_sliced, used)
    except pynvml.NVMLError:
        return None


def _memory(handle: object) -> tuple[int, int]:
    """Returns the bytes that programs may use, and those that they do."""
    import pynvml

    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2)
        return memory.total - memory.reserved, memory.used
    except pynvml.NVMLError:  # a driver that is too old for CUDA 12, which `doctor` must still be able to say
        return pynvml.nvmlDeviceGetMemoryInfo(handle).total, 0


def all_cards() -> list[Card]:
    """Lists the NVIDIA cards. Ray's own count would include an Apple GPU, which no engine uses."""
    return list(filter(None, takewhile(bool, (find_card(str(number)) for number in range(64)))))


def card_memory(name: str = "0") -> int | None:
    return card.memory_bytes if (card := find_card(name)) else None


def driver_version() -> str:
    """Returns the NVIDIA driver's version. Raises, with the driver's own reason, if it can't be reached."""
    import pynvml

    try:
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError as error:
        raise TagserveError("unavailable", f"The NVIDIA driver does not answer: {error}.") from None


def given_cards(count: int | None = None) -> tuple[str, ...]:
    """Returns the CUDA names of the first `count` cards that this process may use, or of all of them."""
    present, listed = all_cards(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        names = [str(number) for number in range(len(present) if count is None else count)]
    else:
        # CUDA reads the list up to the first entry that is no card.
        words = (word.strip() for word in listed.split(","))
        names = list(dict.fromkeys(takewhile(re.compile(r"\d+|(GPU|MIG)-.+").fullmatch, words)))
        if count is None:
            names = list(takewhile(lambda name: find_card(name) or (present and not name.isdecimal()), names))
        elif count > len(names):
            message = f"--gpus is {count}, but CUDA_VISIBLE_DEVICES allows only these: {listing(names)}."
            raise TagserveError("bad_request", f"{message} Lower the one, or add to the other.")
        names = names[:count]
        by_bus = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        if any(map(str.isdecimal, names)) and len({card.model for card in present}) > 1 and not by_bus:
            raise TagserveError(
                "bad_request",
                "This machine's cards differ, so CUDA and `nvidia-smi` may number them differently. "
                "Put UUIDs (`nvidia-smi -L`) in CUDA_VISIBLE_DEVICES, or set CUDA_DEVICE_ORDER=PCI_BUS_ID.",
            )
    for name in names if present else ():
        card = find_card(name)
        if card.is_sliced if card else not name.isdecimal():
            why = "is cut into MIG slices" if card else "is not known to the NVIDIA driver"
            advice = "Put the UUIDs of cards or slices (`nvidia-smi -L`) in CUDA_VISIBLE_DEVICES."
            raise TagserveError("bad_request", f"GPU {name} {why}. {advice}")
    return tuple(names)


def as_reported(name: str) -> int | str:
    return int(name) if name.isdecimal() else name
