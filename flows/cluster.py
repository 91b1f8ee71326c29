"""The cluster flow: every node, the fabric between them, then the verdicts and the alert."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import copy_context
from typing import Any, Literal

from prefect import flow
from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.runtime import flow_run
from prefect.states import Completed, Failed, State

from flows.context import current_run
from flows.node import validate_node
from npuval.config import Node, load_config
from npuval.models import Status
from npuval.reports import words
from npuval.run import Run
from npuval.selection import Selection
from npuval.visits import Target, add_second_measurements
from tasks.base import display_only, step
from tasks.judge import judge
from tasks.notify import notify, slack_credentials
from tasks.record import record

_PROGRESS_SECONDS = 3


@flow(name="validate-cluster", persist_result=False)
def validate_cluster(
    nodes: Sequence[str] = (),
    level: Literal["quick", "standard", "deep"] = "standard",
    checks: Sequence[str] = (),
    skip: Sequence[str] = (),
    cards: Sequence[int] = (),
    alert: bool = True,
    baseline: bool = True,
) -> State[Any]:
    """Validates the cluster's nodes, and tells Slack what changed.

    Args:
        nodes: The nodes to validate. Leave it empty for all.
        level: About 2, 10 or 60 minutes on a node of 8 cards.
        checks: Only these checks or groups. Leave it empty for all.
        skip: Not these checks or groups.
        cards: Only these cards, numbered as npu-smi shows them. Leave it empty for all.
        alert: Tell Slack of new and recovered findings.
        baseline: Let this run's measurements enter the baseline.
    """
    run = current_run.get(None)  # `npuval run` brings its own, with its flags.
    if run is None:
        config = load_config()
        config = config.choose(nodes, "nodes") if nodes else config
        selection = Selection(level, tuple(checks), tuple(skip), tuple(cards))
        run = Run(config, selection, alert=alert, baseline=baseline)
    token = current_run.set(run)
    try:
        return _validate(run)
    finally:
        current_run.reset(token)


def _validate(run: Run) -> State[Any]:
    minutes = run.config.run.deadline_minutes
    deadline = threading.Timer(
        minutes * 60, run.stop, [f"past the deadline of {minutes:g} minutes"]
    )
    deadline.daemon = True
    deadline.start()
    try:
        run.credentials = slack_credentials(run.config.slack)
        run.flow_run_url = flow_run.ui_url if run.has_ui else None
        run.begin()
        _for_each(run, run.config.nodes, lambda node: _named(_visit, node)(node.name))
        run.refuse_if_misused()
        suspects = {} if run.interrupted else run.suspects()
        again = [node for node in run.config.nodes if node.name in suspects]
        _for_each(run, again, lambda n: _named(_measure_again, n)(n.name, suspects[n.name]), False)
    except BaseException as error:
        run.abandon(error)
        raise
    finally:
        deadline.cancel()
    judge(run)
    record(run)
    notify(run)
    report = run.judge()
    failed = any(node.status is Status.FAILED for node in report.nodes) or report.interrupted
    return (Failed if failed else Completed)(message=words.headline(report))


@step("visit")
def _visit(name: str) -> None:
    run = current_run.get()
    node = run.config.node(name)
    if refused := run.reserve(node):
        run.complete(refused)
        return
    with display_only(f"the flow run of {name}"):
        validate_node(name, return_state=True)
    if name not in run.nodes:
        run.validate(node)  # Prefect would not start its flow.


@step("measure again")
def _measure_again(name: str, targets: list[Target]) -> None:
    run = current_run.get()
    add_second_measurements(run.nodes[name], run.measure(run.config.node(name), targets))


def _named(task: Any, node: Node) -> Any:
    return task.with_options(task_run_name=f"{task.name} {node.name}")


def _for_each(
    run: Run, nodes: Sequence[Node], work: Callable[[Node], None], show_progress: bool = True
) -> None:
    """Concurrently, up to the configured bound, while this thread stays free to be cancelled."""
    artifact = None
    if show_progress:
        with display_only("the progress"):
            artifact = create_progress_artifact(0.0, description="Checks done", _sync=True)
    with ThreadPoolExecutor(run.config.run.concurrency) as pool:
        try:
            futures = [pool.submit(copy_context().run, work, node) for node in nodes]
            pending = set(futures)
            while pending:
                pending = wait(pending, _PROGRESS_SECONDS).not_done
                if artifact:
                    with display_only("the progress"):
                        update_progress_artifact(artifact, run.percent_done(), _sync=True)
        except BaseException:
            run.stop("the run was cancelled")
            raise
    for future in futures:
        future.result()
