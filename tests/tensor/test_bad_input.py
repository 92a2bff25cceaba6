"""A mistake raises on every rank, with the rule, each rank's value and a way out."""

import pickle

import pytest
import torch
from layouts import assert_same, on, on_ranks, spread

import globaltensor as flow

S0, B = flow.sbp.split(0), flow.sbp.broadcast


def cpu(ranks):
    return flow.placement("cpu", ranks)


def local_by_rank(*shapes):
    return flow.ones(shapes[flow.env.get_rank()])


MISTAKES = {
    "duplicate rank": (lambda: cpu([0, 0]), "duplicate.*List each rank once"),
    "negative rank": (lambda: cpu([0, -1]), "negative.*count from 0"),
    "ragged placement": (lambda: cpu([[0, 1], [2]]), "ragged.*same length"),
    "absent rank": (lambda: flow.ones(2).to_global(cpu([0, 3]), B), "world size is 3.*-n 4"),
    "too many SBPs": (lambda: flow.ones(2, placement=cpu([0]), sbp=[B, B]), "one entry.*Pass 1"),
    "split out of range": (lambda: flow.ones(2).to_global(**on("S1")), "out of range.*below 1"),
    "grad_sbp out of range": (
        lambda: flow.ones(2, **on("B")).to_global(grad_sbp=flow.sbp.split(1)),
        "out of range",
    ),
    "unbalanced pieces": (
        lambda: local_by_rank(1, 3, 1).to_global(**on("S0")),
        r"balanced.*rank 0: shape \(1,\).*rank 1: shape \(3,\).*\[2, 2, 1\]",
    ),
    "other dimensions differ": (
        lambda: local_by_rank((2, 3), (2, 4), 0).to_global(**on("S0", [0, 1])),
        r"rank 0: shape \(2, 3\).*rank 1: shape \(2, 4\).*split\(1\)",
    ),
    "terms of different shapes": (
        lambda: local_by_rank(2, 2, 3).to_global(**on("P")),
        r"rank 2: shape \(3,\)",
    ),
    "dtypes differ": (
        lambda: flow.tensor([1.0 if flow.env.get_rank() else 1]).to_global(**on("S0")),
        "same dtype.*rank 0: dtype torch.int64.*rank 1: dtype torch.float32.*Cast",
    ),
    "one rank passes a bad sbp": (
        lambda: flow.ones(2).to_global(cpu([0, 1]), "B" if flow.env.get_rank() == 1 else B),
        "every rank.*rank 0: B on cpu.*rank 1: sbp must be",
    ),
    "placements differ": (
        lambda: flow.ones(2).to_global(cpu([flow.env.get_rank()]), B),
        r"rank 0: B on cpu \[0\].*rank 2: B on cpu \[2\]",
    ),
    "data differs": (
        lambda: flow.tensor([flow.env.get_rank()], **on("B")),
        "same on every rank.*rank 2.*to_global",
    ),
    "a local operand": (lambda: flow.ones(2, **on("B")) + torch.ones(2), "to_global.*global_mode"),
    "a local 0-dim operand": (lambda: flow.ones(2, **on("B")) * flow.tensor(2), "global_mode"),
    "a number that needs a gradient": (
        lambda: flow.ones(2, **on("B")) * torch.tensor(2.0, requires_grad=True),
        "requires a gradient",
    ),
    "two placements": (
        lambda: flow.ones(2, **on("B")) + flow.ones(2, **on("B", [1])),
        "one placement.*to_global",
    ),
    "shapes that do not broadcast": (
        lambda: flow.ones(4, **on("S0")) + flow.ones(5, **on("S0")),
        r"\(4\) must match.*\(5\)",
    ),
    "a local gradient": (
        lambda: flow.ones(2, requires_grad=True, **on("B")).backward(torch.ones(2)),
        "must be global",
    ),
    "a number that differs by rank": (
        lambda: (flow.ones(3, **on("S0")) * float(flow.env.get_rank())).numpy(),
        "out of step.*same numbers",
    ),
    "an index that differs by rank": (
        lambda: flow.arange(3, **on("B"))[[flow.env.get_rank()]].to_global(sbp=S0).numpy(),
        "out of step",
    ),
    "random sizes that differ by rank": (
        lambda: flow.randn(4 + flow.env.get_rank(), **on("B")),
        r"out of step.*rank 0: randn with \[4\].*rank 1: randn with \[5\]",
    ),
    "pickling": (lambda: pickle.dumps(flow.ones(2, **on("B"))), "save.*to_local"),
    "storage": (lambda: flow.ones(2, **on("B")).untyped_storage(), "full_state_dict"),
    "a packed sequence": (
        lambda: torch.nn.utils.rnn.pack_padded_sequence(
            flow.ones(2, 1, 3, **on("B")), flow.tensor([2], **on("B"))
        ),
        "padded tensor",
    ),
    "sparse": (lambda: flow.ones(2, **on("B")).to_sparse(), "dense"),
    "values of a meta tensor": (
        lambda: flow.ones(2, placement=flow.placement("meta", [0]), sbp=B).tolist(),
        "meta",
    ),
    "a device beside a placement": (lambda: flow.ones(2, device="cpu", **on("B")), "leave it out"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_every_rank_raises_the_same_error_and_can_go_on(name):
    mistake, words = MISTAKES[name]

    def program():
        with pytest.raises((TypeError, ValueError, RuntimeError), match=f"(?s){words}") as caught:
            mistake()
        assert flow.ones(1).to_global(**on("P")).item() == 3
        return str(caught.value)

    assert len(set(flow.simulate(program, 3))) == 1


def test_a_tensor_of_another_rank_is_refused():
    shared = []

    def program():
        shared.append(flow.ones(2, **on("S0")))
        return shared[0] + 1

    with pytest.raises(RuntimeError, match="belongs to rank 0"):
        flow.simulate(program)


def test_a_tensor_returned_from_simulate_shows_and_gives_its_piece():
    _, x = flow.simulate(lambda: flow.arange(3, **on("S0")))
    assert "piece_of_rank_1=[2]" in repr(x)
    assert "split(dim=0)" in repr(x)
    assert x.to_local().tolist() == [2]
    with pytest.raises(RuntimeError, match="belongs to rank 1"):
        x.numpy()


@on_ranks(2)
def test_a_failed_conversion_leaves_the_module_as_it_was():
    module = flow.nn.Linear(2, 4).to_global(**on("B"))
    with pytest.raises(ValueError, match="out of range"):
        module.to_global(sbp=flow.sbp.split(1))  # the bias has no such dimension
    assert module.weight.sbp == (B,)


@pytest.mark.parametrize("pattern", ["weights", "*.weight", 3])
@on_ranks(2)
def test_a_pattern_must_match(pattern):
    with pytest.raises(ValueError, match=r"matches no parameter.*weight, bias"):
        flow.nn.Linear(2, 4).to_global(**on("B")).to_global(sbp={pattern: S0})


@on_ranks(2)
def test_ranks_cannot_mix_up_the_tensors_of_a_container():
    keys = "ab" if flow.env.get_rank() else "ba"
    with pytest.raises(flow.OutOfStepError, match=r"\['a'\]"):
        flow.to_global({key: flow.ones(2) for key in keys}, **on("S0"))


@on_ranks(2)
def test_global_mode_reads_local_tensors_but_neither_writes_nor_differentiates_them():
    local, x = torch.ones(4), spread(torch.arange(4.0), "S0")
    needs_grad = torch.ones(4, requires_grad=True)
    with flow.global_mode(x.placement):
        assert_same(x + local, torch.arange(1.0, 5.0))
        for write in (local.add_, local.copy_, local[:4].mul_, lambda x: torch.neg(x, out=local)):
            with pytest.raises(RuntimeError, match="cannot write"):
                write(x)
        with pytest.raises(RuntimeError, match="requires a gradient"):
            x * needs_grad
    assert local.tolist() == [1] * 4


def test_a_module_that_ranks_share_cannot_keep_a_rank(tmp_path, monkeypatch):
    (tmp_path / "keeps_rank.py").write_text("from globaltensor import env\nRANK = env.get_rank()")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RuntimeError, match="share imported modules"):
        flow.simulate(lambda: __import__("keeps_rank"))
