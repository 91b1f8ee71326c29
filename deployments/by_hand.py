"""Takes one run through the cluster flow in this process, as `npuval run` does."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from contextvars import copy_context
from typing import Any, cast

from deployments.environment import bypass_proxy, configured_server, flush, prepare
from deployments.server import Server
from npuval.config import Config
from npuval.models import RunReport
from npuval.reports import words
from npuval.run import Run


@contextlib.contextmanager
def prefect_server(config: Config, stopped: Callable[[], object] = bool) -> Iterator[bool]:
    """The configured server, else that of `npuval serve`, else an embedded one.

    Yields whether it has a UI to link to. Prefect must not have been imported yet.
    """
    prepare(config)
    # Prefect's log belongs in its UI; the terminal has our progress and summary.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    from prefect import settings

    from tasks.base import task_runs

    if configured_server():
        yield True
        flush()
        return
    server = Server.embedded()
    ours: dict[Any, str | None] = {
        settings.PREFECT_API_URL: server.api_url,
        settings.PREFECT_API_AUTH_STRING: server.auth_string,
    }
    bypass_proxy(server.url)
    with server.running(stopped), settings.temporary_settings(ours):
        yield False
        flush()
        server.await_recorded(task_runs)


def run_flow(run: Run) -> RunReport:
    """Inside `prefect_server`. If Prefect fails on the way, the run is finished without it."""
    from flows.cluster import carry_out, validate_cluster
    from flows.context import current_run
    from tasks.base import server

    raised: list[BaseException] = []

    def call() -> None:
        current_run.set(run)
        chosen = run.selection
        try:
            validate_cluster(
                nodes=[node.name for node in run.config.nodes[:1000]],
                level=cast(Any, chosen.level),
                checks=chosen.only,
                skip=chosen.skip,
                cards=chosen.cards,
                alert=run.alert,
                baseline=run.baseline,
                return_state=True,
            )
        except BaseException as error:
            raised.append(error)
            server.is_away = True
            if not (run.nodes or run.refusal or run.interrupted):
                carry_out(run)

    if not run.interrupted:
        # Off the main thread Prefect leaves signals alone, and they stay ours to handle.
        thread = threading.Thread(target=copy_context().run, args=[call], daemon=True)
        thread.start()
        while thread.is_alive():
            thread.join(0.2)
    if run.refusal:
        raise run.refusal
    report = run.notify()
    if raised and not run.interrupted:
        why = f"{type(raised[0]).__name__}: {words.line(raised[0], 200)}"
        report.problems.append(f"Prefect failed during the run, so its UI lacks some of it: {why}")
    return report
