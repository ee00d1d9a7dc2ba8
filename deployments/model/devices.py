"""Gives a replica its device, and holds TensorFlow to its share of a card."""

import os
from dataclasses import dataclass
from pathlib import Path

from deployments import hardware
from deployments.model.libraries import tensorflow

_LEAST_LIMIT_MB = 128


@dataclass(frozen=True)
class Device:
    cores: int
    is_gpu: bool = False
    memory_limit_mb: int | None = None
    warning: str | None = None
    neighbours: Path | None = None
    """Where the replicas that share these cores tell each other when they are busy."""

    @classmethod
    def cpu(cls, warning: str | None = None) -> "Device":
        return cls(hardware.usable_cores(), warning=warning)


def memory_limit_mb(share: float, card_bytes: int) -> int:
    """The share must also hold the process's CUDA context, which TensorFlow does not count."""
    return max(_LEAST_LIMIT_MB, int(share * card_bytes - hardware.CUDA_CONTEXT_BYTES) // 2**20)


def claim_device(card: str | None, share: float, assumed_card_bytes: int) -> Device:
    """Must run before TensorFlow's first op: Ray enforces no share, and TensorFlow takes all."""
    os.environ["CUDA_VISIBLE_DEVICES"] = card or ""
    if card is None:
        return Device.cpu()
    os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # the order in which NVML numbers cards
    limit = memory_limit_mb(share, hardware.card_memory(card) or assumed_card_bytes)
    if limit_memory("GPU", limit):
        return Device(hardware.usable_cores(), is_gpu=True, memory_limit_mb=limit)
    return Device.cpu(
        f"TensorFlow can't use GPU {card}, so this model runs on the CPU. Install the CUDA "
        "libraries with the `gpu` extra (pip install '.[gpu]'), then run `tagserve doctor`."
    )


def limit_memory(kind: str, limit_mb: int | None) -> bool:
    """Caps the first device of this kind; False if TensorFlow has none."""
    config = tensorflow().config
    found = config.list_physical_devices(kind)
    if found:
        limit = config.LogicalDeviceConfiguration(memory_limit=limit_mb)
        config.set_logical_device_configuration(found[0], [limit])
        # Newer cards would otherwise round float32 products to 10 bits.
        config.experimental.enable_tensor_float_32_execution(False)
    return bool(found)
