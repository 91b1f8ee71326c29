"""Findings that the operator has silenced."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from fnmatch import fnmatchcase

from npuval.models import Finding


@dataclass(frozen=True)
class Mute:
    """Either one finding, or nodes: all their checks, or those that match `check`."""

    until: datetime
    finding: str | None = None
    nodes: frozenset[str] = field(default_factory=frozenset)
    check: str | None = None
    reason: str | None = None


def matches(pattern: str | None, check: str | None) -> bool:
    """`pattern` is a glob of check names, or a group such as `bandwidth`. None matches all."""
    if pattern is None:
        return True
    return check is not None and (fnmatchcase(check, pattern) or check.startswith(f"{pattern}."))


def is_muted(finding: Finding, mutes: Sequence[Mute], now: datetime, on: str | None = None) -> bool:
    """A finding that several nodes share stays audible until all of them are muted.

    `on` asks about one of them only.
    """
    current = [mute for mute in mutes if mute.until > now]
    if any(mute.finding == finding.id for mute in current):
        return True
    silenced = [mute.nodes for mute in current if matches(mute.check, finding.check)]
    return all(any(node in nodes for nodes in silenced) for node in ([on] if on else finding.nodes))
