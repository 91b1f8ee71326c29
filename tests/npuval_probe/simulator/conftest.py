import inspect
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from npuval_probe.simulator.spec import Simulation


@pytest.fixture(scope="session")
def forker():
    with subprocess.Popen(
        [sys.executable, Path(__file__).with_name("forker.py")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env={**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "OMP_NUM_THREADS": "1"},
    ) as process:
        yield process


class Node:
    """A simulated node, in a folder whose name would trip a careless shell script."""

    def __init__(self, request, folder, shape, faults):
        chip, devices = shape.split("x")
        self._request = request
        self.folder = folder
        folder.mkdir()
        simulation = Simulation.parse(chip, int(devices), faults)
        self.env = simulation.environment(str(folder), {"PATH": os.environ["PATH"]})

    def run(self, scenario, *arguments, ranks=None, status=0, seconds=120, env=None):
        """Runs the source of `scenario` in a process of its own, or in one for each rank.

        It sees its arguments (a rank's number first), torch, torch_npu, dist, pytest, os and
        threading, and nothing else of the test.
        """
        lines, first = inspect.getsourcelines(scenario)
        common = {
            "source": "\n" * (first - 1) + textwrap.dedent("".join(lines)),
            "file": inspect.getsourcefile(scenario),
            "env": {**self.env, **(env or {})},
            "seconds": seconds,
        }
        each = [arguments] if ranks is None else [(rank, *arguments) for rank in range(ranks)]
        logs = [self.folder / f"{number}.log" for number in range(len(each))]
        forker = self._request.getfixturevalue("forker")
        requests = [
            {**common, "arguments": own, "log": str(log)}
            for own, log in zip(each, logs, strict=True)
        ]
        print(json.dumps(requests), file=forker.stdin, flush=True)
        statuses = json.loads(forker.stdout.readline())
        output = "".join(log.read_text() for log in logs)
        assert statuses == [status] * len(each), output
        return output

    def python(self, *arguments, env=None, prefix=()):
        return subprocess.run(
            [*prefix, sys.executable, *arguments],
            env={**os.environ, **self.env, **(env or {})},
            capture_output=True,
            text=True,
            timeout=500,
        )

    @property
    def opened(self):
        path = self.folder / "opened"
        return [int(line) for line in path.read_text().split()] if path.exists() else []


@pytest.fixture
def node(request, tmp_path):
    def make(shape="910B3x2", *faults):
        folder = tmp_path / f"it's node $HOME {len(list(tmp_path.iterdir()))}"
        return Node(request, folder, shape, faults)

    return make
