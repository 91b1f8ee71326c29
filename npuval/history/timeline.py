"""Runs, one node or one check over time, as rows for `npuval history`."""

from datetime import datetime
from typing import Any

from npuval.history.store import History
from npuval.models import NodeReport
from npuval.verdicts.mutes import matches

Row = dict[str, Any]
Visit = tuple[datetime, str, NodeReport]


def fleet_rows(
    store: History, check: str | None, card: int | None, limit: int
) -> tuple[list[Row], set[str]]:
    rows: list[Row] = []
    checks: set[str] = set()
    for run_id, started_at, statuses in store.runs(limit):
        if check is None and card is None:
            rows.append({"started_at": started_at, "run_id": run_id, "nodes": statuses})
        elif report := store.report(run_id):
            checks.update(result.check for node in report.nodes for result in node.results)
            rows += result_rows(None, [(started_at, run_id, n) for n in report.nodes], check, card)
    return rows, checks


def node_rows(visits: list[Visit]) -> list[Row]:
    rows = []
    software: dict[str, str] = {}
    for started_at, run_id, node in visits:
        now = {name: version for name, version in node.software.items() if version}
        rows.append(
            {
                "started_at": started_at,
                "run_id": run_id,
                "status": node.status.value,
                "simulated": node.simulated,
                "results": {outcome.value: count for outcome, count in node.count().items()},
                "changed": {k: (software[k], v) for k, v in now.items() if software.get(k, v) != v},
                "reason": node.reason,
            }
        )
        software |= now
    return rows


def result_rows(
    store: History | None,
    visits: list[Visit],
    check: str | None,
    card: int | None,
) -> list[Row]:
    """With `store`, the visits are one node's, and each value comes with its baseline."""
    baselines = {
        (simulated, *key, point.time): point.baseline
        for name, simulated in {(node.name, node.simulated) for _, _, node in visits}
        for key, points in (store.all_series(name, simulated, len(visits)) if store else {}).items()
        for point in points
    }
    return [
        {
            "started_at": started_at,
            "run_id": run_id,
            "node": node.name,
            "simulated": node.simulated,
            "check": result.check,
            "devices": result.devices,
            "outcome": result.outcome.value,
            "metric": metric and metric.name,
            "value": metric and metric.value,
            "unit": metric and metric.unit,
            "baseline": baselines.get(
                (node.simulated, result.check, cards, metric and metric.name, started_at)
            ),
            "reason": result.reason,
        }
        for started_at, run_id, node in visits
        for result in node.results
        if matches(check, result.check) and (card is None or card in result.devices)
        for cards in [tuple(sorted(result.devices))]
        for metric in [*result.metrics] or [None]
    ]
