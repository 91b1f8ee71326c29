import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from npuval_probe.simulator.spec import CHIPS, FAULTS, STATES, Simulation
from tests.support import ROOT


@pytest.mark.parametrize(
    ("given_as", "chip"),
    [
        ("910b3", "910B3"),
        ("Ascend910B4-1", "910B4-1"),
        ("ASCEND910premiuma", "910PremiumA"),
        ("910A", "910A"),
        ("a2", "910B3"),
        ("A3", "910_9391"),
        ("310P", "310P3"),
    ],
)
def test_chip_names_are_made_canonical(given_as, chip):
    assert Simulation.parse(given_as, 1).chip == chip


@pytest.mark.parametrize(
    ("chip", "devices", "fault", "message"),
    [
        ("910B33", 2, "slow", "did you mean '910B3'?"),
        ("910PremiumB", 2, "slow", "did you mean '910PremiumA'?"),
        ("H100", 2, "slow", "try 910B3"),
        ("A2", 0, "slow", "1 to 16 cards, not 0"),
        ("A2", 17, "slow", "1 to 16 cards, not 17"),
        ("A2", 2, "corupt-copy@1", "did you mean 'corrupt-copy'?"),
        ("A2", 2, "hang@2", "no card 2; the node has cards 0 to 1"),
        ("A2", 2, "hang@", "takes one card"),
        ("A2", 2, "hang@-1", "takes one card"),
        ("A2", 2, "hang@0-1", "takes one card"),
        ("A2", 8, "bad-link@2", "as in bad-link@2-5"),
        ("A2", 8, "bad-link@2-2", "two different cards"),
        ("A2", 8, "slow-link@9-2", "no card 9"),
        ("A2", 2, "no-cann@1", "without '@'"),
    ],
)
def test_bad_input_is_one_helpful_line(chip, devices, fault, message):
    with pytest.raises(ValueError) as refusal:
        Simulation.parse(chip, devices, [fault])
    assert message in str(refusal.value)


def test_a_fault_is_where_it_was_put():
    simulation = Simulation.parse("A2", 8, ["bad-link@5-2", "slow@3", "ecc", "missing-device@1"])
    assert simulation.has("bad-link", 2, 5) and simulation.has("bad-link", 0, 2, 5)
    assert not simulation.has("bad-link", 2, 4)
    assert simulation.has("slow", 3) and not simulation.has("slow", 4)
    assert all(simulation.has("ecc", card) for card in range(8))
    assert simulation.cards == [0, 2, 3, 4, 5, 6, 7]


def test_the_cann_version_decides_whether_contexts_are_lazy():
    assert Simulation.parse("A2", 1, cann="8.3.RC1").lazy_contexts
    assert not Simulation.parse("A2", 1, cann="8.1.RC1").lazy_contexts
    assert Simulation.parse("A2", 1, ["old-cann"]).cann == "8.2.RC1"
    with pytest.raises(ValueError, match="a CANN version reads like"):
        Simulation.parse("A2", 1, cann="9.0\nx=1")


_FAULT_TEXT = st.text() | st.builds(
    str.__add__, st.sampled_from([*FAULTS, *STATES]), st.text("@-0129 \n²", max_size=5)
)


@given(
    st.sampled_from(list(CHIPS)) | st.text(), st.integers(0, 17), st.lists(_FAULT_TEXT, max_size=2)
)
def test_any_input_is_refused_in_one_line_or_survives_a_round_trip(chip, devices, faults):
    try:
        simulation = Simulation.parse(chip, devices, faults)
    except ValueError as refusal:
        assert len(str(refusal).splitlines()) == 1
    else:
        texts = [str(fault) for fault in simulation.faults]
        assert Simulation.parse(simulation.chip, devices, texts, simulation.cann) == simulation


def test_the_environment_goes_in_front_of_what_is_there(tmp_path):
    base = {"PATH": "/usr/bin", "PYTHONPATH": "/opt/cann/python"}
    env = Simulation.parse("A2", 1).environment(str(tmp_path), base)
    assert env["PATH"] == f"{tmp_path}/bin:/usr/bin"
    assert env["PYTHONPATH"] == f"{tmp_path}/python:/opt/cann/python"


def test_the_controller_can_use_it_without_torch(tmp_path):
    code = (
        "import sys; from npuval_probe.simulator.spec import Simulation;"
        "Simulation.parse('A2', 1).environment('.', {}); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_the_manual_lists_every_chip_fault_and_state():
    manual = (ROOT / "docs/simulator.md").read_text()
    assert [name for name in [*CHIPS, *FAULTS, *STATES] if f"`{name}`" not in manual] == []
