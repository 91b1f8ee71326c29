"""Running the vendor's tools, which hang and babble when the driver is unwell."""

from __future__ import annotations

import contextlib
import os
import re
import selectors
import shutil
import signal
import subprocess
import time

INSTALL_FOLDERS = ("/usr/local/bin", "/usr/local/sbin", "/usr/local/Ascend/driver/tools")
TIMEOUT_SECONDS = 25.0
MAX_OUTPUT_BYTES = 1 << 20

_TERMINAL_CODE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\(B)|[\x00-\x08\x0e-\x1f\x7f\ufeff]")
_UNSUPPORTED = re.compile(
    r"not support|unsupported|n't support|not permitted|permission|\broot user", re.IGNORECASE
)
_TELLING = re.compile(r"-8\d{3}\b|dcmi|error|fail|denied|invalid", re.IGNORECASE)


class ToolError(Exception):
    """A tool failed, hung or printed something else than was asked for. One line."""


class ToolMissing(ToolError):
    """The tool is not installed."""


class ToolUnsupported(ToolError):
    """This chip or driver does not know the query, or answers it only for root."""


def find_tool(name: str) -> str:
    folders = os.pathsep.join([os.environ.get("PATH", os.defpath), *INSTALL_FOLDERS])
    path = shutil.which(name, path=folders)
    if path is None:
        forbidden = shutil.which(name, os.F_OK, folders)
        raise ToolMissing(f"{name} is not {'open to this user' if forbidden else 'installed'}")
    return path


def run_tool(name: str, *arguments: object, timeout: float | None = None) -> str:
    """What the tool printed, standard error last. Raises ToolError unless it exits with 0."""
    words = [str(argument) for argument in arguments]
    command = " ".join([name, *words])
    try:
        process = subprocess.Popen(
            [find_tool(name), *words],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
    except OSError as error:
        raise ToolError(f"{command} could not start: {error.strerror or error}") from None
    try:
        output = _collect(process, command, timeout or TIMEOUT_SECONDS)
    finally:
        _end(process)
    if process.returncode < 0:
        raise ToolError(f"{command} was ended by signal {-process.returncode}")
    if process.returncode:
        raise refusal(command, f"exited with {process.returncode}", output)
    return output


def refusal(command: str, what: str, output: str) -> ToolError:
    """The error for a tool whose output is no answer. Some refusals exit with 0."""
    lines = [line for line in clean_lines(output) if line]
    # The first message precedes many errors and identifies none.
    lines.sort(key=lambda line: ("DrvMngGetConsoleLogLevel" in line, not _TELLING.search(line)))
    unsupported = next(filter(_UNSUPPORTED.search, lines), None)
    line = unsupported or next(iter(lines), "no output")
    kind = ToolUnsupported if unsupported else ToolError
    return kind(f"{command} {what}: {' '.join(line.split())[:200]}")


def clean_lines(text: str) -> list[str]:
    """The lines, without indentation, colours and other terminal codes."""
    return [line.strip() for line in _TERMINAL_CODE.sub("", text).splitlines()]


def parse_fields(text: str) -> list[tuple[str, str]]:
    """The `Name : value` lines, names in lower case. A continued value has an empty name."""
    parts = (line.partition(":") for line in clean_lines(text))
    return [
        (" ".join(name.lower().split()), value.strip()) for name, colon, value in parts if colon
    ]


def parse_number(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch(r"[0-9]{1,18}", text) else None


def _collect(process: subprocess.Popen[bytes], command: str, timeout: float) -> str:
    assert process.stdout and process.stderr
    deadline = time.monotonic() + timeout
    hung = ToolError(f"{command} did not answer within {timeout:g} s")
    outputs = {process.stdout.fileno(): bytearray(), process.stderr.fileno(): bytearray()}
    with selectors.DefaultSelector() as selector:
        for descriptor in outputs:
            selector.register(descriptor, selectors.EVENT_READ)
        while selector.get_map():
            exited = process.poll() is not None
            ready = selector.select(0 if exited else 0.1)
            if exited and not ready:
                break  # A child of the tool still holds the pipes.
            for key, _ in ready:
                data = os.read(key.fd, 1 << 16)
                outputs[key.fd] += data
                if not data:
                    selector.unregister(key.fd)
            if sum(map(len, outputs.values())) > MAX_OUTPUT_BYTES:
                raise ToolError(f"{command} printed more than {MAX_OUTPUT_BYTES >> 20} MiB")
            if time.monotonic() > deadline:
                raise hung
    try:
        process.wait(max(deadline - time.monotonic(), 0.1))
    except subprocess.TimeoutExpired:
        raise hung from None
    return b"\n".join(filter(None, outputs.values())).decode("utf-8", "replace")


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)
    # A process that is stuck in the driver outlives SIGKILL.
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(2)
    for pipe in (process.stdout, process.stderr):
        if pipe:
            pipe.close()
