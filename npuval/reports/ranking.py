"""What comes first, in every view of a run."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Literal

from npuval.models import Finding, FindingKind, NodeReport, Result, RunReport, Status

Severity = Literal["critical", "warning", "notice"]

SEVERITIES: dict[FindingKind, Severity] = {
    "failure": "critical",
    "slowdown": "warning",
    "outlier": "warning",
    "drift": "warning",
    "flaky": "warning",
    "unreachable": "notice",
    "coverage": "notice",
}
_KINDS, _STATUSES = list(SEVERITIES), list(Status)


def is_slow(finding: Finding) -> bool:
    """Whether it is an open finding about performance."""
    return finding.kind in ("slowdown", "outlier", "drift") and finding.state != "recovered"


def worst_findings(findings: Iterable[Finding]) -> list[Finding]:
    """Open before muted before recovered; then by kind, news first, the widest first."""
    return sorted(
        findings,
        key=lambda finding: (
            finding.state == "recovered",
            finding.muted,
            _KINDS.index(finding.kind),
            finding.state != "new",
            -len(finding.nodes),
        ),
    )


def worst_nodes(nodes: Iterable[NodeReport]) -> list[NodeReport]:
    return sorted(nodes, key=lambda node: _STATUSES.index(node.status))


def findings_to_show(report: RunReport) -> list[Finding]:
    """The findings, worst first. Trouble that no finding names is added, so that a run which
    could not be judged never looks clean."""
    named = {name for f in report.findings if f.state != "recovered" for name in f.nodes}
    alike: dict[tuple[str | None, bool], list[tuple[str, Result | None]]] = defaultdict(list)
    for node in report.nodes:
        if node.name in named or node.status not in (Status.FAILED, Status.UNREACHABLE):
            continue
        failure = next((result for result in node.results if result.outcome.is_failure), None)
        if failure or node.status is Status.UNREACHABLE:
            alike[failure.check if failure else None, node.simulated].append((node.name, failure))
    added = [_unjudged(report, nodes, simulated) for (_, simulated), nodes in alike.items()]
    return worst_findings(report.findings + added)


def _unjudged(
    report: RunReport, nodes: list[tuple[str, Result | None]], simulated: bool
) -> Finding:
    finding = Finding(
        kind="unreachable",
        state="new",
        nodes=[name for name, _ in nodes],
        summary="did not answer",
        first_seen=report.started_at,
        simulated=simulated,
    )
    if (failure := nodes[0][1]) is None:
        return finding
    return finding.model_copy(
        update={
            "kind": "failure",
            "summary": f"{failure.check}: {failure.reason or failure.outcome}",
            "devices": (failure.suspects or failure.devices) if len(nodes) == 1 else [],
            **failure.model_dump(include={"check", "cause", "advice", "command"}),
        }
    )
