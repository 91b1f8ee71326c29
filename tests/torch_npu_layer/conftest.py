import pytest

from tests.support import need, processes_with
from tests.torch_npu_layer import node


@pytest.fixture(autouse=True)
def built():
    need(
        "the torch_npu layer (make -C tests/torch_npu_layer)",
        node.PYTHON.exists() and (node.libraries() / "libascendcl.so").exists(),
    )


@pytest.fixture
def validate(npuval, tmp_path):
    """Runs `npuval check` on a new stand-in node, and returns that node's part of the report."""

    def run(*arguments, status, env=None, **described):
        config = node.lay_out(tmp_path / "node", **described)
        done = npuval("check", "--config", config, "--json", *arguments, status=status, env=env)
        assert processes_with(tmp_path / "node") == []
        (report,) = done.json["nodes"]
        assert not report["simulated"]
        return report

    return run
