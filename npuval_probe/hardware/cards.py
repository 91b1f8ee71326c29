"""A card, as the probe knows it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    """One chip. `card` is its physical number, which stays when another card vanishes."""

    card: int
    npu_id: int
    chip_id: int = 0
    logical_id: int | None = None
    """What ASCEND_RT_VISIBLE_DEVICES calls it."""
    chip: str = ""
    health: str = "unknown"
    memory_total_mb: int | None = None
    memory_used_mb: int | None = None
    processes: int | None = None
    temperature_c: int | None = None
    bus_id: str | None = None
    serial: str | None = None
