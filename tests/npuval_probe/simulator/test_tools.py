"""The simulated tools, read by the parsers that read the real ones."""

import subprocess

import pytest

from npuval_probe.hardware import card_health, npu_smi, versions
from npuval_probe.hardware.cards import busy_reason

torch = None  # A scenario's own has the simulated cards.


@pytest.fixture
def enter(node, monkeypatch):
    def enter(*description):
        simulated = node(*description)
        for name, value in simulated.env.items():
            monkeypatch.setenv(name, value)
        return simulated

    return enter


@pytest.mark.parametrize(
    ("shape", "places"),
    [
        ("910B3x3", [(0, 0), (1, 0), (2, 0)]),
        ("910ProBx3", [(0, 0), (1, 0), (2, 0)]),
        ("A3x4", [(0, 0), (0, 1), (1, 0), (1, 1)]),
        ("310Px4", [(0, 0), (0, 1), (1, 0), (1, 1)]),
    ],
)
def test_every_family_shows_its_cards_and_the_busy_one(enter, shape, places):
    enter(shape, "busy@1")
    cards = npu_smi.survey().cards
    assert [(card.npu_id, card.chip_id) for card in cards] == places
    assert [card.card for card in cards] == [card.logical_id for card in cards]
    assert [card.card for card in cards if busy_reason(card)] == [1]
    assert all(card.serial and card.bus_id and card.memory_total_mb == 256 for card in cards)


@pytest.mark.parametrize("chip", ["A2", "910A", "A3", "310P"])
@pytest.mark.parametrize("missing", [0, 1])
def test_a_missing_card_shifts_logical_ids_only(enter, chip, missing):
    enter(f"{chip}x4", f"missing-device@{missing}")
    found = [(card.card, card.logical_id) for card in npu_smi.survey().cards]
    assert found == [(1 - missing, 0), (2, 1), (3, 2)]


@pytest.mark.parametrize("shape", ["910B3x4", "A3x4"])
def test_passive_faults_show_on_their_card_alone(enter, shape):
    enter(shape, "alarm@1", "ecc@2", "link-down@3")
    cards = npu_smi.survey().cards
    assert [card.health for card in cards] == ["OK", "Alarm", "OK", "OK"]
    assert [card.card for card in cards if card_health.read_health(card).codes] == [1]
    assert [card.card for card in cards if any(card_health.read_ecc(card).values())] == [2]
    assert [card.card for card in cards if not card_health.read_link_is_up(card)] == [3]
    assert [card_health.read_link_ups(card) for card in cards] == [1] * 4


def test_the_job_of_busy_midrun_arrives_after_some_openings(enter):
    def scenario():
        torch.npu.set_device(0)

    simulated = enter("910B3x2", "busy-midrun@1")
    busy = []
    for _ in range(8):
        simulated.run(scenario)
        busy.append([card.card for card in npu_smi.read_cards() if busy_reason(card)])
    assert busy == [[]] * 5 + [[1]] * 3


def test_the_toolkit_names_its_version(node):
    assert versions.cann_version(node("A2x1", "old-cann").env) == "8.2.RC1"


def test_an_unknown_card_is_refused(enter):
    enter("910B3x2")
    done = subprocess.run(["npu-smi", "info", "-t", "board", "-i", "2"], capture_output=True)
    assert done.returncode != 0
