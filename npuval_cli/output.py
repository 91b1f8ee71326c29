"""Printing. Text from users and nodes is never read as markup or as terminal codes."""

import json
import sys
from collections.abc import Iterable, Sequence

from npuval.reports.plain_text import plain


def say(text: str = "") -> None:
    print(plain(text), flush=True)


def warn(text: str) -> None:
    print(plain(text), file=sys.stderr, flush=True)


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2), flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns that never wrap, so that each row stays one line for grep."""
    lines = [[name.upper() for name in header]]
    lines += [["-" if c is None else " ".join(plain(c).split()) for c in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        say("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
