"""Takes one run through the cluster flow in this process, as `npuval run` does."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextvars import copy_context
from pathlib import Path
from typing import Any, cast

from deployments.embedded import EmbeddedServer
from deployments.environment import prepare
from npuval.config import Config
from npuval.errors import UsageError
from npuval.models import RunReport
from npuval.run import Run

_FLUSH_SECONDS = 20


@contextlib.contextmanager
def prefect_server(config: Config, stopped: Callable[[], object] = bool) -> Iterator[bool]:
    """The configured server, else an embedded one; yields whether it has a UI to link to.

    Prefect must not have been imported yet.
    """
    prepare(config)
    # Prefect's log belongs in its UI; the terminal has our progress and summary.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    os.environ.setdefault("PREFECT_CLIENT_MAX_RETRIES", "2")
    from prefect import settings

    from tasks.base import finished_task_runs

    if url := settings.get_current_settings().api.url:
        _refuse_if_down(url)
        yield True
        _flush()
        return
    server = EmbeddedServer(Path(os.environ["PREFECT_HOME"]).expanduser())
    ours = {
        settings.PREFECT_API_URL: server.api_url,
        settings.PREFECT_API_AUTH_STRING: server.auth_string,
    }
    for name in ("no_proxy", "NO_PROXY"):
        os.environ[name] = ",".join(filter(None, [os.environ.get(name), "127.0.0.1"]))
    with server.running(stopped), settings.temporary_settings(ours):
        yield False
        _flush()
        server.await_recorded(finished_task_runs)


def run_flow(run: Run) -> RunReport:
    """Inside `prefect_server`. If Prefect fails on the way, the run is finished without it."""
    from flows.cluster import validate_cluster
    from flows.context import current_run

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

    if not run.interrupted:
        # Off the main thread Prefect leaves signals alone, and they stay ours to handle.
        thread = threading.Thread(target=copy_context().run, args=[call], daemon=True)
        thread.start()
        while thread.is_alive():
            thread.join(0.2)
    if run.refusal:
        raise run.refusal
    for error in raised:
        run.problems.append(f"Prefect failed during the run: {type(error).__name__}: {error}")
    return run.notify()


def _refuse_if_down(url: str) -> None:
    from prefect import get_client

    try:
        with get_client(sync_client=True) as client:
            client.read_flows(limit=1)
    except Exception as error:  # Prefect has no one error for a server that does not answer.
        why = str(error).partition("\n")[0]
        raise UsageError(f"the Prefect server at {url} cannot be used: {why}") from None


def _flush() -> None:
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    # Both complain at length about a server that has gone.
    logging.getLogger("prefect._internal").setLevel(logging.CRITICAL)
    for worker in (EventsWorker, APILogWorker):
        worker.drain_all(timeout=_FLUSH_SECONDS, at_exit=False)
