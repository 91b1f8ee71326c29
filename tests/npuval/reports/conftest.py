import pytest

from benchmarks.report_fleet import fail, healthy_node, run, troubled_night
from npuval.history import History
from npuval.models import Finding, Metric, NodeReport, Overdue


@pytest.fixture(scope="session")
def history(tmp_path_factory):
    """Twenty nights of a cluster that goes wrong."""
    with History(f"sqlite:///{tmp_path_factory.mktemp('history')}/history.db") as history:
        for night in range(20):
            history.judge(troubled_night(night))
        yield history


@pytest.fixture(scope="session")
def saying():
    """Makes a report in which every text that comes from outside is `text`."""

    def report(text):
        node = healthy_node(text, cards=2)
        fail(node, "copy.basic", text, card=1)
        node.reason = node.rack = node.hardware.chip = text
        node.notes, node.software = [text], {text: text}
        for card in node.hardware.cards:
            card.chip = card.health = text
        for result in node.results:
            if result.reason:
                result.check = result.reason = result.advice = result.evidence = text
                result.command = result.log = result.log_tail = text
                result.peers = [text]
            result.metrics = [Metric(name=m.name, value=1, unit=text) for m in result.metrics]
        made = run([node, NodeReport(name="gone", status="unreachable", reason=text)])
        texts = dict.fromkeys(("summary", "check", "advice", "command", "id", "unit"), text)
        made.findings = [
            Finding(
                kind=kind,
                state="new",
                nodes=[text],
                first_seen=made.started_at,
                changed={text: (text, text)},
                checks=[text, text],
                value=1,
                baseline=2,
                **texts,
            )
            for kind in ("failure", "slowdown", "coverage")
        ]
        made.run_id = made.level = made.interrupted = made.report_url = made.flow_run_url = text
        made.problems, made.overdue = [text], Overdue(node=text)
        return made

    return report
