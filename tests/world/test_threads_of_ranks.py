"""A rank's own threads and child processes belong to that rank, on both backends."""

import asyncio
import contextlib
import io
import logging
import multiprocessing
import multiprocessing.pool
import os
import pickle
import queue
import random
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from backends import common_error, on_both, results, simulated, wait_until

import globaltensor as flow
from globaltensor._world import voice

rank = flow.env.get_rank
# Python warns of a fork in any process that has threads.
forks = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


def total(number=1):
    return flow.tensor(number).to_global(flow.placement.all("cpu"), flow.sbp.partial_sum).item()


def in_a_thread(job):
    threading.Thread(target=job, daemon=True).start()


def in_a_pool(job):
    pool = ThreadPoolExecutor(1)
    pool.submit(job)
    pool.shutdown(wait=False)


def in_a_thread_of_a_thread(job):
    threading.Timer(0, in_a_thread, [job]).start()


def prefetched(make, start=in_a_thread, count=12):
    """Return what a thread makes while the ranks take turns."""
    batches, taken = queue.Queue(maxsize=2), []

    def prefetch():
        for _ in range(count):
            time.sleep(0.002)
            batches.put(make())

    start(prefetch)
    for _ in range(count):
        taken.append(batches.get(timeout=60))
        total()
        time.sleep(0.005)
        total()
    return taken


def who_am_i():
    return rank(), dist.get_rank(), int(os.environ["RANK"])


def ask_from(start):
    dist.init_process_group("gloo")
    return set(prefetched(who_am_i, start))


@on_both
@pytest.mark.parametrize("start", [in_a_thread, in_a_pool, in_a_thread_of_a_thread])
def test_thread_knows_its_rank(run, start):
    assert results(run(partial(ask_from, start))) == [{(0, 0, 0)}, {(1, 1, 1)}]


def seeded_draw():
    torch.manual_seed(rank()), np.random.seed(rank()), random.seed(rank())
    time.sleep(0.002)
    return torch.rand(()).item(), np.random.rand(), random.random()


