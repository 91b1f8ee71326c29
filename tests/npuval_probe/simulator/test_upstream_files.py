"""torch_npu's own tests, unmodified. Most spawn a fresh interpreter, so these are a sample."""

import subprocess

import pytest

from tests.support import need

pytestmark = pytest.mark.slow

# Upstream's port is fixed, so it gets a network of its own.
OWN_NETWORK = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@pytest.mark.parametrize(
    ("file", "cases", "count"),
    [
        ("test_npu_prefetch.py", ["test_npu_prefetch"], 4),
        ("test_ipc_event.py", ["copy1", "copy2", "test_ipc_event_2", "test_event_handle"], 6),
        ("test_allreduce.py", ["uint8_avg", "offset"], 2),
        ("test_device.py", ["test_with_device", "test_storage1"], 2),
        ("test_npu_primary_ctx.py", ["test_pin_memory"], 1),
    ],
)
def test_they_pass(node, shared, file, cases, count):
    need("unshare with ip", subprocess.run([*OWN_NETWORK, "true"]).returncode == 0)
    chosen = [f"-k={case}" for case in cases]
    done = node().python(shared / "upstream" / file, *chosen, prefix=OWN_NETWORK)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    assert f"Ran {count} test" in done.stderr and "skipped" not in done.stderr
