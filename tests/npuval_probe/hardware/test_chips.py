import pytest

from npuval_probe.hardware.chips import CHIP_NAMES, family, full_name, same_chip, short_name


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Ascend910B", "910A"),
        ("910premiuma", "910A"),
        ("Ascend 910B2", "A2"),
        ("910b4-1", "A2"),
        ("Ascend910", "A3"),
        ("ASCEND910_9392", "A3"),
        ("310p3", "310P"),
        ("310B4", "310B"),
        ("Ascend950PR_9579", "950"),
        ("H100", None),
        ("", None),
    ],
)
def test_family(name, expected):
    assert family(name) == expected


def test_every_chip_has_a_family_and_one_spelling():
    for name in CHIP_NAMES:
        assert same_chip(family(name), name)
        assert full_name(name.lower()) == f"Ascend{name}"
        assert short_name(f"ascend{name.upper()}") == name


@pytest.mark.parametrize(
    ("expected", "found", "same"),
    [
        ("910b3", "Ascend910B3", True),
        ("910B3", "910B4", False),
        ("910B4", "910B4-1", False),
        ("910B", "910B3", False),
        ("A2", "Ascend910B", False),
        ("910_9392", "Ascend910", True),
        ("Ascend910", "Ascend910_9362", True),
        ("910_9392", "910_9362", False),
        ("950PR", "Ascend950PR_9579", True),
        ("950PR", "950DT", False),
        ("x", "y", False),
    ],
)
def test_same_chip(expected, found, same):
    assert same_chip(expected, found) is same
