"""Checks that misbehave. They are passive, so that none waits for torch to load."""

import atexit
import contextlib
import os
import signal
import sys
import threading
import time
from functools import partial

from npuval_probe.check import Skip, check

unruly = partial(check, passive=True, host=True)


def _hang():
    print("about to hang")
    with open(os.environ["PIDS"], "a") as file:
        file.write(f"{os.getpid()}\n")
    time.sleep(600)


def _daemonise():
    if os.fork() == 0:
        os.setsid()
        if os.fork() == 0:
            time.sleep(600)
        os._exit(0)


@unruly("unruly.behaves")
def behaves(job):
    job.details.update(os.environ, folder=os.getcwd(), path=os.pathsep.join(sys.path))


@unruly("unruly.hangs")
def hangs(job):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _daemonise()
    _hang()


@unruly("unruly.stops")
def stops(job):
    os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(600)


@unruly("unruly.daemonises")
def daemonises(job):
    _daemonise()


@unruly("unruly.floods")
def floods(job):
    os.write(1, b"head \xff\xfe\n")
    for _ in range(1024):
        os.write(1, b"." * (1 << 20))
    os.write(2, b"tail")


@unruly("unruly.scribbles")
def scribbles(job):
    for descriptor in range(64):
        with contextlib.suppress(OSError):
            os.write(descriptor, b'{"outcome": "failed"}\n{"half')


@unruly("unruly.eats")
def eats(job):
    meal = b"x" * (400 << 20)
    time.sleep(len(meal))


@unruly("unruly.crashes")
def crashes(job):
    os.kill(os.getpid(), signal.SIGSEGV)


@unruly("unruly.leaves")
def leaves(job):
    os._exit(0)


@unruly("unruly.thread_raises")
def thread_raises(job):
    thread = threading.Thread(target=lambda: 1 / 0)
    thread.start()
    thread.join()


@unruly("unruly.hangs_at_exit")
def hangs_at_exit(job):
    job.measure("speed", [1, 2, 3], "GB/s")
    atexit.register(time.sleep, 600)


@unruly("unruly.crashes_at_exit")
def crashes_at_exit(job):
    atexit.register(os.abort)


@unruly("unruly.measures_nonsense")
def measures_nonsense(job):
    job.measure("speed", [float("nan")], "GB/s")


@unruly("unruly.hides_an_error")
def hides_an_error(job):
    print("npuSynchronizeDevice failed, error code is 507054", file=sys.stderr)


@unruly("unruly.one_rank_dies", processes=2)
def one_rank_dies(job):
    if job.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    job.receive()


@unruly("unruly.one_rank_skips", processes=2)
def one_rank_skips(job):
    if job.rank == 1:
        raise Skip("not here")
    job.receive()
