"""Counts of faults, such as ECC errors and link flaps. An old count is no news; growth is."""

from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase

from npuval.config.verdicts import VerdictSettings
from npuval.models import Metric, NodeReport, Result, name_cards
from npuval.verdicts.memory import Counter, NodeMemory
from npuval.verdicts.trouble import Trouble, place

QUIET_NIGHTS = 3
QUIET_SECONDS = (QUIET_NIGHTS * 24 - 4) * 3600


def signs(memory: NodeMemory) -> set[str]:
    return {f"grew {key}" for key, count in memory.counters.items() if count.grew_at is not None}


def judge(
    now: float,
    node: NodeReport,
    memory: NodeMemory,
    failed: list[Trouble],
    settings: VerdictSettings,
) -> Iterator[Trouble]:
    broken = {card for trouble in failed for card in trouble.devices}
    grown: dict[tuple[int, ...], list[tuple[str, Result, Metric, float]]] = defaultdict(list)
    for result in node.results:
        for metric in result.metrics:
            if not metric.counter:
                continue
            key = f"{place(result.check, result.devices)} {metric.name}"
            counter = memory.counters.setdefault(key, Counter(result.devices, metric.value))
            before, counter.value = counter.value, metric.value
            told = result.outcome.is_failure or broken.intersection(result.devices)
            if metric.value - before > _allowed(metric.name, settings) and not told:
                counter.grew_at = now
                grown[tuple(sorted(result.devices))].append((key, result, metric, before))
            elif counter.grew_at is not None and now - counter.grew_at >= QUIET_SECONDS:
                counter.grew_at = None
    # Every port flaps when its switch restarts.
    if len(grown) >= max(node.hardware.devices, 2):
        grown = {(): [growth for growths in grown.values() for growth in growths]}
    for devices, growths in grown.items():
        _, result, metric, before = growths[0]
        where = name_cards(list(devices)) or ("every card" if result.devices else "the node")
        yield Trouble(
            "drift",
            {f"grew {key}" for key, *_ in growths},
            f"{result.check} on {where}: {metric.name} grew from {before:g} to {metric.value:g}",
            scope="card" if len(devices) == 1 else "cards" if devices else "node",
            devices=list(devices),
            checks=list(dict.fromkeys(result.check for _, result, *_ in growths)),
            likeness=None if devices else metric.name,
            result=result,
            metric=metric.name,
            value=metric.value,
            baseline=before,
            unit=metric.unit,
        )


def _allowed(name: str, settings: VerdictSettings) -> float:
    limits = settings.counter_growth.items()
    return max((limit for pattern, limit in limits if fnmatchcase(name, pattern)), default=0)
