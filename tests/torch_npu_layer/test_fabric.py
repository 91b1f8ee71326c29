"""The collectives between nodes, through the real wheel's HCCL process group."""

from pathlib import Path

import pytest

from tests.support import processes_with
from tests.torch_npu_layer import node

pytestmark = pytest.mark.torch_npu


@pytest.fixture
def fabric(npuval, tmp_path):
    """Runs the fabric over stand-in nodes of two cards, each given as its name and its faults."""

    def run(*arguments, status, **nodes):
        configs = [
            node.lay_out(tmp_path / "nodes" / name, name=name, faults=faults)
            for name, faults in nodes.items()
        ]
        tables = "".join(config.read_text() for config in configs)
        Path("npuval.toml").write_text(f"[fabric]\nall_nodes = true\n{tables}")
        done = npuval("run", "--json", *arguments, status=status)
        assert processes_with(tmp_path / "nodes") == []
        return done.json

    return run


def test_every_card_takes_part(fabric):
    report = fabric("--only", "fabric", a="", b="", status=0)

    assert len(report["nodes"]) == 2
    for each in report["nodes"]:
        assert not each["simulated"]
        assert [
            (r["check"], r["devices"], r["outcome"])
            for r in each["results"]
            if r["check"].startswith("fabric.")
        ] == [
            ("fabric.all_reduce", [0], "passed"),
            ("fabric.all_reduce", [1], "passed"),
            ("fabric.all_nodes", [], "passed"),
        ]


def test_a_card_that_exchanges_nothing_is_named_and_its_partners_are_not(fabric):
    nodes = {"a": "", "b": "", "c": "", "d": "all-reduce:nothing@1"}
    report = fabric("--only", "fabric.all_reduce", status=1, **nodes)

    (failure,) = [finding for finding in report["findings"] if finding["kind"] == "failure"]
    assert (failure["nodes"], failure["devices"]) == (["d"], [1])
    assert "wrong sum" in failure["summary"]
