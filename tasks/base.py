"""What all of our tasks share."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar
from uuid import UUID

import httpx
from prefect import Task, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.exceptions import Abort, MissingContextError
from prefect.logging import get_logger

Parameters = ParamSpec("Parameters")
Value = TypeVar("Value")

finished_task_runs: list[UUID] = []
"""An embedded server must live until it has recorded these."""


class _Server:
    is_away = False
    """Since it last failed to answer. Each call would cost the run a timeout, so few are made."""


server = _Server()


def _note(_task: Any, task_run: Any, _state: Any) -> None:
    finished_task_runs.append(task_run.id)


def step(name: str) -> Callable[[Callable[Parameters, Value]], Task[Parameters, Value]]:
    """A task that always runs: a cached result would be last night's."""
    return task(
        name=name,
        task_run_name=name,
        cache_policy=NO_CACHE,
        persist_result=False,
        on_completion=[_note],
        on_failure=[_note],
    )


@contextlib.contextmanager
def display_only(what: str) -> Iterator[None]:
    """Our database is the record and Prefect the display, so its trouble ends no run."""
    try:
        yield
    except (Exception, Abort) as error:  # Abort: someone ended that flow run in the UI.
        if isinstance(error, httpx.TransportError):
            server.is_away = True
        get_logger("npuval").warning("Prefect did not take %s: %s", what, error)


def log() -> "logging.Logger | logging.LoggerAdapter[logging.Logger]":
    """The run's log in the UI, if Prefect is still with us."""
    try:
        return get_run_logger()
    except MissingContextError:
        return get_logger("npuval")
