"""Failures of checks that no fault reaches by itself. Each `scenario` is a simulated process."""

import pytest

torch = None  # The scenarios' own has the simulated cards.


@pytest.mark.parametrize("name", ["host_to_device", "device_to_host", "within_card"])
def test_a_timed_copy_through_a_stuck_bit_fails(node, name):
    def scenario(name):
        from npuval_probe.check import WrongData
        from npuval_probe.checks import bandwidth
        from npuval_probe.hardware.cards import Card
        from npuval_probe.job import Job

        filler = [torch.empty(104 << 20, dtype=torch.uint8, device="npu")]
        with pytest.raises(WrongData, match=r"corrupt copy .*card 0.*: 1 of") as failure:
            # The data may agree with the bit, so the buffers move across it.
            for _ in range(16):
                getattr(bandwidth, name)(Job([Card(0, 0)]))
                filler.append(torch.empty(1, device="npu"))
        assert failure.value.suspects == [0]

    node("A2x1", "bad-memory").run(scenario, name)


def test_training_that_learns_nothing_fails(node, tmp_path):
    def scenario(folder):
        from npuval_probe.check import Failure
        from npuval_probe.checks.train import data_parallel
        from npuval_probe.hardware.cards import Card
        from npuval_probe.job import Job

        torch.distributed.all_reduce = torch.Tensor.zero_
        with pytest.raises(Failure, match="the loss on card 0 did not fall"):
            data_parallel(Job([Card(0, 0)], folder=folder))

    node("A2x1").run(scenario, str(tmp_path))
