"""Contexts, memory and operators. Each `scenario` runs in a simulated process: see conftest.py."""

import os
import signal
import threading

import pytest

torch = torch_npu = None  # The scenarios' own are the simulated ones.


def test_import_touches_nothing_and_a_forked_child_chooses_its_cards(node):
    def scenario():
        assert threading.active_count() == 1 and torch.npu.device_count() == 3
        if os.fork() == 0:
            os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "1,2"
            torch.ones(1, device="npu:0")
            os._exit(torch.npu.device_count())
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 2
        os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "2,1"
        assert torch.npu.device_count() == 0

    simulated = node("910B3x4", "missing-device@1")
    trace = simulated.folder / "trace"
    simulated.run(scenario, env={"NPUSIM_TRACE": str(trace)})
    assert simulated.opened == [2]
    assert trace.read_text() == "2\n"


@pytest.mark.parametrize(
    ("faults", "after_init", "opened"),
    [
        ([], False, [1]),
        (["stray-context@0"], False, [1]),
        (["stray-context@1"], False, [1, 0]),
        (["old-cann"], True, [0, 1]),
    ],
)
def test_which_contexts_open(node, faults, after_init, opened):
    def scenario(after_init):
        assert torch.npu.current_device() == 0
        assert torch_npu._C._npu_hasPrimaryContext(0) == after_init
        with torch.npu.device(1):
            made = [torch.ones(2).to("npu"), torch.tensor([1], device="npu"), torch.ones(2).npu()]
        made += [torch.UntypedStorage(4, device="npu:1"), torch.rand(2, device="npu:1")]
        assert {str(thing.device) for thing in made} == {"npu:1"}
        assert torch.zeros(3, pin_memory=True).is_pinned() and not torch.zeros(3).is_pinned()
        assert "npu:1" in repr(made[0])

    simulated = node("910B3x2", *faults)
    simulated.run(scenario, after_init)
    assert simulated.opened == opened


def test_libascendcl_tells_the_contexts(node):
    def scenario():
        import ctypes

        torch.npu.set_device(1)
        ask, active = ctypes.CDLL("libascendcl.so").aclrtGetPrimaryCtxState, ctypes.c_int(9)
        states = [(ask(index, None, ctypes.byref(active)), active.value) for index in (0, 1)]
        assert states == [(0, 0), (0, 1)]

    node().run(scenario)


def test_operators_and_autograd_agree_with_the_cpu(node):
    def scenario():
        def work(x):
            weights = torch.ones(3, 3, device=x.device, requires_grad=True)
            (x @ weights).relu().sum().backward()
            grown = x.clone().resize_(8)[:6]
            counted = torch.arange(5, device=x.device)
            return [weights.grad, x.half() @ x.half().t(), x[x > 1], x.sort()[1], grown, counted]

        host = torch.arange(6.0).view(2, 3) - 2
        for got, expected in zip(work(host.to("npu:1")), work(host), strict=True):
            assert got.device.index == 1 and torch.equal(got.cpu(), expected)
        for other in (host, host.to("npu:0")):
            with pytest.raises(RuntimeError, match="same device"):
                host.to("npu:1") + other

    node().run(scenario)


def test_memory_is_counted_and_runs_out(node):
    def scenario():
        assert torch.npu.mem_get_info(0) == (248 << 20, 256 << 20)
        assert torch.npu.mem_get_info(1)[0] == 24 << 20
        view = torch.empty(200 << 20, dtype=torch.uint8, device="npu:0")[5:]
        with pytest.raises(RuntimeError, match="NPU out of memory"):
            torch.empty_like(view)
        del view
        assert torch.npu.mem_get_info(0)[0] == 248 << 20

    node("910B3x2", "busy@1").run(scenario)


@pytest.mark.parametrize(
    ("fault", "damaged"),
    [("slow", []), ("corrupt-copy@2", ["02", "12", "20", "21"]), ("bad-link@0-2", ["02", "20"])],
)
def test_which_copies_are_damaged(node, fault, damaged):
    def scenario(damaged):
        data = torch.arange(100.0)
        found = [
            f"{a}{b}"
            for a in range(3)
            for b in range(3)
            if not torch.equal(data.npu(a).to(f"npu:{b}", copy=True).cpu(), data)
        ]
        assert found == damaged

    node("910B3x3", fault).run(scenario, damaged)


