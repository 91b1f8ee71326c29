"""Text in npu-smi's layouts, and little scripts that stand in for the vendor's tools."""

import os
import shlex

RULE = "+===========================+===============+==================================+"
THIN = RULE.replace("=", "-")


def info_table(chips, jobs=(), *, name="910B2", second="", release="25.2.0", processes=True):
    """`chips` are (NPU id, chip id, second column, used MB); `jobs` are (NPU id, chip id)."""
    lines = [
        THIN,
        f"| npu-smi {release}        Version: {release}       |",
        THIN,
        "| NPU   Name   | Health  | Power(W)    Temp(C)     Hugepages-Usage(page)|",
        f"| Chip  {second} | Bus-Id  | AICore(%)   Memory-Usage(MB)  HBM-Usage(MB)  |",
        RULE,
    ]
    for npu, chip, extra, used in chips:
        lines += [
            f"| {npu}     {name}   | OK   | {'-' if chip else 88.5}   43    0    / 0   |",
            f"| {chip}     {extra} | 0000:C{chip}:00.0  | 0    0    / 0   {used:<5}/ 65536  |",
            RULE,
        ]
    if processes:
        lines += [THIN, "| NPU  Chip | Process id | Process name | Process memory(MB) |", RULE]
        for npu in dict.fromkeys(chip[0] for chip in chips):
            rows = [f"| {n}   {c}  | 7311  | python  | 120  |" for n, c in jobs if n == npu]
            lines += [*(rows or [f"| No running processes found in NPU {npu}    |"]), RULE]
    return "\n".join(lines) + "\n"


def install_script(monkeypatch, folder, name, script):
    (folder / "bin").mkdir(exist_ok=True)
    path = folder / "bin" / name
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    monkeypatch.setenv("PATH", f"{path.parent}{os.pathsep}{os.environ['PATH']}")
    return path


def install_tool(monkeypatch, folder, name, answers):
    """A tool that prints the answer to its arguments, and supports no others."""
    cases = "".join(f"'{key}') printf %s {shlex.quote(text)};;\n" for key, text in answers.items())
    refusal = "*) echo 'This device does not support querying that.'; exit 215;;"
    install_script(monkeypatch, folder, name, f'case "$*" in\n{cases}{refusal}\nesac')
