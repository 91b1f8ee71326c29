"""A deadline for calls that cannot be given one."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Value = TypeVar("Value")


def within(seconds: float, call: Callable[[], Value]) -> Value:
    """The call's value, or TimeoutError. A late call is left behind and does not delay our exit.

    Socket timeouts do not bound a name lookup, a trickling answer or a hung NFS mount.
    """
    outcome: Future[Value] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        raise TimeoutError(f"no answer in {seconds:.3g} s")
    return outcome.result()
