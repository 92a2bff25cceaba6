"""torch.distributed on simulated ranks. Real gloo runs the same programs, to keep them true."""

import builtins
import inspect
import os
import re
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from backends import common_error, on_both, results, simulated
from torch.distributed import ReduceOp
from torch.distributed.device_mesh import DeviceMesh
from torch.testing import assert_close

import globaltensor as flow
from globaltensor import OutOfStepError


def join(backend="gloo"):
    dist.init_process_group(backend)
    return dist.get_rank(), dist.get_world_size()


def joined(program):
    """Run ``program(rank)`` in the default group."""
    return program(join()[0])


def data(rank, *shape):
    return torch.randint(1, 9, shape, generator=torch.Generator().manual_seed(rank))


def reductions(rank, size):
    operations = {
        "SUM": torch.add,
        "PRODUCT": torch.mul,
        "MIN": torch.minimum,
        "MAX": torch.maximum,
        "BAND": torch.bitwise_and,
        "BOR": torch.bitwise_or,
        "BXOR": torch.bitwise_xor,
    }
    terms = [data(at, size, 2) for at in range(size)]
    for name, combine in operations.items():
        op, expected = getattr(ReduceOp, name), reduce(combine, terms)
        dist.all_reduce(x := terms[rank].clone(), op)
        assert_close(x, expected)
        dist.reduce(x := terms[rank].clone(), 1, op)
        assert rank != 1 or x.equal(expected)
        dist.reduce_scatter(x := data(0, 2), list(terms[rank].clone()), op)
        assert_close(x, expected[rank])
        dist.reduce_scatter_single(x := data(0, 1, 2), terms[rank].clone(), op)
        assert_close(x[0], expected[rank])
    dist.all_reduce(x := terms[rank].double(), ReduceOp.AVG)
    assert_close(x, torch.stack(terms).double().mean(0))
    dist.all_reduce(x := terms[rank].t() * 1j)
    assert_close(x, sum(terms).t() * 1j)
    dist.all_reduce(x := torch.eye(size)[rank].to_sparse())
    assert_close(x.to_dense(), torch.ones(size))


def copies(rank, size):
    everyones, blank = [data(at, 2, 3) for at in range(size)], partial(data, 99)
    dist.broadcast(x := everyones[rank].clone(), 2)
    assert_close(x, everyones[2])
    dist.all_gather(out := list(blank(size, 2, 3)), everyones[rank])
    assert_close(out, everyones)
    dist.all_gather_single(out := blank(2 * size, 3), everyones[rank])
    assert_close(out, torch.cat(everyones))
    dist.gather(everyones[rank], out := list(blank(size, 2, 3)) if rank == 1 else None, dst=1)
    assert_close(out, everyones if rank == 1 else None)
    dist.scatter(x := blank(2, 3), everyones if rank == 2 else None, src=2)
    assert_close(x, everyones[rank])
    dist.all_to_all(out := list(blank(size, 2)), list(data(rank, size, 2)))
    assert_close(out, [data(at, size, 2)[rank] for at in range(size)])
    out = torch.empty(size * rank)
    dist.all_to_all_single(out, torch.full([3], float(rank)), [rank] * size, [0, 1, 2])
    assert out.tolist() == [sender for sender in range(size) for _ in range(rank)]
    dist.barrier()
    dist.monitored_barrier()


def objects(rank, size):
    dist.all_gather_object(out := [None] * size, "x" * rank)
    assert out == ["", "x", "xx"]
    dist.broadcast_object_list(out := [{"from": rank}], src=1)
    assert out == [{"from": 1}]
    dist.gather_object(rank, out := [None] * size if rank == 0 else None)
    assert out == (None if rank else [0, 1, 2])
    dist.scatter_object_list(out := [None], ["a", "bb", "ccc"], src=2)
    assert out == [["a", "bb", "ccc"][rank]]
    if rank < 2:
        (dist.recv_object_list if rank else dist.send_object_list)(out := [rank], 1 - rank)
        assert out == [0]


def ring_all_reduce(rank, size):
    total = passing = torch.tensor([10.0**rank])
    for _ in range(size - 1):
        sending = dist.isend(passing, (rank + 1) % size)
        dist.recv(arriving := torch.empty(1), (rank - 1) % size)
        sending.wait()
        total, passing = total + arriving, arriving
    assert total.item() == 111


