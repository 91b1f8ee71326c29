"""What to simulate, and the environment that puts a process on the simulated node."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from npuval_probe.simulator.chips import ALIASES, CHIPS, Family
from npuval_probe.simulator.spelling import near_miss

MAX_DEVICES = 16
CANN = "9.0.0"
OLD_CANN = "8.2.RC1"

FAULTS = {
    "stray-context": "using the card also opens a context on another",
    "corrupt-copy": "card-to-card copies to or from the card are damaged",
    "bad-link": "copies between two cards, and collectives that span both, are damaged",
    "wrong-sum": "the card's all_reduce result is wrong",
    "event-no-wait": "a stream's wait for an event does nothing",
    "ipc-crash": "the process that imports an interprocess event dies",
    "thread-error": "device calls from any thread but the main one raise",
    "prefetch-corrupts": "npu_prefetch changes the data",
    "bad-memory": "one bit of the card's memory is stuck",
    "bad-matmul": "one element in a million of a matrix product is wrong",
    "ecc": "npu-smi counts double-bit errors",
    "alarm": "npu-smi reports the health Alarm, with an error code",
    "link-down": "hccn_tool reports the network port down",
    "hang": "opening the card never returns",
    "crash": "opening the card kills the process with SIGSEGV",
    "hang-at-exit": "a process that used the card never exits",
    "flaky": "one copy raises a device error; later ones work",
    "slow": "the card takes 40% longer",
    "slow-link": "traffic between two cards takes 40% longer",
    "missing-device": "the card is gone, and the rest are renumbered",
    "no-cann": "torch_npu cannot load libhccl.so",
}

STATES = {
    "busy": "someone's job holds the card",
    "busy-midrun": "someone's job arrives after a few cards have been opened",
    "slow-open": "opening the card takes 2 s",
    "no-ipc": "interprocess events are not supported",
    "old-cann": f"CANN {OLD_CANN}, which opens device 0 at any initialisation",
    "fork-unsafe": "devices fail in forked children only",
}

_OF_LINKS = ("bad-link", "slow-link")
_OF_THE_NODE = ("no-cann", "no-ipc", "old-cann", "fork-unsafe")

SIMULATION_VARIABLE = "NPUSIM"
FOLDER_VARIABLE = "NPUSIM_FOLDER"
TRACE_VARIABLE = "NPUSIM_TRACE"


@dataclass(frozen=True)
class Fault:
    name: str
    cards: tuple[int, ...] = ()
    """Physical card numbers: one, the two ends of a link, or none for all."""

    def __str__(self) -> str:
        return self.name + ("@" + "-".join(map(str, self.cards)) if self.cards else "")


@dataclass(frozen=True)
class Simulation:
    chip: str
    devices: int
    faults: tuple[Fault, ...] = ()
    cann: str = CANN

    @classmethod
    def parse(
        cls, chip: str, devices: int, faults: Sequence[str] = (), cann: str | None = None
    ) -> Simulation:
        """Raises ValueError, with one line for the user."""
        chip = _chip(chip)
        if not 1 <= devices <= MAX_DEVICES:
            raise ValueError(f"a simulated node has 1 to {MAX_DEVICES} cards, not {devices}")
        parsed = tuple(dict.fromkeys(_fault(text, devices) for text in faults))
        if cann is not None and not re.fullmatch(r"[0-9]{1,4}\.[0-9]{1,4}[\w.+-]{0,40}", cann):
            raise ValueError(f"a CANN version reads like {CANN} or {OLD_CANN}, not {cann[:60]!r}")
        if Fault("old-cann") in parsed:
            cann = OLD_CANN
        return cls(chip, devices, parsed, cann or CANN)

    @classmethod
    def from_environment(cls) -> Simulation:
        return cls.parse(**json.loads(os.environ[SIMULATION_VARIABLE]))

    @property
    def family(self) -> Family:
        return CHIPS[self.chip]

    @property
    def cards(self) -> list[int]:
        """Physical numbers of the cards that are present, in the order of their logical ids."""
        return [card for card in range(self.devices) if not self.has("missing-device", card)]

    @property
    def lazy_contexts(self) -> bool:
        """Below CANN 8.3, any initialisation opens device 0."""
        return [int(part) for part in re.findall("[0-9]+", self.cann)[:2]] >= [8, 3]

    def has(self, name: str, *cards: int) -> bool:
        """Whether the fault lies within `cards`; with none, whether it is on the whole node."""
        return any(f.name == name and set(f.cards) <= set(cards) for f in self.faults)

    def environment(self, folder: str, base: Mapping[str, str]) -> dict[str, str]:
        """Fill the private `folder`, and return the variables to lay over `base`."""
        from npuval_probe.simulator.install import install

        folder = os.path.abspath(folder)
        fields = {"chip": self.chip, "devices": self.devices, "cann": self.cann}
        return {
            **install(self, folder, base),
            SIMULATION_VARIABLE: json.dumps({**fields, "faults": list(map(str, self.faults))}),
            FOLDER_VARIABLE: folder,
        }


def _chip(text: str) -> str:
    known = {**{chip.upper(): chip for chip in CHIPS}, **ALIASES}
    name = text.strip().upper().removeprefix("ASCEND").strip()
    if name not in known:
        advice = _advice(name, [*CHIPS, *ALIASES]) or "; try 910B3, 910A, A3 or 310P"
        raise ValueError(f"cannot simulate the chip {text[:60]!r}{advice}")
    return known[name]


def _fault(text: str, devices: int) -> Fault:
    name, at, place = text.strip().partition("@")
    known = [*FAULTS, *STATES]
    if name not in known:
        advice = _advice(name, known) or f"; there are {', '.join(known)}"
        raise ValueError(f"unknown fault {name[:60]!r}{advice}")
    if not at:
        return Fault(name)
    if name in _OF_THE_NODE:
        raise ValueError(f"the fault {name} is of the whole node; write it without '@'")
    form, example = ("two cards", "2-5") if name in _OF_LINKS else ("one card", "1")
    parts = place.split("-")
    if len(parts) != len(example.split("-")) or not all(
        re.fullmatch("[0-9]{1,6}", part) for part in parts
    ):
        raise ValueError(f"the fault {name} takes {form}, as in {name}@{example}: {text[:60]!r}")
    fault = Fault(name, tuple(sorted(map(int, parts))))
    if len(set(fault.cards)) < len(parts):
        raise ValueError(f"{fault}: a link joins two different cards, as in {name}@{example}")
    if fault.cards[-1] >= devices:
        cards = f"cards 0 to {devices - 1}" if devices > 1 else "only card 0"
        raise ValueError(f"{fault}: there is no card {fault.cards[-1]}; the node has {cards}")
    return fault


def _advice(name: str, known: Sequence[str]) -> str:
    return near_miss(name[:60], known).replace("'", "")
