"""What the verdicts remember between runs, so that judging never rereads old reports."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from npuval.models import Finding, FindingKind

Software = dict[str, str | None]
Changes = dict[str, tuple[str | None, str | None]]
NodeKey = tuple[str, bool]
"""A node's name, and whether it is simulated."""

Scope = Literal["card", "link", "cards", "node", "path", "inconclusive"]


@dataclass(slots=True)
class Alarm:
    """A confirmed loss of performance. Levels are costs, as in `Series`."""

    kind: FindingKind
    normal: float
    margin: float
    level: float
    changed: Changes
    peers: int = 0
    creeping: bool = False
    """Much of the loss was there for nights before it could be confirmed."""
    steps: int = 0
    """How often it has fallen further since. Each step is a finding of its own."""
    good_nights: int = 0
    fleet_wide: bool = False
    """Most nodes had declined with it, though they may cross the line weeks apart."""


@dataclass(slots=True)
class Series:
    """One metric of one card or link.

    It holds costs: logarithms of the values, signed so that more is worse. Ratios become
    differences, and times and speeds are judged alike.
    """

    check: str
    devices: list[int]
    good: list[float] = field(default_factory=list)
    recent: list[float] = field(default_factory=list)
    software: list[int] = field(default_factory=list)
    """For each of `recent`, an index into `NodeMemory.software`."""
    best: float | None = None
    """The best baseline it has held, which a drift cannot drag along."""
    slow_nights: int = 0
    outlier_nights: int = 0
    alarm: Alarm | None = None
    relapses: int = 0
    accepted: bool = False
    level: int = 2
    """The lowest level of run that has measured it."""
    missed: int = 0


@dataclass(slots=True)
class Trail:
    """The latest outcomes of a check that has failed lately in one place."""

    check: str
    devices: list[int]
    peer: str | None = None
    """The other end, if the path between two nodes is at fault."""
    outcomes: str = ""
    """Oldest first: `p` passed, `f` failed, `k` passed only on a rerun."""
    kind: Literal["failure", "flaky"] | None = None
    since: int = 0
    changed: Changes = field(default_factory=dict)
    level: int = 0
    missed: int = 0


@dataclass(slots=True)
class Counter:
    check: str
    devices: list[int]
    value: float
    level: int
    grew_at: float | None = None
    missed: int = 0


@dataclass(slots=True)
class Ran:
    """A check that has reached a conclusion in one place."""

    check: str
    devices: list[int]
    level: int
    passed_on: int | None = None
    """An index into `NodeMemory.software`."""
    skips: bool = False
    missed: int = 0


@dataclass(slots=True)
class NodeMemory:
    runs: int = 0
    chip: str | None = None
    card_count: int = 0
    cards: dict[int, str | None] = field(default_factory=dict)
    """Every card that the node should have, with its serial."""
    vanished: bool = False
    software: list[Software] = field(default_factory=list)
    """Each stack that it has had, in order."""
    behind: dict[str, int] = field(default_factory=dict)
    """Software entries whose upgrade it missed, and for how many runs."""
    stays_on: Software = field(default_factory=dict)
    """Old versions that the operator accepted."""
    unreachable: bool = False
    idle_nights: int = 0
    idle_counted: datetime | None = None
    ran: dict[str, Ran] = field(default_factory=dict)
    trails: dict[str, Trail] = field(default_factory=dict)
    series: dict[str, Series] = field(default_factory=dict)
    counters: dict[str, Counter] = field(default_factory=dict)

    def changes(self, since: int | None, until: int = -1) -> Changes:
        """What differs between two of its stacks."""
        if since is None or since < 0:
            return {}
        old, new = self.software[since], self.software[until]
        return {k: (old.get(k), new.get(k)) for k in sorted(old | new) if old.get(k) != new.get(k)}


@dataclass(slots=True)
class Member:
    """One node's part in a finding. It lasts while any of its signs does."""

    signs: set[str]
    scope: Scope
    devices: list[int]
    checks: list[str]
    text: str
    joined_run: int


@dataclass(slots=True)
class Case:
    """A finding, with what is needed to carry it from run to run."""

    finding: Finding
    members: dict[str, Member] = field(default_factory=dict)
    ever: list[str] = field(default_factory=list)
    shared_by: str | None = None
    """The change or cause by which other nodes may join."""
    told: bool = False
    """False while it has only ever been muted."""
    joined_muted: list[str] = field(default_factory=list)
    """Nodes that joined under a mute which still lasts."""


@dataclass
class Past:
    nodes: dict[NodeKey, NodeMemory] = field(default_factory=dict)
    cases: list[Case] = field(default_factory=list)
    """The open ones."""
