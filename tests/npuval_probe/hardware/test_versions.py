import pytest
from hypothesis import given
from hypothesis import strategies as st

from npuval_probe.hardware.versions import cann_version, parse_version


@pytest.mark.parametrize(
    "name",
    [
        "aarch64-linux/ascend_toolkit_install.info",
        "x86_64-linux/ascend_toolkit_install.info",
        "ascend_nnae_install.info",
        "share/info/runtime/version.info",
    ],
)
def test_each_layout(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("innerversion=V100\r\nversion=8.2.RC1\r\n")
    assert cann_version({"ASCEND_HOME_PATH": str(tmp_path)}) == "8.2.RC1"
    environ = {"ASCEND_HOME_PATH": "/nowhere", "ASCEND_TOOLKIT_HOME": str(tmp_path)}
    assert cann_version(environ) == "8.2.RC1"
    assert cann_version({"ASCEND_HOME_PATH": ""}) is None


@given(st.from_regex(r"[0-9][0-9A-Za-z.-]{0,20}", fullmatch=True), st.text())
def test_a_version_is_read_as_written(version, rest):
    assert parse_version(f"package_version=1\nVersion={version}\n{rest}") == version