def test_one_bit_is_stuck_and_one_element_in_a_million_is_wrong(node):
    def scenario():
        for index in (0, 1):
            memory = torch.zeros(15 << 20, dtype=torch.int64, device=f"npu:{index}")
            assert int(memory.count_nonzero()) == index
            ones = torch.ones(2000, 2, device=f"npu:{index}")
            assert int((ones @ ones.t() != 2).sum()) == 4 * (1 - index)

    node("910B3x2", "bad-memory@1", "bad-matmul@0").run(scenario)


def test_a_flaky_card_fails_once_for_all_processes(node):
    def scenario():
        torch.zeros(1 << 16).npu(0)
        torch.zeros(1 << 16).npu(1)

    simulated = node("910B3x2", "flaky@1")
    assert "error code is 507899" in simulated.run(scenario, status=1)
    simulated.run(scenario)


@pytest.mark.parametrize(("fault", "death"), [("crash", signal.SIGSEGV), ("hang", signal.SIGALRM)])
def test_opening_a_card_can_crash_or_hang(node, fault, death):
    def scenario():
        import signal

        torch.ones(1).npu(0)
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        torch.ones(1).npu(1)

    simulated = node("910B3x2", f"{fault}@1")
    simulated.run(scenario, status=-death)
    assert simulated.opened[0] == 0


def test_hang_at_exit_comes_after_the_work(node):
    def scenario():
        import atexit
        import signal

        print(torch.ones(1).npu().item(), flush=True)
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        atexit._run_exitfuncs()

    assert node("A2x1", "hang-at-exit").run(scenario, status=-signal.SIGALRM) == "1.0\n"


@pytest.mark.parametrize(
    ("faults", "used_first", "message"),
    [(["fork-unsafe"], False, "507899"), ([], True, "Cannot re-initialize NPU")],
)
def test_a_forked_child_can_be_refused(node, faults, used_first, message):
    def scenario(used_first, message):
        if used_first:
            torch.npu.init()
        if os.fork() == 0:
            with pytest.raises(RuntimeError, match=message):
                torch.ones(1).npu()
        else:
            assert os.wait()[1] == 0 and torch.ones(1).npu().item() == 1

    node("A2x1", *faults).run(scenario, used_first, message)


def test_thread_error_spares_the_main_thread(node):
    def scenario():
        from concurrent.futures import ThreadPoolExecutor

        assert torch.ones(1, device="npu:1").item() == 1
        with ThreadPoolExecutor() as pool:
            assert pool.submit(torch.ones, 1, device="npu:0").result().item() == 1
            assert "107002" in str(pool.submit(torch.ones, 1, device="npu:1").exception())

    node("910B3x2", "thread-error@1").run(scenario)


def test_without_cann_the_import_fails(node):
    def scenario():
        pass

    assert "ImportError: libhccl.so: cannot open" in node("A2x1", "no-cann").run(scenario, status=1)


def test_an_old_torch_is_refused_in_plain_words(node, tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '2.9.1+cpu'")
    assert "needs torch 2.10 or later" in node().python("-c", "import torch_npu").stderr


def test_internal_formats_need_the_flag_and_prefetch_can_corrupt(node):
    def scenario():
        tensor = torch.ones(16, 16).npu()
        with pytest.warns(UserWarning, match="Cannot create tensor with internal format"):
            assert torch_npu.get_npu_format(torch_npu.npu_format_cast(tensor, 29)) == 2
        torch.npu.config.allow_internal_format = True
        assert torch_npu.get_npu_format(torch_npu.npu_format_cast(tensor, 29)) == 29
        for index in (0, 1):
            tensor = torch.ones(8).npu(index)
            torch_npu.npu_prefetch(tensor, None, 100)
            assert tensor.sum().item() == 8 - index

    node("910B3x2", "prefetch-corrupts@1").run(scenario)


def test_the_first_generation_has_no_bf16(node):
    def scenario():
        assert torch.npu.get_device_name(0) == "Ascend910B"
        matrix = torch.ones(2, 2, dtype=torch.bfloat16).npu()
        with pytest.raises(RuntimeError, match="DT_BFLOAT16"):
            matrix @ matrix

    node("910Bx1").run(scenario)
