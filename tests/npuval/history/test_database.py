import socket
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from npuval.history import History, HistoryError, database
from tests.support import free_port


def refusal(url):
    with pytest.raises(HistoryError) as caught:
        History(url)
    assert "\n" not in str(caught.value) and "hunter2" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("history.db", "not valid"),
        ("postgresql://me:hunter2@127.0.0.1:port/db", "not valid"),
        ("postgressql://me:hunter2@127.0.0.1/db", "did you mean 'postgresql'"),
        ("sqlite://", "names no file"),
        ("sqlite://history.db", "names no file"),
    ],
)
def test_a_bad_url(url, words):
    assert words in refusal(url)


def test_a_corrupt_file_is_refused_and_left_as_it_is(tmp_path):
    path = tmp_path / "history.db"
    path.write_bytes(b"no database" * 500)
    assert f"{path}: file is not a database" in refusal(f"sqlite:///{path}")
    assert path.read_bytes() == b"no database" * 500
    assert str(path) in refusal(f"sqlite:///{path}/below.db")


def test_a_server_that_is_down_or_silent(monkeypatch):
    assert "refused" in refusal(f"postgresql://me@127.0.0.1:{free_port()}/db?password=hunter2")
    monkeypatch.setattr(database, "CONNECT_SECONDS", 2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert "timeout" in refusal(f"postgres://me:hunter2@127.0.0.1:{silent.getsockname()[1]}/db")


def test_a_lock_that_is_never_released_stops_writers_in_time_and_readers_not_at_all(monkeypatch):
    monkeypatch.setattr(database, "LOCK_SECONDS", 0.1)
    with (
        History("sqlite:///history.db") as history,
        closing(sqlite3.connect("history.db")) as other,
    ):
        other.execute("BEGIN IMMEDIATE")
        assert history.findings() == []
        with pytest.raises(HistoryError, match="locked"):
            history.notes.set("a", 1)


def test_a_current_schema_opens_without_alembic_or_numpy():
    History("sqlite:///history.db").close()
    code = """
import sys
from npuval.history import History
History("sqlite:///history.db").findings()
sys.exit(bool({"alembic", "numpy"} & set(sys.modules)))
"""
    subprocess.run([sys.executable, "-c", code], check=True)
