"""The chips that can be simulated, and how fast each family is modelled to be."""

from __future__ import annotations

from dataclasses import dataclass

MEMORY_MB = 256
"""Small, because it is the host's memory and checks fit their sizes to it."""
IDLE_MB = 8
BUSY_MB = 224

_NAMES = {
    "910A": "910PremiumA 910ProA 910A 910ProB 910B",
    "A2": "910B1 910B2 910B2C 910B3 910B4 910B4-1",
    "A3": "910_9391 910_9392 910_9381 910_9382 910_9372 910_9362 910_9363",
    "310P": "310P1 310P2 310P3 310P4 310P5 310P7",
}
FAMILY_OF = {chip: family for family, chips in _NAMES.items() for chip in chips.split()}
ALIASES = {"A2": "910B3", "A3": "910_9391", "310P": "310P3"}


@dataclass(frozen=True)
class Family:
    """Speeds in TFLOPS and GB/s. A2's are near what users report; the others are guesses."""

    description: str
    chips_per_board: int
    fp16_tflops: float
    memory_gbs: float
    host_gbs: float
    link_gbs: float
    bfloat16: bool
    ipc_events: bool = True
    """No list is published. torch_npu tests them on no chip older than A2."""


FAMILIES = {
    "910A": Family(
        "first-generation training chip", 1, 200, 900, 22, 18, bfloat16=False, ipc_events=False
    ),
    "A2": Family("Atlas A2 training chip", 1, 260, 1200, 24, 19, bfloat16=True),
    "A3": Family("Atlas A3 training chip, two to a board", 2, 300, 1300, 45, 50, bfloat16=True),
    "310P": Family(
        "inference chip, two to a board", 2, 55, 150, 12, 9, bfloat16=False, ipc_events=False
    ),
}
