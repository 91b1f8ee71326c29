"""Compare the stand-in's operators and collectives with the CPU's. It runs under the real wheel."""

import multiprocessing
import os
import sys

import torch
import torch.distributed as dist

RANKS = 3

OPERATIONS = {
    "fill": lambda a, b: torch.full_like(a, 7) + torch.ones_like(a) - torch.zeros_like(a),
    "strided fill": lambda a, b: a.clone()[:, ::2].fill_(3),
    "strided copy": lambda a, b: a.t().contiguous(),
    "cast": lambda a, b: a.to(torch.int16),
    "arange": lambda a, b: torch.arange(5, 900, 3, device=a.device),
    "broadcast": lambda a, b: (a + b[0]) * b[:, :1] - 2,
    "in place": lambda a, b: a.clone().mul_(4).sub_(b, alpha=2).abs(),
    "comparison": lambda a, b: (a != b) & ~(a > 0),
    "wrapping": lambda a, b: (a.to(torch.int32) * 0x61C88647) ^ 0x55,
    "sum": lambda a, b: a.sum(0),
    "extremes": lambda a, b: a.max() - b.min(),
    "any and all": lambda a, b: (-a < b).any(0) == (a == b).all(0),
    "selection": lambda a, b: a.masked_select(b > 0),
}
FLOAT_OPERATIONS = {
    "matmul": lambda a, b: a @ b.t(),
    "linear": lambda a, b: torch.addmm(b[0], a[:, :5], b),
    "division": lambda a, b: a / 4,
}


def numbers(seed, shape, dtype):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-2, 3, shape, generator=generator).to(dtype)


def operators():
    for dtype in (torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32):
        a, b = (numbers(seed, (5, 300), dtype) for seed in (1, 2))
        extra = FLOAT_OPERATIONS if dtype.is_floating_point else {}
        for name, operation in {**OPERATIONS, **extra}.items():
            assert torch.equal(operation(a.npu(), b.npu()).cpu(), operation(a, b)), (name, dtype)


def collectives(rank, meeting):
    torch.npu.set_device(rank)
    dist.init_process_group("hccl", f"file://{meeting}", rank=rank, world_size=RANKS)
    for share in (1, 100_001):  # The second needs several mailboxes' worth.
        everyone = numbers(share, (RANKS, RANKS, share), torch.float32)
        own, result = everyone[rank].npu(), torch.empty(RANKS, share, device="npu")

        dist.all_to_all_single(result, own)
        assert torch.equal(result.cpu(), everyone[:, rank])
        dist.all_gather_into_tensor(result, own[:1])
        assert torch.equal(result.cpu(), everyone[:, 0])
        dist.reduce_scatter_tensor(result[:1], own)
        assert torch.equal(result[0].cpu(), everyone.sum(0)[rank])
        dist.broadcast(result.copy_(own), 1)
        assert torch.equal(result.cpu(), everyone[1])
        dist.all_reduce(result[0].copy_(own[0]), dist.ReduceOp.MAX)
        assert torch.equal(result[0].cpu(), everyone.amax(0)[0])
        if rank == 0:
            dist.send(own, 2)
        if rank == 2:
            dist.recv(result, 0)
            assert torch.equal(result.cpu(), everyone[0])
        dist.barrier()


def only_card_2():
    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "2"
    os.environ["STAND_IN_FAULTS"] = "open:507033@2"
    try:
        torch.npu.set_device(0)
    except RuntimeError as error:
        assert "507033" in str(error)
    else:
        raise AssertionError("device 0 was not card 2")


if __name__ == "__main__":
    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=collectives, args=(r, sys.argv[1])) for r in range(RANKS)]
    children += [fork.Process(target=operators), fork.Process(target=only_card_2)]
    for child in children:
        child.daemon = True
        child.start()
    for child in children:
        child.join(120)
    sys.exit(any(child.exitcode != 0 for child in children))
