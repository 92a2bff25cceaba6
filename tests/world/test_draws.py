"""A draw waits for no other stage, and a mistake in one is a clear error, on both backends."""

import os
import re
import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist
from backends import common_error, on_both, processes, results, simulated, wait_until
from layouts import GRID, assert_same, on, on_ranks, sbp_of, spread
from torch.utils.checkpoint import checkpoint

import globaltensor as flow
from globaltensor import OutOfStepError
from globaltensor._gate.running import Recorder
from globaltensor._live.interpreter import Statement
from globaltensor._live.ranks import SimulatedRanks
from globaltensor._world import lockstep
from globaltensor._world import simulated as simulated_world
from globaltensor._world.current import current_world

rank = flow.env.get_rank


def draws_of_every_kind(like, **layout):
    """Between the draws, rank 0 alone changes its generators."""
    generator = torch.Generator().manual_seed(rank() + 5)
    torch.manual_seed(rank())
    drawn = [flow.rand(4, **layout), torch.dropout(like, 0.5, True)]
    if rank() == 0:
        torch.manual_seed(9)
    drawn += [torch.bernoulli(like), torch.normal(like, 2.0, generator=generator)]
    if rank() == 0:
        torch.rand(3), torch.rand(3, generator=generator)
    return [*drawn, like.clone().bernoulli_(like), flow.randn(4, generator=generator, **layout)]


def each_rank_begins_when_the_last_has_drawn():
    dist.init_process_group("gloo")
    stages = [on("B", [stage]) for stage in range(3)]
    if rank() > 0:
        dist.recv(torch.empty(1), rank() - 1)
    drawn = [draws_of_every_kind(flow.full((16,), 0.5, **stage), **stage) for stage in stages]
    if rank() < 2:
        dist.send(torch.empty(1), rank() + 1)
    return [x.to_local().tolist() for x in drawn[rank()]]


@on_both
def test_no_stage_waits_for_a_later_one_and_all_get_the_numbers_of_rank_0(run):
    expected = [x.tolist() for x in draws_of_every_kind(torch.full((16,), 0.5))]
    assert results(run(each_rank_begins_when_the_last_has_drawn, 3)) == [expected] * 3


def first_stages_go_on_without_the_last():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    if rank() == 2:
        dist.recv(torch.empty(1), 1)
    moved = [flow.rand(2, **on("B", [0])).to_global(**on("B", [1])) for _ in range(3)]
    if rank() == 1:
        dist.send(torch.empty(1), 2)
    return torch.cat(moved).tolist(), torch.rand(2).tolist()


@on_both
def test_an_exchange_after_a_draw_waits_only_for_its_members(run):
    torch.manual_seed(0)
    expected = torch.rand(6).tolist(), torch.rand(2).tolist()
    assert results(run(first_stages_go_on_without_the_last, 3)) == [expected] * 3


def gradient_through_recomputed_dropout(*stages):
    torch.manual_seed(rank())
    x = hidden = flow.ones(32, requires_grad=True, **stages[0])
    for stage in stages:
        hidden = hidden.to_global(**stage) if stage else hidden
        hidden = checkpoint(torch.dropout, hidden, 0.25, True, use_reentrant=False)
    hidden.sum().backward()
    return x.grad.tolist()


def recompute_on_two_stages():
    return gradient_through_recomputed_dropout(on("B", [1]), on("B", [0]))


@on_both
def test_checkpointing_draws_the_same_again(run):
    expected = gradient_through_recomputed_dropout({}, {})
    assert results(run(recompute_on_two_stages)) == [expected] * 2


def draw(size=2):
    """The placement has one rank, as those of a placement would wait for each other."""
    return flow.rand(size, **on("B", [flow.env.get_world_size() - 1])).to_local().tolist()


def gather():
    return flow.arange(2, **on("S0")).tolist()


def only_rank_0_draws():
    if rank() == 0:
        draw()
    gather()


def only_rank_1_draws():
    if rank() == 1:
        draw()
    gather()


def ranks_draw_different_things():
    draw(2 + rank())
    gather()


def rank_0_draws_once_more():
    for _ in range(3 - rank()):
        draw()
    gather()


MISTAKES = {
    only_rank_0_draws: r"rank 0: rand with .*test_draws.py.*rank 1: tolist",
    only_rank_1_draws: r"rank 0: tolist.*rank 1: rand with",
    ranks_draw_different_things: r"rank 0: rand with \S*2.*rank 1: rand with \S*3",
    rank_0_draws_once_more: r"rank 0: rand with .*rank 1: tolist",
}


def make_each_mistake_and_draw_again():
    outcomes = []
    for seed, mistake in enumerate(MISTAKES):
        with pytest.raises(OutOfStepError) as caught:
            mistake()
        torch.manual_seed(seed + 10 * rank())
        expected = torch.rand(2, generator=torch.Generator().manual_seed(seed))
        assert draw() == expected.tolist() * rank()
        outcomes.append(caught.value)
    return outcomes


@on_both
def test_mistakes_raise_on_every_rank_and_leave_no_note_behind(run):
    by_mistake = zip(*results(run(make_each_mistake_and_draw_again)), strict=True)
    for pattern, errors in zip(MISTAKES.values(), by_mistake, strict=True):
        assert re.search(pattern, common_error(errors, OutOfStepError), re.DOTALL)


