"""What a model computes on: this machine's cores, and perhaps its share of one card."""

import hashlib
import os
import platform
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from deployments.machine import hardware
from deployments.machine.cards import CUDA_CONTEXT_BYTES, find_card

_LEAST_LIMIT_MB = 128


@dataclass(frozen=True)
class Device:
    cores: int
    card: str | None = None
    """The card's number or UUID."""
    memory_limit_mb: int | None = None

    @classmethod
    def cpu(cls) -> "Device":
        return cls(hardware.usable_cores())

    @classmethod
    def gpu(cls, card: str, share: float, card_bytes: int) -> "Device":
        """Returns the device for a share of a card, less the CUDA context, which no engine counts."""
        limit = int(share * card_bytes - CUDA_CONTEXT_BYTES) // 2**20
        return cls(hardware.usable_cores(), card, max(_LEAST_LIMIT_MB, limit))

    @property
    def is_gpu(self) -> bool:
        return self.card is not None

    @property
    def kind(self) -> str:
        """A hash of the hardware, which is equal wherever an engine's answers and speed would be."""
        cpu = []
        with suppress(OSError):
            cpu = re.findall(r"(?m)^(?:model name|flags|Features).*", Path("/proc/cpuinfo").read_text())
        card = self.card and getattr(find_card(self.card), "model", "unknown")
        facts = platform.machine(), cpu[:2], hardware.usable_cores(), card
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]

    def shortage(self) -> str | None:
        """Returns why the card lacks the memory just now, if it does. TensorFlow would quietly take less."""
        if not (self.card and self.memory_limit_mb and (card := find_card(self.card))):
            return None
        # The allowance for a context is generous, so only half of it is insisted on.
        needed = self.memory_limit_mb + CUDA_CONTEXT_BYTES // 2**21
        if (free := (card.memory_bytes - card.used_bytes) // 2**20) >= needed:
            return None
        return f"Only {free} MB are free there, and it needs {needed}. `nvidia-smi` shows who holds the rest."

    def hide_other_cards(self) -> None:
        """Makes this device's card the only visible one. Call it before any library looks for cards."""
        os.environ["CUDA_VISIBLE_DEVICES"] = self.card or ""
        os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # the order in which NVML numbers cards
