"""One series, one more night: when an alarm starts, when it ends, and what the baseline learns."""

from npuval.config.verdicts import VerdictSettings
from npuval.models import FindingKind
from npuval.verdicts import statistics
from npuval.verdicts.memory import Alarm, NodeMemory, Series
from npuval.verdicts.readings import Reading

RECENT_NIGHTS = 20
DRIFT_NIGHTS = 7
GAIN_NIGHTS = 5
SETTLED_NIGHTS = 10
"""A baseline of this many nights is firm enough to measure a drift from."""


def advance(reading: Reading, memory: NodeMemory, learn: bool, settings: VerdictSettings) -> bool:
    """Take tonight's reading into its series. Returns whether an alarm began or deepened."""
    series = reading.series
    series.missed = 0
    series.recent = [*series.recent[1 - RECENT_NIGHTS :], reading.cost]
    series.software = [*series.software[1 - RECENT_NIGHTS :], len(memory.software) - 1]
    slow, outlying = reading.is_slow(reading.cost), reading.is_outlying(reading.cost)
    series.slow_nights = series.slow_nights + 1 if slow else 0
    series.outlier_nights = series.outlier_nights + 1 if outlying else 0

    if slow and _is_confirmed(reading, settings):
        _raise_slowdown(reading, memory)
        return True
    if series.alarm:
        _try_to_recover(reading, series.alarm)
        return False
    # What has just left its own baseline is a slowdown or a dip, however it stands to its peers.
    if outlying and not slow and (reading.metric.again is not None or series.outlier_nights >= 2):
        _raise_outlier(reading)
        return True
    if _has_drifted(reading, settings):
        _raise_drift(reading, memory, settings)
        return True
    if learn and not slow and not outlying:
        _learn(reading, settings)
    return False


def _is_confirmed(reading: Reading, settings: VerdictSettings) -> bool:
    series = reading.series
    if reading.metric.again is not None or series.slow_nights >= 3:
        return True
    # A dip on the eve of a harmful upgrade must not become a finding of its own.
    if series.slow_nights < 2 or series.software[-1] != series.software[-2]:
        return False
    if reading.normal is None or series.alarm:
        return True
    noise = reading.noise
    lesser, greater = sorted(cost - reading.normal for cost in series.recent[-2:])
    # Two bad nights that are unlike each other are more often a dip beside noise, or two dips.
    alike = greater - lesser < 3.5 * noise or (lesser > 4.5 * noise and greater < 2.5 * lesser)
    # Real noise has heavy tails, which reach just past the floor twice in a row now and then.
    enough = max(3.65 * noise, 1.8 * statistics.gap(settings.slowdown_percent))
    return alike and (lesser > 6.5 * noise or (lesser + greater) / 2 > enough)


def _raise_slowdown(reading: Reading, memory: NodeMemory) -> None:
    series = reading.series
    nights = series.slow_nights
    level = min(series.recent[-nights:])
    if alarm := series.alarm:
        before = series.software[-nights - 1] if len(series.software) > nights else None
        alarm.kind, alarm.level, alarm.steps = "slowdown", level, alarm.steps + 1
        alarm.changed, alarm.fleet_wide = memory.changes(before), reading.fell_with_fleet(level)
        alarm.good_nights = series.slow_nights = 0
        return
    assert reading.normal is not None
    # A drift has dragged the baseline along, and shows fully only against the earlier one.
    normal = reading.normal
    if series.best is not None and normal - series.best > 0.5 * reading.noise:
        normal = series.best
    start = _onset(reading, normal, level)
    kind: FindingKind = "drift" if start.gradual else "slowdown"
    normal = normal if start.gradual else reading.normal
    _raise(reading, memory, Alarm(kind, normal, reading.margin, level, {}), start)


def _has_drifted(reading: Reading, settings: VerdictSettings) -> bool:
    series = reading.series
    if series.best is None or len(series.recent) < DRIFT_NIGHTS:
        return False
    limit = series.best + _drift_margin(reading, settings)
    return reading.cost > limit and statistics.median(series.recent[-DRIFT_NIGHTS:]) > limit


def _drift_margin(reading: Reading, settings: VerdictSettings) -> float:
    return max(statistics.gap(settings.drift_percent), settings.slowdown_sigmas * reading.noise)


def _raise_drift(reading: Reading, memory: NodeMemory, settings: VerdictSettings) -> None:
    series = reading.series
    assert series.best is not None
    level = statistics.median(series.recent[-DRIFT_NIGHTS:])
    start = _onset(reading, series.best, level)
    # A step too small for two nights to confirm ends up here too.
    if start.index == 0:
        start = statistics.Onset(0, gradual=True)
    kind: FindingKind = "drift" if start.gradual else "slowdown"
    margin = _drift_margin(reading, settings)
    _raise(reading, memory, Alarm(kind, series.best, margin, level, {}), start)