DRAWS = {
    "torch": lambda: torch.rand(2000).sum().item(),
    "method": lambda: torch.empty(3).normal_().tolist(),
    "numpy": np.random.randn,
    "python": random.random,
    "shuffle": lambda: random.sample(range(9), 9),
    "seeds": seeded_draw,
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_thread_draws_from_the_generators_of_its_rank(draw):
    def program():
        seeded_draw()
        in_turn = [draw() for _ in range(12)]
        seeded_draw()
        return prefetched(draw) == in_turn

    assert flow.simulate(program, 3) == [True] * 3


def test_thread_has_the_settings_of_its_rank():
    def program():
        torch.set_default_dtype([torch.float64, torch.float16][rank()])
        return set(prefetched(lambda: torch.ones(1).dtype))

    assert flow.simulate(program) == [{torch.float64}, {torch.float16}]


def test_lines_of_a_thread_have_the_label_of_its_rank(capsys):
    logger = logging.Logger("shared")

    def program():
        logger.handlers = logger.handlers or [logging.StreamHandler(sys.stdout)]
        prefetched(lambda: (print(rank()), logger.warning("%s", rank())))

    flow.simulate(program)
    assert sorted(capsys.readouterr().out.splitlines()) == ["[rank 0] 0"] * 24 + ["[rank 1] 1"] * 24


def test_thread_prints_where_its_rank_has_redirected():
    def program():
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            prefetched(lambda: (print(rank()), sys.stdout.write(f"{rank()}\n")))
        return printed.getvalue()

    assert flow.simulate(program) == ["0\n" * 24, "1\n" * 24]


def test_jobs_in_a_shared_pool_belong_to_who_submits_them():
    with ThreadPoolExecutor(1) as pool:
        ask = partial(pool.submit, lambda: (rank(), flow.env.get_world_size()))
        assert flow.simulate(lambda: ask().result()) == [(0, 2), (1, 2)]
        assert ask().result() == (0, 1)


def test_thread_that_needs_nothing_of_its_rank_serves_the_others():
    questions, answers = queue.Queue(), queue.Queue()

    def program():
        if rank() == 0:
            return in_a_thread(lambda: answers.put(questions.get() + 1))
        questions.put(1)
        return answers.get(timeout=60)

    assert flow.simulate(program) == [None, 2]


def test_ranks_can_share_a_queue_for_processes():
    shared = multiprocessing.get_context("fork").Queue()

    def program():
        shared.put(rank())
        return rank() and [shared.get(timeout=60), shared.get(timeout=60)]

    assert flow.simulate(program) == [0, [0, 1]]
    shared.close()
    shared.join_thread()


def test_thread_that_another_rank_waits_for_draws_from_its_own_ranks_generator():
    questions, answers = queue.Queue(), queue.Queue()

    def program():
        torch.manual_seed(rank())
        if rank() == 0:
            return in_a_thread(lambda: answers.put(torch.rand(questions.get())))
        questions.put(1)
        return answers.get().item(), torch.rand(1).item()

    first = [torch.rand(1, generator=torch.Generator().manual_seed(at)).item() for at in (0, 1)]
    assert flow.simulate(program) == [None, tuple(first)]


@pytest.mark.parametrize("make_lock", [threading.Lock, threading.RLock])
def test_thread_uses_torch_under_a_lock_that_all_ranks_take(make_lock):
    lock = make_lock()

    def program():
        torch.set_default_dtype([torch.float64, torch.float16][rank()])
        seen, began, stop = set(), threading.Event(), threading.Event()

        def work():
            while not stop.is_set():
                with lock:
                    seen.add(torch.ones(3).sum().dtype)
                    began.set()
                time.sleep(0)

        (thread := threading.Thread(target=work)).start()
        began.wait()
        for _ in range(5):
            total()
            with lock:
                seen.add(torch.get_default_dtype())
        stop.set()
        thread.join()
        return seen

    assert flow.simulate(program) == [{torch.float64}, {torch.float16}]


def joined(job):
    found = []
    thread = threading.Thread(target=lambda: found.append(job()))
    thread.start()
    thread.join()
    return found[0]


def pooled(job):
    with ThreadPoolExecutor() as pool:
        return pool.submit(job).result()


def awaited(job):
    return asyncio.run(asyncio.to_thread(job))


def through_a_simple_queue(job):
    found = queue.SimpleQueue()
    in_a_thread(lambda: found.put(job()))
    return found.get()


def communicate_in(way):
    return [way(partial(total, rank() + step)) + total() for step in range(3)]


@on_both
@pytest.mark.parametrize("way", [joined, pooled, awaited, through_a_simple_queue])
def test_thread_communicates_while_its_rank_waits(run, way):
    assert results(run(partial(communicate_in, way), 3)) == [[6, 9, 12]] * 3


def test_thread_communicates_after_the_exchange_that_its_rank_is_in():
    def program():
        with ThreadPoolExecutor() as pool:
            job = pool.submit(total, 5)
            if rank():
                deadline = time.monotonic() + 0.05
                while time.monotonic() < deadline:  # busy, with rank 0 paused
                    pass
            return total(), job.result()

    assert flow.simulate(program) == [(2, 10)] * 2


def test_rank_that_wakes_while_its_thread_communicates_waits_for_its_turn():
    def program():
        with ThreadPoolExecutor() as pool:
            job, seen = pool.submit(lambda: [total() for _ in range(20)]), set()
            while not job.done():
                time.sleep(0.001)
                seen.add(os.environ["RANK"])
        return job.result(), seen - {str(rank())}

    assert flow.simulate(program) == [([2] * 20, set())] * 2


def test_thread_that_communicates_beside_its_busy_rank_ends_the_run(monkeypatch):
    monkeypatch.setattr(voice, "_AWAIT_VOICE_S", 0.05)

    def program():
        found = []
        with ThreadPoolExecutor() as pool:
            pool.submit(lambda: found.append(total()))
            while not found:
                pass

    with pytest.raises(RuntimeError, match=r"is busy.*--backend processes"):
        flow.simulate(program)


def test_rank_that_wakes_while_its_voice_is_borrowed_ends_the_run():
    alarm, woken = queue.SimpleQueue(), queue.SimpleQueue()

    def program():
        if rank() == 0:
            ThreadPoolExecutor().submit(total)
            return woken.put(alarm.get())
        alarm.put(None)
        woken.get()
        return total()

    with pytest.raises(RuntimeError, match=r"rank 0 woke .*--backend processes"):
        flow.simulate(program)


class Items(torch.utils.data.Dataset):
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.make()


def loaded(make):
    total()
    loader = torch.utils.data.DataLoader(Items(make), num_workers=1, multiprocessing_context="fork")
    batches = iter(loader)
    try:
        return [batch.item() * total() for batch in batches]
    finally:
        batches._shutdown_workers()  # after an error, the garbage collector would take seconds


@forks
@on_both
def test_loader_worker_knows_its_rank_and_cannot_communicate(run):
    assert results(run(partial(loaded, rank))) == [[0, 0], [2, 2]]
    for at, error in enumerate(run(partial(loaded, total))):
        assert f"Only the process of rank {at} can communicate" in str(error)


def ask_and_communicate():
    with pytest.raises(RuntimeError, match="child, such as a DataLoader worker"):
        total()
    return rank(), flow.env.get_world_size()


def ask_a_child(method):
    total()
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        job = pool.submit(ask_and_communicate)
        total()
        return job.result()


@forks
@on_both
@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_child_process_knows_its_rank_and_cannot_communicate(run, method):
    assert results(run(partial(ask_a_child, method))) == [(0, 2), (1, 2)]


@forks
def test_forked_child_that_ends_the_program_does_not_run_the_next_rank(tmp_path):
    def program():
        (tmp_path / f"{rank()} in {os.getpid()}").touch()
        if child := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return rank() and sys.exit(5)

    assert flow.simulate(program) == [0, 5]
    assert len(list(tmp_path.iterdir())) == 2


def test_pool_whose_workers_belong_to_another_rank_is_refused():
    pools = []

    def program():
        pools.append(pools[0] if pools else multiprocessing.pool.ThreadPool(1))
        return pools[0].apply(rank)

    first, error = simulated(program)
    pools[0].close()
    pools[0].join()
    assert first == 0
    assert "--backend processes" in common_error([error], RuntimeError)


def test_functions_that_a_simulation_replaces_still_pickle():
    def program():
        functions = [time.sleep, np.random.seed, torch.manual_seed]
        return pickle.loads(pickle.dumps(functions)) == functions

    assert flow.simulate(program) == [True, True]


def test_thread_that_outlives_the_run_keeps_its_rank():
    seen, go = [], threading.Event()
    flow.simulate(
        lambda: threading.Thread(target=lambda: go.wait() and seen.append(rank())).start()
    )
    go.set()
    wait_until(lambda: len(seen) == 2)
    assert sorted(seen) == [0, 1]
