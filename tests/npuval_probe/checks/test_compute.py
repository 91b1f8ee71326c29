"""How long the burn lasts on cards of a real size, which the simulator cannot be."""

from unittest.mock import Mock

import pytest

from npuval_probe import timing
from npuval_probe.checks import compute
from npuval_probe.hardware.cards import Card
from npuval_probe.job import Job


@pytest.mark.parametrize(("gib", "tflops"), [(21, 55), (30, 260), (61, 400)])
def test_the_burn_lasts_two_minutes(monkeypatch, gib, tflops):
    monkeypatch.setattr(timing, "torch", Mock(**{"npu.mem_get_info.return_value": (0, gib << 30)}))
    job = Job([Card(0, 0)])
    side = timing.matrix_side(job)
    teraflop = 2 * side**3 / 1e12
    multiplication = Mock(side=side, teraflop=teraflop, blank_products=lambda n: [Mock()] * n)
    monkeypatch.setattr(compute, "_Multiplication", lambda job, dtype: multiplication)
    monkeypatch.setattr(compute, "torch", Mock())
    monkeypatch.setattr(
        compute, "time_each", lambda job, work, targets: [teraflop / tflops] * (len(targets) - 1)
    )
    compute.burn(job)
    assert 120 <= job.details["burned_seconds"] < 122
