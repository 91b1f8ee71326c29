"""Imports torch once, then runs each scenario that it is sent in a forked, untouched process."""

import importlib
import json
import os
import signal
import sys
import threading
import traceback

import pytest
import torch


def run(request):
    signal.alarm(request["seconds"])
    log = os.open(request["log"], os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update(request["env"])
    sys.path.insert(0, request["env"]["PYTHONPATH"])
    try:
        scope = {"os": os, "threading": threading, "pytest": pytest, "torch": torch}
        scope.update(dist=torch.distributed, torch_npu=importlib.import_module("torch_npu"))
        exec(compile(request["source"], request["file"], "exec"), scope)
        scope["scenario"](*request["arguments"])
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    for line in sys.stdin:
        children = [os.fork() or run(request) for request in json.loads(line)]
        statuses = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in children]
        print(json.dumps(statuses), flush=True)
