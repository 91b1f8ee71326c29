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
def validate(npuval, tmp_path, monkeypatch):
    """Runs `npuval check` on a new stand-in node, and returns that node's part of the report."""
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)  # It would hide lost output.

    def run(*arguments, status, timeout=500, **described):
        config = node.lay_out(tmp_path / "node", **described)
        command = ["check", "--config", config, "--json", *arguments]
        done = npuval(*command, status=status, timeout=timeout)
        assert processes_with(tmp_path / "node") == []
        (report,) = done.json["nodes"]
        assert not report["simulated"]
        return report

    return run
