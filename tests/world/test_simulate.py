"""What simulate promises: separate ranks, repeatable output, and errors instead of hangs."""

import contextlib
import gc
import itertools
import logging
import os
import queue
import random
import select
import signal
import sys
import threading
import time
import traceback
import weakref
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from backends import wait_until

import globaltensor as flow
from globaltensor.__main__ import main
from globaltensor._world import baton, watchdog

rank = flow.env.get_rank


def total(number=1):
    """Add a number from each rank, which makes the ranks take turns."""
    return flow.tensor(number).to_global(flow.placement.all("cpu"), flow.sbp.partial_sum).item()


@pytest.fixture(autouse=True)
def no_thread_is_left():
    before = set(threading.enumerate())
    yield
    wait_until(lambda: set(threading.enumerate()) <= before)


@pytest.mark.parametrize("size", [1, 3, np.int64(2), 1024])
def test_results_come_in_rank_order(size):
    outcomes = flow.simulate(lambda: (rank(), flow.env.get_world_size(), total(rank())), size)
    assert outcomes == [(at, size, sum(range(size))) for at in range(size)]
    assert (rank(), flow.env.get_world_size()) == (0, 1)


@pytest.mark.parametrize(
    ("size", "kind"), [(0, ValueError), (1025, ValueError), (2.0, TypeError), (True, TypeError)]
)
def test_bad_world_size_is_refused(size, kind):
    with pytest.raises(kind, match=f"not {size}"):
        flow.simulate(pytest.fail, size)


def test_output_is_labelled_and_the_lowest_ready_rank_goes_first(capsys):
    def program():
        print("one\ntwo", end="")
        total()
        print(" more")
        print("unfinished", end="", file=sys.stderr)

    flow.simulate(program)
    print("after")
    assert capsys.readouterr() == (
        "[rank 0] one\n[rank 1] one\n[rank 0] two more\n[rank 1] two more\nafter\n",
        "[rank 0] unfinished\n[rank 1] unfinished\n",
    )


def test_log_handler_that_one_rank_made_labels_the_others(capsys):
    logger = logging.Logger("shared")

    def program():
        if rank() == 0:
            logger.addHandler(logging.StreamHandler())
        logger.warning("hello")

    flow.simulate(program)
    assert capsys.readouterr().err == "[rank 0] hello\n[rank 1] hello\n"


def test_each_rank_has_its_own_generators_and_the_caller_keeps_its_own():
    def draw():
        return torch.rand(()).item(), random.random(), np.random.randn()

    def program():
        first = draw()
        total()
        return first, draw()

    outcomes = flow.simulate(program, 3)
    assert outcomes == [(draw(), draw())] * 3


def test_modes_of_one_rank_do_not_reach_another():
    def program():
        torch.set_default_dtype([torch.float64, torch.float32][rank()])
        with torch.inference_mode(rank() == 0):
            return total(), torch.get_default_dtype(), torch.is_grad_enabled()

    assert flow.simulate(program) == [(2, torch.float64, False), (2, torch.float32, True)]


def test_write_after_an_exchange_does_not_reach_the_receiver():
    def program():
        x = flow.ones(2, placement=flow.placement("cpu", [0]), sbp=flow.sbp.broadcast)
        moved = x.to_global(flow.placement("cpu", [1]))
        x.zero_()
        return moved.to_local().tolist()

    assert flow.simulate(program) == [[], [1, 1]]


def test_exception_stops_the_others_and_keeps_its_traceback():
    unwound = []

    def program():
        try:
            total()
            1 / (rank() - 1)
            total()
        except OSError:
            pass
        else:
            pytest.fail("a rank went on")
        finally:
            unwound.append(rank())

    with pytest.raises(ZeroDivisionError) as caught:
        flow.simulate(program, 3)
    assert caught.value.__notes__ == ["Raised on rank 1 of 3."]
    assert traceback.extract_tb(caught.tb)[-1].line == "1 / (rank() - 1)"
    assert unwound == [1, 0, 2]


def test_error_while_stopping_is_not_lost():
    def program():
        if rank() == 1:
            raise KeyError("first")
        try:
            total()
        finally:
            raise OSError("second")

    with pytest.raises(KeyError) as caught:
        flow.simulate(program)
    assert "rank 0 raised OSError: second" in caught.value.__notes__[1]


def test_error_of_many_ranks_groups_them():
    with pytest.raises(flow.OutOfStepError, match=r"ranks 0-4, 6-39: to_global.*\n  rank 5: has f"):
        flow.simulate(lambda: rank() == 5 or total(), 40)