def _onset(reading: Reading, normal: float, level: float) -> statistics.Onset:
    series = reading.series
    # Dips and spikes, before or after it, would pass for the start.
    ceiling = level - normal + 2 * reading.noise
    losses = [max(min(cost - normal, ceiling), -2 * reading.noise) for cost in series.recent]
    for index in range(1, len(losses) - max(series.slow_nights, 1) - 1):
        neighbours = max(losses[index - 1], losses[index + 1])
        losses[index] = min(losses[index], neighbours + 2 * reading.noise)
    stacks = series.software
    upgrades = {index for index in range(1, len(stacks)) if stacks[index] != stacks[index - 1]}
    start = statistics.onset(losses, reading.noise, upgrades)
    latest = len(losses) - max(series.slow_nights, 1)
    return statistics.Onset(min(start.index, latest), start.gradual)


def _raise(reading: Reading, memory: NodeMemory, alarm: Alarm, start: statistics.Onset) -> None:
    series = reading.series
    if not start.gradual:
        last_good = series.software[max(start.index - 1, 0)]
        alarm.changed = memory.changes(last_good)
    alarm.creeping = start.gradual or _was_creeping(series, alarm)
    alarm.fleet_wide = reading.fell_with_fleet(alarm.level)
    # The first nights of the decline passed as good ones.
    declined = {cost for cost in series.recent[start.index :] if cost > alarm.normal}
    limit = alarm.normal + (alarm.margin / 2 if start.gradual else alarm.margin)
    kept = [cost for cost in series.good if cost not in declined and cost < limit]
    series.good = kept or [alarm.normal]
    series.alarm, series.slow_nights = alarm, 0


def _was_creeping(series: Series, alarm: Alarm) -> bool:
    """Whether the nights on this software before the confirming ones were already somewhat bad."""
    nights = list(zip(series.recent, series.software, strict=True))[: -max(series.slow_nights, 1)]
    before = [cost for cost, stack in nights[-DRIFT_NIGHTS:] if stack == series.software[-1]]
    best = alarm.normal if series.best is None else min(series.best, alarm.normal)
    return bool(before) and statistics.median(before) - best > 0.25 * (alarm.level - best)


def _raise_outlier(reading: Reading) -> None:
    series = reading.series
    assert reading.peer_normal is not None
    level = min(series.recent[-series.outlier_nights :])
    series.alarm = Alarm(
        "outlier", reading.peer_normal, reading.peer_margin, level, {}, reading.peers
    )


def _try_to_recover(reading: Reading, alarm: Alarm) -> None:
    series = reading.series
    # A run on a few nodes has too few peers to overrule what the whole fleet showed.
    enough_peers = reading.peers * 2 > alarm.peers
    if alarm.kind == "outlier" and enough_peers and reading.peer_normal is not None:
        alarm.normal, alarm.margin = reading.peer_normal, reading.peer_margin
    if not is_back(reading, alarm):
        alarm.good_nights = 0
        return
    alarm.good_nights += 1
    # A large loss is plainly over at once. A small one, or one that came back before, is not.
    depth = (alarm.level - alarm.normal) / alarm.margin
    nights = 1 if depth > 3 or alarm.kind == "outlier" else 2 if depth > 1.3 else 3
    if alarm.good_nights >= nights + min(2 * series.relapses, 4):
        back = series.recent[-alarm.good_nights :]
        series.recent, series.software = back, series.software[-len(back) :]
        series.alarm, series.relapses = None, series.relapses + 1


def is_back(reading: Reading, alarm: Alarm) -> bool:
    """Recovering takes more than crossing the line again, or a finding would flap."""
    share = 0.75 if alarm.kind == "outlier" else 0.6
    return reading.cost - alarm.normal < share * alarm.margin


def _learn(reading: Reading, settings: VerdictSettings) -> None:
    series = reading.series
    series.good = [*series.good[1 - settings.baseline_nights :], reading.cost]
    if reading.normal is None:
        return
    if len(series.recent) == RECENT_NIGHTS:
        series.relapses = 0
    lately = series.good[-GAIN_NIGHTS:]
    if len(series.good) > GAIN_NIGHTS and max(lately) < reading.normal - reading.margin:
        series.good, series.best = lately, None
    elif series.best is None:
        series.best = reading.normal if len(series.good) >= SETTLED_NIGHTS else None
    # The best of many medians is luck in part, so a small gain does not count.
    elif reading.normal < series.best - reading.noise / 2:
        series.best = reading.normal + reading.noise / 4


def accept(series: Series) -> None:
    """Make the level in alarm the baseline."""
    if alarm := series.alarm:
        near = [c for c in series.recent[-GAIN_NIGHTS:] if c > alarm.level - alarm.margin / 2]
        level = statistics.median(near or series.recent[-1:])
        # The old nights still tell the noise.
        shift = level - statistics.median(series.good or [level])
        series.good = [round(cost + shift, 5) for cost in series.good] or near or [level]
        series.recent, series.software = [level], series.software[-1:]
        series.alarm, series.best, series.accepted = None, None, True
        series.slow_nights = series.outlier_nights = 0
