"""`npuval import`, `findings`, `history`, `accept` and `mute`"""

import math
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from npuval.errors import UsageError, near_miss
from npuval.node_names import expand, fold
from npuval_cli.options import ConfigFile, Json
from npuval_cli.output import print_json, print_table, say, warn

if TYPE_CHECKING:
    from npuval.history import History
    from npuval.models import Finding

TARGET = "A finding's id, or nodes such as 'npu[01-04]'."
Check = Annotated[
    str | None,
    typer.Option(metavar="PATTERN", help="Only this check, group of checks or glob of names."),
]


def import_(
    files: Annotated[list[Path], typer.Argument(help="Run reports, or folders of them.")],
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Add run reports to history and judge them in time order. Sends nothing.

    If any file is malformed, none is stored. A run that is already there is left as it is.

    \b
    Examples:
      npuval import reports/*.json
      npuval run --json > night.json && npuval import night.json
    """
    from npuval.history.importing import read_reports

    arrivals = read_reports(files)
    with _open(config) as store:
        added = store.import_runs(arrivals)
        still_open = len(store.findings())
    known = len(arrivals) - added
    if json:
        print_json({"imported": added, "already_there": known, "open_findings": still_open})
    else:
        already = f" ({known:,} already there)" if known else ""
        say(f"Imported {_count(added, 'run')}{already}; {_count(still_open, 'open finding')}.")


def findings(
    all_: Annotated[bool, typer.Option("--all", help="Recovered findings too.")] = False,
    stale: Annotated[
        float | None,
        typer.Option(metavar="HOURS", help="Exit 3 if no complete run began in the last HOURS."),
    ] = None,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """List the open findings, worst first.

    \b
    Examples:
      npuval findings
      npuval findings --all --json
      npuval findings --stale 26 > /dev/null || echo "npuval has stopped"
    """
    from npuval.config import load_config
    from npuval.history.glance import glance

    if stale is not None and not (math.isfinite(stale) and stale > 0):
        raise UsageError("--stale: give a number of hours above 0")
    seen = glance(load_config(config).history_url, all_)
    if seen is None:
        with _open(config) as store:
            seen = store.findings(all_), store.last_complete_run()
    found, latest = seen
    if json:
        print_json([finding.model_dump(mode="json") for finding in found])
    elif found:
        _print_findings(found)
    else:
        when = f"The last complete run began {_moment(latest)}" if latest else "No run is complete"
        say(f"No {'' if all_ else 'open '}findings. {when}.")
    if stale and (not latest or (datetime.now(UTC) - latest).total_seconds() > stale * 3600):
        last = f"the last began {_moment(latest)}" if latest else "there has been none"
        warn(f"npuval: no complete run in the last {stale:g} hours; {last}")
        raise typer.Exit(3)


def history(
    subject: Annotated[
        str | None, typer.Argument(metavar="[NODE|CHECK]", help="Default: list the runs.")
    ] = None,
    check: Check = None,
    card: Annotated[int | None, typer.Option(help="Only results that this card is in.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=100_000, help="How many runs.")] = 30,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Show one node or check over time, oldest first.

    \b
    Examples:
      npuval history                    the latest runs
      npuval history npu07              its status and software changes
      npuval history npu07 --check bandwidth --card 5
      npuval history compute.matmul     one check on every node
    """
    from npuval.history import timeline

    with _open(config) as store:
        known = store.last_status()
        node = subject if subject in known or check else None
        if node and node not in known:
            raise UsageError(f"history has no node {node[:80]!r}{near_miss(node, known)}")
        check = check or (None if node else subject)
        if node:
            visits = store.node_reports(node, limit)
            if check is None and card is None:
                rows = timeline.node_rows(visits)
            else:
                rows = timeline.result_rows(store, visits, check, card)
            checks = {result.check for _, _, visit in visits for result in visit.results}
        else:
            rows, checks = timeline.fleet_rows(store, check, card, limit)
    if check and not any(_matches(check, name) for name in checks):
        what = "node or check" if check == subject else "check"
        hint = near_miss(check[:80], [*checks, *known])
        raise UsageError(f"no {what} in the latest {limit} runs matches {check[:80]!r}{hint}")
    if json:
        print_json([{**row, "started_at": _iso(row["started_at"])} for row in rows])
    elif rows:
        hidden = ("run_id",) if node or check else ()
        columns = [
            key for key in rows[0] if key not in hidden and any(_shows(r[key]) for r in rows)
        ]
        print_table(columns, ([_cell(row[key]) for key in columns] for row in rows))
    else:
        say("History has nothing to show.")


def accept(
    target: Annotated[str, typer.Argument(metavar="ID|NODES", help=TARGET)],
    check: Check = None,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Take a new level as normal, and close its finding.

    Given nodes, it accepts their slowdowns, outliers, drifts and losses of coverage. A failure
    can be closed by its id, and is new again the next time the check fails.

    \b
    Examples:
      npuval accept 3fa9c2d1
      npuval accept 'npu[01-16]' --check compute.matmul
    """
    with _open(config) as store:
        finding, nodes = _resolve(store, target, check, config)
        chosen = [finding] if finding else _acceptable(store, nodes, check)
        store.accept([finding.id for finding in chosen], nodes or None)
    if json:
        print_json([finding.id for finding in chosen])
        return
    for finding in chosen:
        on = _fold([name for name in finding.nodes if not nodes or name in nodes])
        say(f"Accepted {finding.id} on {on}: {finding.summary}")


def mute(
    target: Annotated[
        str | None, typer.Argument(metavar="[ID|NODES]", help=f"{TARGET} Default: list the mutes.")
    ] = None,
    until: Annotated[
        str | None,
        typer.Option(metavar="DATE", help="2026-03-01, 2026-03-01T08:00, or a span: 12h, 3d, 2w."),
    ] = None,
    check: Check = None,
    reason: Annotated[str | None, typer.Option(help="Shown in the list.")] = None,
    lift: Annotated[bool, typer.Option("--lift", help="End the mute now.")] = False,
    list_: Annotated[bool, typer.Option("--list", help="List the mutes in force.")] = False,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Keep a finding, or nodes under maintenance, out of Slack until a date.

    A date without a time lasts to the end of that day, on this machine's clock.

    \b
    Examples:
      npuval mute 3fa9c2d1 --until 3d
      npuval mute 'npu[05-08]' --until 2030-03-01 --reason "new power supplies"
      npuval mute npu05 --lift
      npuval mute --list
    """
    from npuval.verdicts.mutes import Mute

    if target is None and (until or lift or check or reason):
        raise UsageError("name a finding's id or nodes, as in: npuval mute npu05 --until 3d")
    if target is not None and (list_ or bool(until) == lift):
        raise UsageError(f"give {target[:80]!r} either --until DATE or --lift")
    end = _until(until) if until else None
    with _open(config) as store:
        if target is not None:
            finding, nodes = _resolve(store, target, check, config, closed_too=lift)
            finding_id = finding.id if finding else None
            if end:
                store.lift(finding_id, nodes, check, exactly=True)
                store.mute(Mute(end, finding_id, frozenset(nodes), check, reason))
            elif not store.lift(finding_id, nodes, check):
                raise UsageError(f"{target[:80]!r} is not muted; `npuval mute --list` says what is")
        mutes = store.mutes()
    if json:
        print_json([{**vars(m), "until": _iso(m.until), "nodes": sorted(m.nodes)} for m in mutes])
    elif mutes:
        rows = [(m.finding or _fold(m.nodes), m.check, _moment(m.until), m.reason) for m in mutes]
        print_table(["muted", "check", "until", "reason"], rows)
    else:
        say("Nothing is muted.")


def _open(config: Path | None) -> "History":
    from npuval.config import load_config
    from npuval.history import History

    loaded = load_config(config)
    return History(loaded.history_url, loaded.verdicts)


def _resolve(
    store: "History",
    target: str,
    check: str | None,
    config: Path | None,
    closed_too: bool = False,
) -> "tuple[Finding | None, list[str]]":
    """The finding or the nodes that `target` names."""
    from npuval.config import load_config

    ever = store.findings(all=True)
    if finding := next((f for f in ever if f.id == target.lower()), None):
        if finding.state == "recovered" and not closed_too:
            raise UsageError(f"finding {finding.id} is closed already")
        if check:
            raise UsageError("--check goes with nodes, not with a finding's id")
        return finding, []
    known = {*store.last_status(), *(node.name for node in load_config(config).nodes)}
    known.update(name for mute in store.mutes() for name in mute.nodes)
    nodes = [target] if target in known else expand(target)
    if unknown := [name for name in nodes if name not in known]:
        ids = [finding.id for finding in ever if finding.state != "recovered"]
        hint = near_miss(unknown[0], [*known, *ids])
        raise UsageError(f"{unknown[0]!r} is neither a known node nor a finding's id{hint}")
    return None, nodes


def _acceptable(store: "History", nodes: list[str], check: str | None) -> "list[Finding]":
    wanted = set(nodes)
    theirs = [finding for finding in store.findings() if wanted.intersection(finding.nodes)]
    matching = [f for f in theirs if not check or any(_matches(check, name) for name in f.checks)]
    if chosen := [f for f in matching if f.kind not in ("failure", "flaky", "unreachable")]:
        return chosen
    if matching:
        first = matching[0]
        raise UsageError(
            f"finding {first.id} ({first.kind}) is no level to accept; "
            f"to silence it: npuval mute {first.id} --until DATE"
        )
    hint = near_miss(check or "", [name for finding in theirs for name in finding.checks])
    for_check = f" for {check[:80]!r}" if check else ""
    raise UsageError(f"no finding is open on {_fold(nodes)[:200]}{for_check}{hint}")


def _until(text: str) -> datetime:
    now, text = datetime.now(UTC), text.strip()
    try:
        if span := re.fullmatch(r"(\d+(?:\.\d+)?) ?([hdw])", text.lower()):
            end = now + timedelta(hours=float(span[1]) * {"h": 1, "d": 24, "w": 168}[span[2]])
        else:
            end = datetime.fromisoformat(text)
            if len(text) <= len("2026-03-01"):
                end = end.replace(hour=23, minute=59, second=59)
            end = end.astimezone(UTC)
    except (ValueError, OverflowError):
        raise UsageError(
            f"--until: {text[:80]!r} is not a date such as 2026-03-01, or a span such as 3d"
        ) from None
    if end <= now:
        raise UsageError(f"--until: {text} is in the past")
    return end


def _print_findings(found: "list[Finding]") -> None:
    rows = [
        (
            finding.id,
            finding.state + (",muted" if finding.muted else ""),
            finding.kind,
            _fold(finding.nodes) + (" (simulated)" if finding.simulated else ""),
            _cell(finding.devices),
            f"{finding.first_seen.astimezone(UTC):%Y-%m-%d}",
            finding.summary + (f" [changed: {_cell(finding.changed)}]" if finding.changed else ""),
        )
        for finding in found
    ]
    print_table(["id", "state", "kind", "nodes", "cards", "since", "summary"], rows)


def _shows(value: object) -> bool:
    return value is not False and bool(_cell(value))


def _cell(value: object) -> str | None:
    match value:
        case datetime():
            return _moment(value)
        case bool():
            return "yes" if value else "no"
        case float():
            return f"{value:.5g}"
        case list():
            return ",".join(map(str, value)) or None
        case dict():
            parts = (
                f"{key} {item[0]} -> {item[1]}" if isinstance(item, tuple) else f"{item} {key}"
                for key, item in value.items()
            )
            return ", ".join(parts) or None
    return None if value is None else str(value)


def _matches(pattern: str | None, check: str | None) -> bool:
    from npuval.verdicts.mutes import matches

    return matches(pattern, check)


def _fold(names: "list[str] | frozenset[str]") -> str:
    return next(iter(names)) if len(names) == 1 else fold(names)


def _moment(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def _iso(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat().replace("+00:00", "Z")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
