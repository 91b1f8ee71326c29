"""Whether a run has anything to say. Pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from npuval.config.outputs import SlackSettings
from npuval.models import Finding, RunReport

# Nightly runs do not start on the same second, and a reminder should not slip a night for that.
_LEEWAY = 0.02


@dataclass(frozen=True)
class Agenda:
    news: list[Finding]
    reminders: list[Finding]
    all_clear_day: str | None


def agenda(
    report: RunReport,
    all_open: Sequence[Finding],
    told: Mapping[str, datetime],
    settings: SlackSettings,
) -> Agenda:
    """`told` says when each open finding, by its `key`, was last in a digest. `all_open`
    includes those on nodes that this run left out.

    A finding that no digest has named is news whatever its state: it was opened by an import, a
    run without alerts, or a run that died before it could tell.
    """
    audible = [finding for finding in report.findings if not finding.muted]
    news: list[Finding] = []
    known: list[Finding] = []
    for finding in audible:
        changed = finding.state != "ongoing" or finding.joined or key(finding) not in told
        (news if changed else known).append(finding)
    wait = timedelta(days=settings.remind_days * (1 - _LEEWAY))
    due = wait and any(report.started_at - told[key(finding)] >= wait for finding in known)
    quiet = not audible and all(finding.muted for finding in all_open)
    clear = settings.all_clear and quiet and _shows_health(report)
    day = f"{report.started_at.astimezone(UTC):%Y-%m-%d}"
    return Agenda(news, known if due else [], day if clear else None)


def key(finding: Finding) -> str:
    return finding.id or f"{finding.kind} {finding.check} {finding.first_seen.timestamp()}"


def _shows_health(report: RunReport) -> bool:
    statuses = {node.status for node in report.nodes}
    well = any(s.is_validated for s in statuses) and not any(s.is_wrong for s in statuses)
    return report.is_whole and well
