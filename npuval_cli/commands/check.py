"""`npuval check`"""

from typing import TYPE_CHECKING, Annotated

import typer

from npuval_cli import options
from npuval_cli.output import print_json, print_table, warn

if TYPE_CHECKING:
    from npuval.config import Node
    from npuval.models import RunReport
    from npuval.visits import Visits


def check(
    node: options.OneNode = None,
    level: options.Level = "standard",
    only: options.Only = None,
    skip: options.Skip = None,
    cards: options.Cards = None,
    suite: options.Suites = None,
    python: options.Python = None,
    timeout: options.Timeout = None,
    simulate: options.Simulate = None,
    fault: options.Faults = None,
    junit: options.Junit = None,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Show the plan. Cards are opened once, to probe features."),
    ] = False,
    prolog: Annotated[
        bool, typer.Option("--prolog", help="For Slurm: exit non-zero only if the node failed.")
    ] = False,
    config: options.ConfigFile = None,
    json: options.Json = False,
) -> None:
    """Validate one node, without Prefect, history or Slack.

    \b
    Examples:
      npuval check --level quick
      npuval check --node npu07 --only 'bandwidth.*' --cards 2,5
      npuval check --simulate 910B3x8 --fault bad-link@2-5
      npuval check --suite my_tests/ --only 'suite.*'
    """
    from npuval.config import load_config
    from npuval.models import Status
    from npuval.visits import Visits
    from npuval_cli import overrides
    from npuval_cli.interrupts import Interrupts
    from npuval_cli.progress import showing_progress
    from npuval_cli.summary import deliver

    selection = overrides.selection_from(level, only, skip, cards)
    settings = overrides.one_node(load_config(config), node, prolog or bool(simulate))
    # A queue is only a way for a run to get there, and in a prolog the node is ours already.
    ours = {"queue": None, **({"reserve": None, "release": None} if prolog else {})}
    settings = settings.model_copy(update={"nodes": [settings.nodes[0].model_copy(update=ours)]})
    settings = overrides.with_flags(
        settings, suites=suite, python=python, timeout=timeout, simulate=simulate, faults=fault
    )
    overrides.refuse_unwritable("--junit", junit)
    visits = Visits(settings, selection)
    interrupts = Interrupts(visits.stop)
    if dry_run:
        raise typer.Exit(_show_plan(visits, settings.nodes[0], json))
    with showing_progress(1) as visits.progress:
        report = _validate(visits, settings.nodes[0])
    deliver(report, json, junit)
    if prolog:
        raise typer.Exit(int(report.nodes[0].status is Status.FAILED))
    raise typer.Exit(interrupts.exit_status or report.exit_status)


def _validate(visits: "Visits", node: "Node") -> "RunReport":
    from npuval.verdicts import judge_alone, suspects_alone
    from npuval.visits import add_second_measurements

    try:
        report = visits.reserve(node) or visits.validate(node)
        visits.refuse_if_misused()
        suspects = suspects_alone(visits.report([report]), visits.config.verdicts)
        targets = [(suspect.check, tuple(suspect.devices)) for suspect in suspects]
        add_second_measurements(report, visits.measure(node, targets))
    finally:
        visits.release()
    return judge_alone(visits.report([report]), visits.config.verdicts)


def _show_plan(visits: "Visits", node: "Node", as_json: bool) -> int:
    with visits.visit(node) as session:
        session.discover()
        steps = [
            session.plan(check)
            for check in session.checks
            if not check.name.startswith("check_file.")
        ]
        found = session.report()
    visits.refuse_if_misused()
    if session.is_lost:
        warn(f"npuval: {node.name} is {found.status}: {found.reason}")
    for result in (result for result in found.results if result.outcome.is_failure):
        warn(f"npuval: {result.check} {result.outcome}: {result.reason}")
    if as_json:
        print_json(
            [
                {
                    "check": step.check.name,
                    "rounds": step.rounds,
                    "skips": [{"devices": cards, "reason": why} for cards, why in step.skips],
                }
                for step in steps
            ]
        )
        return 3 * session.is_lost

    def name(cards: tuple[int, ...]) -> str:
        return "+".join(map(str, cards)) or "node"

    rows = []
    for step in steps:
        if step.rounds:
            plan = " | ".join(" ".join(map(name, places)) for places in step.rounds)
            rows.append((step.check.name, "run", plan))
        for cards, why in step.skips:
            rows.append((step.check.name, "skip", f"{name(cards)}: {why}" if cards else why))
    print_table(("check", "plan", "cards (| between rounds), or reason"), rows)
    return 3 * session.is_lost
