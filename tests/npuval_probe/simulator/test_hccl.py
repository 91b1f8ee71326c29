"""Each `scenario` runs once for each rank, in a simulated process."""

import pytest

from tests.support import free_port

torch = dist = None  # The scenarios' own have the simulated cards.


@pytest.mark.parametrize("meeting", ["file", "tcp"])
def test_every_collective_gives_the_right_answer(node, tmp_path, meeting):
    def scenario(rank, meeting):
        torch.npu.set_device(rank)
        dist.init_process_group("hccl", meeting, rank=rank, world_size=3)

        def card(*values, dtype=torch.float32):
            return torch.tensor(values, dtype=dtype, device="npu")

        dist.all_reduce(out := card(rank + 1))
        assert out.tolist() == [6]
        dist.all_reduce(out := card(200 + rank, dtype=torch.uint8), dist.ReduceOp.AVG)
        assert out.tolist() == [201]
        dist.all_reduce(out := card(rank, dtype=torch.bfloat16), dist.ReduceOp.MAX)
        assert out.tolist() == [2]
        dist.broadcast(out := card(rank), src=1)
        assert out.tolist() == [1]
        dist.all_gather(outs := [card(9), card(9), card(9)], card(rank))
        assert [out.item() for out in outs] == [0, 1, 2]
        dist.all_gather_into_tensor(out := card(9, 9, 9), card(rank))
        assert out.tolist() == [0, 1, 2]
        dist.reduce_scatter(out := card(9), [card(1), card(2), card(3)])
        assert out.tolist() == [3 * (rank + 1)]
        dist.reduce_scatter_tensor(out := card(9), card(1, 2, 3))
        assert out.tolist() == [3 * (rank + 1)]
        dist.all_to_all_single(out := card(9, 9, 9), card(0, 1, 2) + 10 * rank)
        assert out.tolist() == [rank, 10 + rank, 20 + rank]
        sending = dist.isend(card(rank), (rank + 1) % 3)
        dist.recv(out := card(9), (rank - 1) % 3)
        sending.wait()
        assert out.tolist() == [(rank - 1) % 3]
        for refused in (torch.ones(1), card(1, dtype=torch.float64)):
            with pytest.raises(RuntimeError, match=r"device type cpu|Unsupported data type"):
                dist.all_reduce(refused)
        dist.barrier()
        dist.destroy_process_group()

    places = {"file": f"file://{tmp_path}/meeting", "tcp": f"tcp://127.0.0.1:{free_port()}"}
    node("910B3x3").run(scenario, places[meeting], ranks=3)


@pytest.mark.parametrize(
    ("fault", "wrong", "slowdown"),
    [
        ("wrong-sum@2", [1], 1),
        ("bad-link@1-3", [0, 2], 1),
        ("bad-link@0-1", [], 1),
        ("slow@3", [], 1.4),
        ("slow-link@1-2", [], 1.4),
        ("slow-link@0-2", [], 1),
    ],
)
def test_faults_name_physical_cards(node, tmp_path, fault, wrong, slowdown):
    def scenario(rank, meeting, wrong, slowdown):
        torch.npu.set_device(rank)
        dist.init_process_group("hccl", meeting, rank=rank, world_size=3)
        tensor = torch.ones(1 << 18).npu()
        start, end = (torch.npu.Event(enable_timing=True) for _ in range(2))
        start.record()
        dist.all_reduce(tensor)
        end.record()
        assert bool((tensor.cpu() != 3).any()) == (rank in wrong)
        bus_gbs = tensor.nbytes * 4 / 3 / start.elapsed_time(end) / 1e6
        assert bus_gbs == pytest.approx(36 / slowdown, rel=0.04)
        dist.barrier()

    arguments = f"file://{tmp_path}/meeting", wrong, slowdown
    visible = {"ASCEND_RT_VISIBLE_DEVICES": "1,2,3"}
    node("910B3x4", fault).run(scenario, *arguments, ranks=3, env=visible)


def test_a_peer_that_never_comes_is_hccls_timeout(node, tmp_path):
    def scenario(meeting):
        dist.init_process_group("hccl", meeting, rank=0, world_size=2)
        with pytest.raises(RuntimeError, match="EI0006"):
            dist.all_reduce(torch.ones(1).npu())

    node().run(scenario, f"file://{tmp_path}/meeting", env={"HCCL_CONNECT_TIMEOUT": "1"})