def sends(rank, size):
    batch = [
        dist.P2POp(dist.isend, data(rank, 2), (rank + 1) % size),
        dist.P2POp(dist.irecv, x := data(99, 2), (rank - 1) % size),
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert_close(x, data((rank - 1) % size, 2))
    if rank:
        for work in [dist.isend(data(10 * tag + rank, 2), 0, tag=tag) for tag in (1, 2)]:
            work.wait()
    else:
        for tag in (2, 2, 1, 1):
            sender = dist.recv(x, tag=tag)
            assert_close(x, data(10 * tag + sender, 2))


def calls_that_overlap(rank, size):
    """This would be a deadlock if starting the sum waited for the other ranks."""
    x, token = torch.ones(2), torch.zeros(1)
    if rank == 1:
        dist.recv(token, 0)
    work = dist.all_reduce(x, async_op=True)
    if rank == 0:
        dist.send(token, 1)
    while not work.is_completed():
        pass
    assert_close(work.get_future().then(lambda done: done.value()[0] / size).wait(), torch.ones(2))


def subgroups(rank, size):
    pair, lone = dist.new_group([0, 2]), dist.new_group([1])
    group = lone if rank == 1 else pair
    dist.all_reduce(x := torch.tensor([rank + 1]), group=group)
    assert (x.item(), dist.get_rank(group)) == [(4, 0), (2, 0), (4, 1)][rank]
    if rank != 1:
        dist.broadcast(x := torch.tensor([rank]), src=2, group=pair)
        assert x.item() == 2


def functional_collectives(rank, size):
    mesh, terms = DeviceMesh("cpu", range(size)), [data(at, size, 2).float() for at in range(size)]
    total = functional.all_reduce(terms[rank], "sum", mesh)
    assert_close(total + 0, sum(terms))
    assert_close(functional.all_gather_single(terms[rank], 1, mesh) + 0, torch.cat(terms, 1))
    piece = functional.reduce_scatter_single(terms[rank], "avg", 0, mesh)
    assert_close(piece[0], sum(terms)[rank] / size)
    swapped = functional.all_to_all_single(terms[rank], None, None, mesh)
    assert_close(swapped + 0, torch.stack(terms)[:, rank])


def methods_of_a_group(rank, size):
    group = dist.group.WORLD
    group.allreduce(x := torch.tensor([rank]), op=ReduceOp.MAX).wait()
    group.reduce_scatter(y := torch.tensor([0]), [x] * size).wait()
    group.broadcast(z := y + rank, 1).wait()
    group.gather(out := list(data(0, size, 1)) if rank == 2 else [], z + rank, root=2).wait()
    assert out == ([7, 8, 9] if rank == 2 else [])


def store(rank, size):
    shared = dist.group.WORLD.get_group_store()
    shared.set(f"from {rank}", str(rank))
    assert shared.get(f"from {(rank + 1) % size}") == str((rank + 1) % size).encode()
    shared.add("arrived", 1)
    while shared.add("arrived", 0) < size:
        pass


def beside_global_tensors(rank, size):
    x = flow.arange(4.0, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
    work = dist.all_reduce(own := x.to_local().sum(), async_op=True)
    assert x.sum().item() == 6
    work.wait()
    assert own.item() == 6
    for call in (
        lambda: dist.all_reduce(x.sum()),
        lambda: dist.broadcast(x, 0),
        lambda: dist.all_gather([x] * size, x),
        lambda: dist.all_gather_single(x, torch.ones(1)),
        lambda: dist.isend(x, (rank + 1) % size),
        lambda: functional.all_reduce(x, "sum", dist.group.WORLD),
    ):
        with pytest.raises(RuntimeError, match=r"needs local tensors.*to_local\(\)"):
            call()


PROGRAMS = [
    *(reductions, copies, objects, ring_all_reduce, sends, calls_that_overlap),
    *(subgroups, functional_collectives, methods_of_a_group, store, beside_global_tensors),
]


def run_every_program():
    rank, size = join()
    names = "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"
    for program in PROGRAMS:
        program(rank, size)
        assert [os.environ[name] for name in names] == [str(rank)] * 2 + ["3"] * 2
    dist.barrier()
    dist.destroy_process_group()
    return rank, flow.env.get_rank(), dist.is_initialized()


@on_both
def test_programs_give_what_plain_torch_does(run):
    assert results(run(run_every_program, 3)) == [(rank, rank, False) for rank in range(3)]


@pytest.mark.parametrize("backend", [None, "nccl", "cpu:gloo,cuda:nccl"])
def test_any_backend_serves_cpu_tensors(backend):
    def program():
        rank, _ = join(backend)
        dist.all_reduce(x := torch.tensor([rank + 1.0]), ReduceOp.PREMUL_SUM(rank + 0.5))
        return x.item(), dist.get_backend()

    assert flow.simulate(program) == [(3.5, backend or "undefined")] * 2


def test_nccl_runs_calls_in_order_so_one_may_feed_the_next():
    def program():
        join("nccl")
        dist.all_reduce(x := torch.ones(1), async_op=True)
        dist.all_reduce(x, async_op=True).wait()
        return x.item()

    assert flow.simulate(program) == [4, 4]


def test_group_can_be_made_again_and_a_simulation_within_has_its_own():
    def total():
        dist.all_reduce(x := torch.tensor(1))
        return x.item()

    def program():
        join()
        dist.destroy_process_group()
        join()
        return flow.simulate(lambda: join() and total(), 3), total()

    assert flow.simulate(program) == [([3, 3, 3], 2)] * 2


ONES = torch.ones


def write_while_sending(rank):
    work = (dist.isend if rank else dist.irecv)(x := ONES(2), 1 - rank)
    x += 1
    work.wait()


def in_a_thread(job):
    with ThreadPoolExecutor() as pool:
        return pool.submit(job).result()


def different_groups(rank):
    groups = dist.new_group([0, 1]), dist.new_group([0, 1])
    dist.barrier(groups[rank])


# Each mistake, with a pattern for the lines of ranks 0 and 1.
MISTAKES = {
    "collective": (
        lambda rank: dist.broadcast(ONES(2), 0) if rank else dist.all_reduce(ONES(2)),
        r"all_reduce of float32\[2\] with SUM.*broadcast of float32\[2\] from rank 0",
    ),
    "size": (lambda rank: dist.all_reduce(ONES(2 + rank)), r"float32\[2\].*float32\[3\]"),
    "shape": (lambda rank: dist.all_reduce(ONES(2 + rank, 3 - rank)), r"\[2, 3\].*\[3, 2\]"),
    "dtype": (lambda rank: dist.all_reduce(ONES(2).int() if rank else ONES(2)), "float32.*int32"),
    "root": (lambda rank: dist.broadcast(ONES(2), rank), "from rank 0.*from rank 1"),
    "operation": (
        lambda rank: dist.all_reduce(ONES(2), ReduceOp.MAX if rank else ReduceOp.SUM),
        "with SUM.*with MAX",
    ),
    "strides": (
        lambda rank: dist.broadcast(ONES(2, 2).t() if rank else ONES(2, 2), 0),
        r"rank 1: broadcast of float32\[2, 2\] with strides \(1, 2\)",
    ),
    "rows": (
        lambda rank: dist.all_to_all_single(ONES(4), ONES(4), [2, 2], [1, 3]),
        r"into 2 x float32\[2\].*The float32\[1\] of rank 0 would go into the float32\[2\]",
    ),
    "object": (
        lambda rank: dist.barrier() if rank else dist.all_gather_object([0, 0], 0),
        "all_gather_object.*barrier",
    ),
    "two sends": (
        lambda rank: dist.send(ONES(2), 1 - rank),
        "send .* to rank 1.*send .* to rank 0",
    ),
    "length": (
        lambda rank: dist.recv(ONES(3), 0) if rank else dist.send(ONES(2), 1),
        r"send of float32\[2\].*recv of float32\[3\]",
    ),
    "tag": (
        lambda rank: dist.recv(ONES(2), 0, tag=1) if rank else dist.send(ONES(2), 1, tag=2),
        "with tag 2.*with tag 1",
    ),
    "group": (different_groups, "in group 1 of ranks 0, 1.*in group 2"),
    "write": (write_while_sending, "Rank 1 changed a tensor while it was being sent"),
    "conversion": (
        lambda rank: dist.barrier() if rank else flow.comm.barrier(),
        "comm.barrier.*rank 1: barrier",
    ),
}


@pytest.mark.parametrize(("mistake", "pattern"), MISTAKES.values(), ids=MISTAKES)
def test_mistake_is_an_error_on_every_rank_and_leaves_the_group_usable(mistake, pattern):
    def program(rank):
        with pytest.raises(OutOfStepError) as caught:
            mistake(rank)
        dist.all_reduce(x := ONES(1))
        assert x.item() == 2
        return caught.value

    text = common_error(flow.simulate(partial(joined, program)), OutOfStepError)
    assert re.search(pattern, text, re.DOTALL), text
    lines, first = inspect.getsourcelines(mistake)
    places = [int(number) for number in re.findall(rf", at {re.escape(__file__)}:(\d+)", text)]
    assert [place - first in range(len(lines)) for place in places] == [True, True]


def test_missing_rank_is_named():
    *others, _ = simulated(partial(joined, lambda rank: rank < 2 and dist.barrier()), 3)
    assert "rank 2: has finished its program" in common_error(others, OutOfStepError)


@pytest.mark.parametrize(
    ("program", "pattern"),
    [
        (lambda: flow.env.get_rank() or join(), "rank 0: init_process_group"),
        (lambda: dist.all_reduce(ONES(1 + join()[0]), async_op=True), r"float32\[2\]"),
        (lambda: join()[0] or dist.all_reduce(ONES(1), async_op=True), "rank 1: has finished"),
        (lambda: join()[0] or dist.isend(ONES(1), 1), "isend.*\n.*rank 1: has finished"),
        (lambda: dist.recv(ONES(1), 0) if join()[0] else bool(dist.isend(ONES(1), 1)), "not keep"),
    ],
)
def test_mistake_in_a_call_that_nobody_waits_for_is_not_lost(program, pattern):
    with pytest.raises(OutOfStepError, match=pattern):
        flow.simulate(program)


def test_polling_for_what_never_comes_ends_at_the_timeout(monkeypatch):
    def poll(rank):
        work = dist.irecv(ONES(1), 1 - rank)
        while not work.is_completed():
            pass

    monkeypatch.setenv("GLOBALTENSOR_TIMEOUT", "0.2")
    assert "polling" in common_error(simulated(partial(joined, poll)), OutOfStepError)


@pytest.mark.parametrize(
    ("call", "kind", "pattern"),
    [
        (lambda: dist.all_reduce(ONES(3, 2)[:, 0]), ValueError, "needs a contiguous tensor"),
        (lambda: dist.isend(ONES(3, 2).t(), 0), ValueError, "needs a contiguous tensor"),
        (lambda: dist.all_gather([ONES(1)], ONES(1)), ValueError, "2 ranks, not 1"),
        (lambda: dist.all_to_all_single(ONES(3), ONES(3)), ValueError, "into equal parts"),
        (lambda: dist.broadcast(ONES(1), 2), ValueError, "names rank 2"),
        (lambda: dist.all_reduce(ONES(1).int(), ReduceOp.AVG), TypeError, "AVG cannot"),
        (lambda: in_a_thread(dist.barrier), RuntimeError, "--backend processes"),
        (lambda: dist.TCPStore("127.0.0.1", 0, 2, True), RuntimeError, "--backend processes"),
    ],
)
def test_bad_argument_is_refused(call, kind, pattern):
    assert pattern in common_error(simulated(lambda: join() and call()), kind)


def test_rank_and_size_must_be_those_of_the_simulation():
    errors = simulated(lambda: dist.init_process_group("gloo", rank=0, world_size=4))
    assert ["rank=0 and world_size=4" in str(error) for error in errors] == [True, True]


def test_group_is_only_for_the_rank_that_made_it_while_that_runs():
    groups = flow.simulate(lambda: join() and dist.group.WORLD)
    with pytest.raises(RuntimeError, match="simulated rank 1, which is not running"):
        groups[1].barrier()


@pytest.mark.parametrize("asks", ['os.environ["RANK"]', 'os.getenv("LOCAL_RANK")', "d.get_rank()"])
def test_module_cannot_keep_one_rank_for_all(asks, tmp_path, monkeypatch):
    (tmp_path / "keeps.py").write_text(f"import os, torch.distributed as d\nRANK = {asks}")
    (tmp_path / "copies.py").write_text("import os\nALL = dict(os.environ)")
    monkeypatch.syspath_prepend(tmp_path)

    def program():
        join()
        assert __import__("copies").ALL["WORLD_SIZE"] == "2"
        __import__("keeps")

    assert "while it is imported" in common_error(simulated(program), RuntimeError)
    del sys.modules["copies"]


def test_module_that_keeps_the_default_group_serves_every_rank(tmp_path, monkeypatch):
    code = "import torch.distributed as d\ndef rank(group=d.group.WORLD): return d.get_rank(group)"
    (tmp_path / "keeps_group.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    assert flow.simulate(lambda: join() and __import__("keeps_group").rank()) == [0, 1]


def test_thread_that_a_rank_waits_for_finds_its_groups():
    assert flow.simulate(lambda: in_a_thread(DeviceMesh("cpu", [1, 0]).get_local_rank)) == [0, 1]


def test_compiled_code_does_not_keep_a_rank():
    compiled = torch.compile(lambda x: x + dist.get_rank(), backend="eager")
    assert flow.simulate(lambda: join() and compiled(ONES(1)).item()) == [1, 2]


def test_rank_that_silences_print_silences_only_itself(capsys):
    def program(rank):
        if rank == 0:
            builtins.print = lambda *args: None
        dist.barrier()
        print("here")

    flow.simulate(partial(joined, program))
    assert capsys.readouterr().out == "[rank 1] here\n"


def test_child_process_of_a_simulated_rank_has_no_job_to_join():
    code = "import globaltensor as flow; print(flow.env.get_world_size())"
    ask = partial(subprocess.check_output, [sys.executable, "-c", code], text=True)
    assert flow.simulate(lambda: flow.env.get_rank() and ask()) == [0, "1\n"]


def open_sockets():
    links = (f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd"))  # noqa: PTH208
    return {target for link in links if "socket" in (target := os.path.realpath(link))}


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("fails", [False, True])
def test_nothing_opens_a_socket_and_torch_is_as_it_was(fails):
    def snapshot():
        owners = dist.distributed_c10d, DeviceMesh, dist.TCPStore, type(os.environ)
        return [dict(vars(x)) for x in owners], dict(os.environ), sys.excepthook

    def program():
        DeviceMesh("cpu", [[0, 1], [2, 3]])
        dist.barrier()
        assert open_sockets() == sockets
        assert not fails, "on purpose"

    with socket.socket():
        sockets, threads, before = open_sockets(), threading.active_count(), snapshot()
        assert sockets
        if fails:
            with pytest.raises(AssertionError, match="on purpose"):
                flow.simulate(program, 4)
        else:
            flow.simulate(program, 4)
    assert (snapshot(), threading.active_count()) == (before, threads)
    assert not dist.is_initialized()
    assert not dist.distributed_c10d._pg_map


def test_record_lists_calls_with_the_bytes_of_the_same_conversion():
    size, P, B, S = 4, flow.sbp.partial_sum, flow.sbp.broadcast, flow.sbp.split
    everyone = flow.placement("cpu", range(size))

    def program(rank):
        with flow.record() as by_hand:
            dist.all_reduce(ONES(8, 8))
            dist.reduce_scatter_single(ONES(2, 8), ONES(8, 8))
            dist.all_gather_single(ONES(8, 8), ONES(2, 8), async_op=True).wait()
            dist.all_to_all_single(ONES(16), ONES(16))
            dist.barrier()
        with flow.record() as ours:
            for old, new in (P, B), (P, S(0)), (S(0), B), (S(0), S(1)):
                flow.ones(8, 8, placement=everyone, sbp=old).to_global(sbp=new)
        return [[(x.kind, x.bytes) for x in graph.transfers] for graph in (by_hand, ours)]

    for by_hand, ours in flow.simulate(partial(joined, program), size):
        assert by_hand == ours
        assert ours[0] == ("all-reduce", 2 * 3 * 256)


def test_record_counts_a_send_once_and_an_uneven_exchange_whole():
    def program(rank):
        with flow.record() as graph, flow.strict():
            (dist.recv if rank else dist.send)(ONES(5), 1 - rank)
            dist.all_to_all_single(
                ONES(3 + 2 * rank), ONES(4), [[1, 2], [3, 2]][rank], [1 + rank, 3 - rank]
            )
        assert "ranks [0, 1]" in repr(graph)
        assert graph.to_dot().count("hexagon") == 2
        return [(x.cause, x.bytes) for x in graph.transfers], graph.bytes_by_role()["local"]

    assert flow.simulate(partial(joined, program)) == [
        ([("send", 20), ("all_to_all_single", 20)], 40),
        ([("recv", 0), ("all_to_all_single", 20)], 20),
    ]