def draw_something_else_while_rank_0_goes_on(flag):
    if rank() == 0:
        draw(2)
        wait_until(flag.exists)
        return gather()
    lockstep._HEAR_OTHERS_S = 0
    try:
        return draw(3)
    finally:
        flag.touch()


def test_error_names_the_draw_of_rank_0_and_not_where_it_has_got_to(tmp_path):
    errors = processes(partial(draw_something_else_while_rank_0_goes_on, tmp_path / "flag"))
    assert re.search(r"rank 0: rand with \S*2", common_error(errors, OutOfStepError))


def last_draw_is_rank_0s_alone(log=None, leave=int):
    draw()
    if rank() == 0:
        if log:
            os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
        draw()
    return leave(0)


LEFT_OVER = r"(?s)rank 0: rand with .*test_draws.py.*rank 1: has finished its program"


@pytest.mark.parametrize("leave", [int, sys.exit])
def test_draw_left_over_at_the_end_fails_a_simulation(leave):
    with pytest.raises(OutOfStepError, match=LEFT_OVER):
        flow.simulate(partial(last_draw_is_rank_0s_alone, leave=leave))


def test_draw_left_over_at_the_end_fails_the_process_of_rank_0(tmp_path):
    first, second = processes(partial(last_draw_is_rank_0s_alone, tmp_path / "log"))
    assert (first.args, second) == ((1,), 0)
    assert re.search(LEFT_OVER, (tmp_path / "log").read_text())


def draw_after_rank_0_has_left(leave):
    gather()
    return draw() if rank() else leave(0)


@pytest.mark.parametrize(
    ("run", "leave", "words"),
    [(simulated, int, "finished"), (processes, int, "finished"), (processes, os._exit, "died")],
)
def test_rank_0_that_has_left_is_named(run, leave, words):
    _, error = run(partial(draw_after_rank_0_has_left, leave))
    assert f"rank 0: has {words}" in common_error([error], OutOfStepError)


def count_draws_until_rank_0_waits(leave=int):
    lockstep.MOST_AHEAD = simulated_world.MOST_AHEAD = 5
    gather()
    if rank() == 1:
        return leave(0)
    drawn = []
    with pytest.raises(OutOfStepError, match=r"rank 1: has (finished|died)"):
        drawn.extend(draw() for _ in range(20))
    return len(drawn)


@pytest.mark.parametrize(
    ("run", "leave"), [(simulated, int), (processes, int), (processes, os._exit)]
)
def test_rank_0_gets_only_so_far_ahead(run, leave, monkeypatch):
    for module in lockstep, simulated_world:
        monkeypatch.setattr(module, "MOST_AHEAD", module.MOST_AHEAD)
    assert run(partial(count_draws_until_rank_0_waits, leave))[0] == 5


def draw_much_before_rank_1_begins(flag):
    torch.manual_seed(rank())
    if rank() == 1:
        wait_until(flag.exists)
    drawn = [draw() for _ in range(100)]  # more than gloo has been given buffers for
    flag.touch()
    return drawn


def test_rank_0_does_not_exit_before_its_notes_have_arrived(tmp_path):
    _, drawn = results(processes(partial(draw_much_before_rank_1_begins, tmp_path / "flag")))
    torch.manual_seed(0)
    assert drawn == [torch.rand(2).tolist() for _ in range(100)]


def draw_until_ctrl_c():
    world, drawn = current_world(), []
    try:
        for count in range(9):
            if (rank(), count) == (0, 3):
                (getattr(world, "lockstep", None) or world.simulation).is_ctrl_c_due = True
            drawn.append(draw())
    except KeyboardInterrupt:
        return len(drawn), gather()


@on_both
def test_ctrl_c_stops_all_ranks_at_the_same_draw(run):
    assert run(draw_until_ctrl_c) == [(3, [0, 1])] * 2


def execute(code, interpreter):
    interpreter.namespace.update(draw=draw, rank=rank)
    return type(interpreter.execute(Statement(code, "<statement>", echoes=False)))


def test_statement_leaves_no_note_for_the_next():
    ranks, fine = SimulatedRanks(2), type(None)
    outcomes = {
        "rank() or draw()": [OutOfStepError, fine],
        "1 / (1 - rank()), draw(), [][0]": [IndexError, ZeroDivisionError],
        "draw(3)": [fine, fine],
    }
    try:
        for code, expected in outcomes.items():
            assert ranks.run(partial(execute, code), Recorder()) == expected
    finally:
        ranks.close()


def draws_that_read(target, chances):
    drawn = [torch.normal(chances.t(), chances.t()), torch.bernoulli(chances[:1].expand(5, 7))]
    return [*drawn, torch.bernoulli(target, 0.5), target.bernoulli_(chances)]


@pytest.mark.parametrize(
    ("target", "chances", "ranks"),
    [("P", "S0", [2, 1]), ("S1", "P", [3, 1, 2]), ("P,S0", "S1,S1", GRID), ("S0,B", "P,S0", GRID)],
)
@on_ranks(4)
def test_draws_that_read_pieces_advance_every_generator_as_one_process(target, chances, ranks):
    whole = torch.arange(35.0).view(5, 7) / 64
    torch.manual_seed(0)
    expected = [*draws_that_read(whole.clone(), whole), torch.rand(3)]
    ours = spread(whole, target, ranks), spread(whole, chances, ranks)
    torch.manual_seed(0)
    assert_same([*draws_that_read(*ours), torch.rand(3)], expected)
    assert sbp_of(ours[0]) == target
