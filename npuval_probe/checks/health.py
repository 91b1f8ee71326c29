"""What the cards say of themselves. Nothing here puts load on one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from npuval_probe.check import Failure, Inconclusive, Skip, check
from npuval_probe.hardware import card_health
from npuval_probe.hardware.cards import is_alarmed
from npuval_probe.hardware.tools import ToolError, ToolMissing, ToolUnsupported
from npuval_probe.job import Job

TOO_HOT_C = 105
"""Far above a card at full load, since Huawei publishes no limit for the chip."""
BELIEVABLE_C = range(-40, 151)


@contextmanager
def _asking() -> Iterator[None]:
    """A tool's trouble is not the card's."""
    try:
        yield
    except (ToolMissing, ToolUnsupported) as error:
        raise Skip(str(error)) from None
    except ToolError as error:
        raise Inconclusive(str(error)) from None


@check("health.status", level="quick", passive=True)
def status(job: Job) -> None:
    """The card reports neither Alarm nor Critical."""
    card = job.cards[0]
    with _asking():
        try:
            health = card_health.read_health(card)
        except ToolError as error:
            # The table of cards has the state too, only without its codes.
            if not (is_alarmed(card) or isinstance(error, ToolUnsupported)):
                raise
            health = card_health.Health(card.health)
    if is_alarmed(card) and not is_alarmed(replace(card, health=health.status)):
        # The runner spares this card on the table's word, so a pass would hide an untested card.
        health = replace(health, status=card.health)
    job.details["health"] = health.status
    if health.codes:
        job.details["error_codes"] = " ".join(health.codes)
    if is_alarmed(replace(card, health=health.status)):
        codes = f", error code {' '.join(health.codes)}" if health.codes else ""
        message = f": {health.message}" if health.message else ""
        raise Failure(f"{job.name()} reports health {health.status}{codes}{message}", job.own_card)
    if health.status.lower() not in ("ok", "warning"):
        raise Inconclusive(f"npu-smi gives the health of {job.name()} as {health.status!r}")


@check("health.ecc", level="quick", passive=True)
def ecc(job: Job) -> None:
    """The card's memory has had no uncorrectable error since it started."""
    with _asking():
        counters = card_health.read_ecc(job.cards[0])
    if not counters:
        raise Skip(f"{job.name()} keeps no ECC counters")
    uncorrectable = []
    for name, value in counters.items():
        if not name.endswith("double_bit_errors"):
            job.count(name, value)
        elif value:
            uncorrectable.append(f"{value} in {name.partition('_')[0].upper()}")
    if uncorrectable:
        counts = " and ".join(uncorrectable)
        raise Failure(f"{job.name()} has uncorrectable ECC errors: {counts}", job.own_card)


@check("health.temperature", level="quick", passive=True)
def temperature(job: Job) -> None:
    """The card is not overheating."""
    degrees = job.cards[0].temperature_c
    if degrees is None:
        raise Skip(f"npu-smi shows no temperature for {job.name()}")
    if degrees not in BELIEVABLE_C:
        raise Inconclusive(f"the sensor of {job.name()} reads {degrees} C, which cannot be true")
    job.measure("temperature", [degrees], "C", better=None)
    if degrees >= TOO_HOT_C:
        raise Failure(f"{job.name()} is overheating, at {degrees} C", job.own_card)


@check("health.network_link", level="quick", passive=True, families=("910A", "A2", "A3", "950"))
def network_link(job: Job) -> None:
    """The card's network port is up, if it ever was."""
    card = job.cards[0]
    with _asking():
        is_up = card_health.read_link_is_up(card)
        try:
            ups = card_health.read_link_ups(card)
        except ToolError:
            if is_up:
                return
            raise
    if not is_up and not ups:
        raise Skip(f"the network port of {job.name()} has not been up since the card started")
    job.count("link_flaps", max(ups - is_up, 0))
    if not is_up:
        raise Failure(f"the network port of {job.name()} was up, and is now down", job.own_card)


@check("health.after_load", passive=True, burns=True)
def after_load(job: Job) -> None:
    """After all the load, the card still has no alarm and no uncorrectable error."""
    uncounted = replace(job, metrics=[])  # `health.ecc` has the counters.
    try:
        status(job)
    except (Skip, Inconclusive):
        with suppress(Skip, Inconclusive):
            ecc(uncounted)
        raise
    with suppress(Skip):
        ecc(uncounted)