def test_ctrl_c_stops_running_and_paused_ranks():
    stopped, stdout = set(), sys.stdout

    def program():
        try:
            if rank() == 2:
                os.kill(os.getpid(), signal.SIGINT)
                wait_until(bool)
            total()
        finally:
            stopped.add(threading.current_thread().name)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            flow.simulate(program, 4)
    finally:
        signal.signal(signal.SIGINT, handler)
    wait_until(lambda: stopped == {"rank 0", "rank 1", "rank 2"})
    assert sys.stdout is stdout
    assert flow.simulate(total) == [2, 2]


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(watchdog, "_LOCK_PATIENCE_S", 0.2)
    monkeypatch.setenv("GLOBALTENSOR_TIMEOUT", "60")


@pytest.mark.usefixtures("impatient")
def test_lock_held_across_an_exchange_is_reported():
    lock = threading.Lock()

    def program():
        with lock:
            total()

    line = program.__code__.co_firstlineno + 1
    with pytest.raises(flow.OutOfStepError, match=rf"(?s)Python lock.*1: stuck at \S+:{line}\n"):
        flow.simulate(program)


@pytest.mark.usefixtures("impatient")
def test_a_parse_that_another_thread_spoils_does_not_end_the_run(monkeypatch):
    spoiled = [SystemError("AST constructor recursion depth mismatch")]
    verdicts = Mock(side_effect=itertools.chain(spoiled, itertools.repeat(True)))
    monkeypatch.setattr(watchdog, "_source_acquires_lock", verdicts)
    test_lock_held_across_an_exchange_is_reported()
    assert verdicts.called


@pytest.mark.usefixtures("impatient")
def test_exchange_during_an_import_is_reported(pytester):
    pytester.makepyfile(communicates="import test_simulate\ntest_simulate.total()")
    pytester.syspathinsert()
    with pytest.raises(flow.OutOfStepError, match="while a module is being imported"):
        flow.simulate(lambda: __import__("communicates"))


@pytest.mark.usefixtures("impatient")
def test_sleeping_or_waiting_for_a_thread_of_ones_own_is_no_error():
    def program():
        if rank() == 1:
            time.sleep(0.6)
            lock = threading.Lock()
            lock.acquire()
            threading.Timer(0.6, lock.release).start()
            lock.acquire()
        return total()

    assert flow.simulate(program) == [2, 2]


def test_rank_gets_time_to_wake_after_its_own_thread_has_ended(monkeypatch):
    def verdict_at(seconds):
        monkeypatch.setattr(watchdog, "time", Mock(monotonic=lambda: seconds, process_time=float))
        return dog.verdict(0, position, ours)

    monkeypatch.setattr(watchdog, "_acquires_lock", lambda position: True)
    dog, position = watchdog.Watchdog(), watchdog.position_of(threading.current_thread())
    ours, helper = threading.enumerate(), threading.Timer(60, print)
    helper.start()
    while_it_runs = [verdict_at(0), verdict_at(10)]
    helper.cancel()
    helper.join()
    assert while_it_runs == [None, None]
    assert verdict_at(11) is None
    assert "Python lock" in verdict_at(20)[0]


def test_watching_a_slow_rank_keeps_none_of_its_tensors_alive():
    """Autograd copies a gradient that has another reference, and the ranks would then differ."""

    def slow(x):
        time.sleep(0.25)
        return weakref.ref(x)

    assert flow.simulate(lambda: slow(torch.ones(1))() is None) == [True, True]


def test_no_garbage_is_collected_while_a_rank_is_looked_at():
    """On Python 3.11, that can deadlock with a rank that starts or ends."""
    places, usual = [], gc.get_threshold()

    def look(depth):  # each call has a new frame, which the look must allocate
        watchdog.position_of(threading.current_thread())
        return depth and look(depth - 1)

    gc.callbacks.append(lambda *_: places.append(sys._getframe(1).f_code.co_name))
    gc.set_threshold(1)
    try:
        look(50)
    finally:
        gc.set_threshold(*usual)
        gc.callbacks.pop()
    assert not {"position_of", "user_line"} & set(places)
    assert gc.isenabled()


def test_finished_run_keeps_no_data():
    def program():
        x = flow.ones(4, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
        return weakref.ref(x.to_global(sbp=flow.sbp.broadcast)._state.piece)

    gc.disable()
    try:
        assert [piece() for piece in flow.simulate(program)] == [None, None]
    finally:
        gc.enable()


def test_tensor_belongs_to_its_rank():
    made = []

    def program():
        made.append(flow.arange(3, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0)))
        return made[0] + 1

    with pytest.raises(RuntimeError, match="belongs to rank 0"):
        flow.simulate(program)
    assert [x.to_local().tolist() for x in made] == [[0, 1], [2]]


