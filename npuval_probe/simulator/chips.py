"""The chips that can be simulated, and how fast each family is modelled to be."""

from __future__ import annotations

from dataclasses import dataclass

from npuval_probe.hardware.chips import CHIP_NAMES, family

MEMORY_MB = 256
"""Small, because it is the host's memory and checks fit their sizes to it."""
IDLE_MB = 8
BUSY_MB = 224


@dataclass(frozen=True)
class Family:
    """Speeds in TFLOPS and GB/s. A2's are near what users report; the others are guesses."""

    name: str
    chips_per_board: int
    fp16_tflops: float
    memory_gbs: float
    host_gbs: float
    link_gbs: float
    bfloat16: bool
    ipc_events: bool
    """No list is published. torch_npu tests them on no chip older than A2."""


_FAMILIES = (
    Family("910A", 1, 200, 900, 22, 18, bfloat16=False, ipc_events=False),
    Family("A2", 1, 260, 1200, 24, 19, bfloat16=True, ipc_events=True),
    Family("A3", 2, 300, 1300, 45, 50, bfloat16=True, ipc_events=True),
    Family("310P", 2, 55, 150, 12, 9, bfloat16=False, ipc_events=False),
)
CHIPS = {chip: each for each in _FAMILIES for chip in CHIP_NAMES if family(chip) == each.name}
ALIASES = {"A2": "910B3", "A3": "910_9391", "310P": "310P3"}
