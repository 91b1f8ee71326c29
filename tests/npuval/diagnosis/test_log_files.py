import gzip
import tracemalloc

import pytest

from npuval.diagnosis import diagnose_file
from npuval.errors import UsageError

LINE = "[rank1]: 训练失败 error code is 507054"
LOG = "step 1 正常\r\n" * 30_000 + LINE + "\r\nbye\r\n"


def saved(tmp_path, data):
    (tmp_path / "log").write_bytes(data)
    return tmp_path / "log"


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "gb18030"])
def test_a_log_reads_the_same_however_it_was_saved(tmp_path, encoding, pack):
    found = diagnose_file(saved(tmp_path, pack(LOG.encode(encoding))))
    assert (found.cause, found.evidence) == ("hardware-memory", LINE)


def test_a_stray_byte_does_not_garble_the_line(tmp_path):
    assert diagnose_file(saved(tmp_path, b"\xe8" + LINE.encode())).evidence == "\ufffd" + LINE


def test_zeros_after_gzip_data_are_no_damage(tmp_path):
    assert (
        diagnose_file(saved(tmp_path, gzip.compress(LOG.encode()) + bytes(1 << 19))).evidence
        == LINE
    )


def test_joined_and_unfinished_gzip_files_are_read(tmp_path):
    data = gzip.compress(b"first\n") + gzip.compress(b"second\nEJ0001: x\n")[:-8]
    assert diagnose_file(saved(tmp_path, data)).cause == "device-busy"


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_an_endless_line_takes_little_memory(tmp_path, pack):
    path = saved(tmp_path, pack(b"." * 20_000_000 + b" EL0004: x"))
    tracemalloc.start()
    try:
        found = diagnose_file(path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert found.cause == "out-of-memory"
    assert peak < 5_000_000


@pytest.mark.parametrize(("data", "why"), [(b"PK\x03\x04", "unpack"), (b"\x1f\x8bxxxx", "damaged")])
def test_what_cannot_be_read_is_not_called_unknown(tmp_path, data, why):
    with pytest.raises(UsageError, match=why):
        diagnose_file(saved(tmp_path, data))