def test_simulation_inside_a_rank_is_a_world_of_its_own():
    outcomes = flow.simulate(lambda: (flow.simulate(total, 3 + rank()), total(), rank()))
    assert outcomes == [([3] * 3, 2, 0), ([4] * 4, 2, 1)]


def test_thread_of_a_rank_acts_for_it_but_cannot_start_a_simulation():
    def program():
        seen = []

        def work():
            seen.append(rank())
            with pytest.raises(RuntimeError, match="already inside simulate"):
                flow.simulate(int)

        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        return seen

    assert flow.simulate(program) == [[0], [1]]


@pytest.mark.parametrize("given", [["--", "a"], ["a", "--", "-n"], ["--"]])
def test_the_script_gets_its_arguments_as_they_are(given, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    script = tmp_path / "echo.py"
    script.write_text("import sys; print(sys.argv[1:])")
    assert main(["run", "-n", "1", str(script), *given]) == 0
    assert capsys.readouterr().out == f"[rank 0] {given}\n"


def test_communicating_under_the_profiler_is_refused():
    def program():
        x = flow.ones(2, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
        with torch.profiler.profile(), pytest.raises(RuntimeError, match="profiler runs"):
            x.tolist()
        return x.tolist()

    assert flow.simulate(program) == [[1, 1]] * 2


@pytest.fixture
def ctrl_c():
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield partial(os.kill, os.getpid(), signal.SIGINT)
    signal.signal(signal.SIGINT, handler)


@pytest.mark.parametrize(
    "keep_busy",
    [total, int, partial(time.sleep, 0.01), lambda: time.sleep(1000), queue.Queue().get],
)
def test_every_rank_handles_ctrl_c_and_can_communicate_then(keep_busy, ctrl_c):
    handled = []

    def program():
        try:
            total()
            if rank() == 0:
                threading.Timer(0.05, ctrl_c).start()
            while True:
                keep_busy()
        except KeyboardInterrupt:
            handled.append(total(rank()))

    with pytest.raises(KeyboardInterrupt):
        flow.simulate(program, 3)
    assert handled == [3, 3, 3]


def test_ctrl_c_ends_a_run_whose_rank_cannot_hear_it(ctrl_c, monkeypatch):
    monkeypatch.setattr(baton, "_HEED_CTRL_C_WITHIN_S", 0.1)
    never = queue.SimpleQueue()
    with pytest.raises(KeyboardInterrupt):
        flow.simulate(lambda: ctrl_c() or never.get())
    never.put(None)


def test_signal_handler_is_refused():
    with pytest.raises(ValueError, match="--backend processes"):
        flow.simulate(lambda: signal.signal(signal.SIGTERM, print))


def test_rank_that_exits_with_success_ends_only_itself():
    assert flow.simulate(lambda: total() and (rank() or sys.exit()), 3) == [None, 1, 2]
    with pytest.raises(SystemExit):
        flow.simulate(sys.exit)


def by_method(lock):
    lock.acquire()


def by_method_on_another_line(lock):
    (
        lock
        # Python gives this call the place of its name.
        .acquire(blocking=True)
    )


def by_block(lock):
    with contextlib.nullcontext(), lock:
        pass


def by_block_of_a_call(lock):
    with next(iter([lock])):
        pass


def by_stack(lock):
    contextlib.ExitStack().enter_context(lock)


@pytest.mark.parametrize(
    "take",
    [
        by_method,
        by_method_on_another_line,
        by_block,
        by_block_of_a_call,
        by_stack,
        eval("lambda lock: lock.acquire()"),
    ],
)
@pytest.mark.skipif(sys.platform != "linux", reason="where the source does not tell, Linux does")
@pytest.mark.usefixtures("impatient")
def test_every_way_to_wait_for_a_lock_is_reported(take):
    lock = threading.Lock()
    try:
        with pytest.raises(flow.OutOfStepError, match="Python lock"):
            flow.simulate(lambda: take(lock) if rank() else lock.acquire() and total())
    finally:
        lock.release()


@pytest.mark.usefixtures("impatient")
def test_waits_that_end_by_themselves_are_no_error():
    def program():
        if rank() == 1:
            threading.Event().wait(0.6)
            with contextlib.nullcontext(select.select([], [], [], 0.6)):
                pass
            with contextlib.nullcontext(): select.select([], [], [], 0.6)  # noqa: E701 # fmt: skip
        return total()

    assert flow.simulate(program) == [2, 2]
