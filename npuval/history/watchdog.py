"""A deadline for each answer from PostgreSQL.

A frozen server's kernel still answers keepalives, and `statement_timeout` is the server's to keep.
"""

import os
import socket
import threading
from contextlib import suppress
from typing import Any

import psycopg
from sqlalchemy import Engine, event


def watch(engine: Engine, seconds: float) -> None:
    class Watched(psycopg.Connection[Any]):
        # Every exchange passes through `wait`. Only late releases give it a timeout of its own.
        def wait(self, *args: Any, **kwargs: Any) -> Any:
            late = threading.Event()
            with socket.socket(fileno=os.dup(self.pgconn.socket)) as line:

                def hang_up() -> None:
                    late.set()
                    with suppress(OSError):
                        line.shutdown(socket.SHUT_RDWR)

                timer = threading.Timer(seconds, hang_up)
                timer.daemon = True
                timer.start()
                try:
                    return super().wait(*args, **kwargs)
                except psycopg.OperationalError:
                    if late.is_set():
                        raise psycopg.OperationalError(f"no answer in {seconds:g} s") from None
                    raise
                finally:
                    timer.cancel()
                    timer.join()

    @event.listens_for(engine, "do_connect")
    def connect(_dialect: object, _record: object, args: Any, options: Any) -> Watched:
        return Watched.connect(*args, **options)
