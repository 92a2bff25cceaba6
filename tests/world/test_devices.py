"""copy, and placements of each type. The CUDA tests skip without a GPU."""

import itertools
import threading
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from backends import common_error, on_both, results, simulated
from layouts import assert_same, spread

import globaltensor as flow
from globaltensor import reference

B, S = flow.sbp.broadcast, flow.sbp.split
SBPS = {"S0": S(0), "S1": S(1), "B": B, "P": flow.sbp.partial_sum}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
# The CPU runs keep the CUDA tests themselves right on machines that skip them.
TYPES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def test_copy_returns_the_source_if_it_is_there_already():
    x = flow.ones(2)
    assert flow.copy(x, "cpu") is x
    assert flow.copy(x, torch.device("cpu", 0), blocking=False) is x


@pytest.mark.parametrize("device", TYPES)
@pytest.mark.parametrize("blocking", [True, False])
def test_copy_there_and_back_fills_out(device, blocking):
    x = torch.arange(6.0).reshape(2, 3).t()
    there, back = torch.zeros(3, 2, device=device), torch.zeros(3, 4)
    assert flow.copy(x, device, blocking=blocking, out=there) is there
    flow.copy(there, "cpu", blocking=blocking, out=back[:, ::2])
    assert back.tolist() == [[0, 0, 3, 0], [1, 0, 4, 0], [2, 0, 5, 0]]


def test_copy_skips_empty_tensors_and_the_same_buffer():
    x, empty = torch.ones(2, dtype=torch.complex64) * 1j, torch.empty(0, 3)
    flow.copy(x, "cpu", out=x.view(2))
    flow.copy(torch.empty(0, 3), "cpu", out=empty)
    assert (x._version, empty._version) == (0, 0)
    flow.copy(x.conj(), "cpu", out=x)
    assert x.tolist() == [-1j, -1j]


@pytest.mark.parametrize(
    "out", [torch.zeros(1, 2), torch.zeros(2).double(), torch.zeros(2, device="meta")]
)
def test_copy_checks_out(out):
    with pytest.raises(ValueError, match=r"torch.float32 \(2,\) on cpu, but it is"):
        flow.copy(torch.ones(2), "cpu", out=out)


def test_copy_refuses_what_has_no_local_data():
    whole = flow.ones(2, placement=flow.placement("cpu", [0]), sbp=B)
    with pytest.raises(TypeError, match=r"x.to\(device\)"):
        flow.copy(whole, "cpu")
    with pytest.raises(TypeError, match="local tensors"):
        flow.copy(torch.ones(2), "cpu", out=whole)
    with pytest.raises(TypeError, match="not on list"):
        flow.copy([1], "cpu")
    with pytest.raises(RuntimeError, match="no data"):
        flow.copy(torch.ones(2, device="meta"), "cpu")


@pytest.mark.parametrize(
    "use",
    [
        lambda gpus: flow.ones(2, placement=gpus, sbp=B),
        lambda gpus: flow.randn(2, placement=gpus, sbp=B),
        lambda gpus: flow.tensor([1.0], placement=gpus, sbp=B),
        lambda gpus: flow.ones(2).to_global(gpus, S(0)),
        lambda gpus: flow.ones(2, placement=flow.placement.all("cpu"), sbp=B).to_global(gpus),
        lambda gpus: flow.ones(2, placement=flow.placement.all("cpu"), sbp=B).to("cuda"),
        lambda gpus: flow.ones(2, placement=flow.placement.all("cpu"), sbp=B).cuda(),
        lambda gpus: flow.nn.Linear(2, 2).to_global(gpus, B),
        lambda gpus: flow.copy(flow.ones(2), "cuda"),
    ],
)
@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_without_a_gpu_suggests_cpu(use):
    gpus = flow.placement("cuda", [0, 1])
    assert repr(gpus) == 'placement(type="cuda", ranks=[0, 1])'
    text = common_error(simulated(lambda: use(gpus), 3), RuntimeError)
    assert "needs a GPU" in text
    assert '"cpu"' in text


def test_meta_has_shapes_and_no_data():
    def program():
        x = flow.ones(5, 2, placement=flow.placement.all("cpu"), sbp=S(0)).to("meta")
        with pytest.raises(RuntimeError, match="meta"):
            x.to("cpu")
        piece = (x @ x.t()).to_global(sbp=S(1)).to_local()
        return x.placement.type, piece.is_meta, piece.shape

    assert flow.simulate(program) == [("meta", True, (5, 3)), ("meta", True, (5, 2))]


def convert_every_pair(source_type, target_type):
    rank, rng = flow.env.get_rank(), np.random.default_rng(0)
    source, target = flow.placement(source_type, [0, 1]), flow.placement(target_type, [2, 1])
    # The larger shape is too large to ride in a header.
    for shape, (old, new) in itertools.product(
        [(5, 3), (301, 203)], itertools.product(SBPS, repeat=2)
    ):
        zeros = reference.pieces(np.zeros(shape), [0, 1], [old])
        given = {at: rng.integers(-9, 9, x.shape).astype(float) for at, x in zeros.items()}
        whole = reference.value(given, [0, 1], [old])
        x = flow.tensor(given.get(rank, 0.0), dtype=torch.float64).to_global(source, SBPS[old])
        y = x.to_global(target, SBPS[new])
        assert y.device.type == target_type
        np.testing.assert_array_equal(y.numpy(), whole)
        if new != "P" and rank != 0:
            expected = reference.pieces(whole, [2, 1], [new])[rank]
            np.testing.assert_array_equal(y.to_local().numpy(), expected)


@on_both
@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("cpu", "cpu"),
        *(
            pytest.param(*pair, marks=needs_gpu)
            for pair in [("cpu", "cuda"), ("cuda", "cpu"), ("cuda", "cuda")]
        ),
    ],
)
def test_conversions_match_the_reference(run, source, target):
    results(run(partial(convert_every_pair, source, target), 3))


@pytest.mark.parametrize("device", TYPES)
def test_backward_matches_the_reference_and_stays_on_the_thread_of_its_rank(device):
    weights = np.arange(15.0).reshape(5, 3)

    def program():
        threads, placement = [], flow.placement.all("cpu")
        x = flow.ones(5, 3, dtype=torch.float64, placement=placement, sbp=S(0), requires_grad=True)
        y = x.to(device).to_global(sbp=S(1))
        y.register_hook(lambda _: threads.append(threading.current_thread()))
        (y * flow.tensor(weights, placement=y.placement, sbp=S(1))).sum().backward()
        assert threads == [threading.current_thread()]
        assert x.grad.placement == placement
        return x.grad.to_local().tolist()

    expected = reference.pieces(weights, [0, 1], ["S0"])
    assert flow.simulate(program) == [expected[0].tolist(), expected[1].tolist()]


def write_through_a_row(x, w):
    y = x * 1
    y[1].mul_(w[0])
    return y[1:]


@pytest.mark.parametrize("device", TYPES)
@pytest.mark.parametrize("sbp", ["S0", "S1", "B", "P"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: F.linear(x, w, w[0]).relu().mean(1),
        lambda x, w: F.scaled_dot_product_attention(x[None], (x @ w)[None], x[None]),
        lambda x, w: F.cross_entropy(F.layer_norm(x, [4], w[1]), x.argmax(1)),
        lambda x, w: (x.cpu() * 2).to(x.device) + torch.ones_like(x, device=x.device),
        write_through_a_row,
    ],
)
def test_operators_match_plain_torch(function, sbp, device):
    def outcome(x, w):
        y = function(x, w)
        return [y, *torch.autograd.grad(y.sin().sum(), [x, w], materialize_grads=True)]

    torch.manual_seed(0)
    wholes = [torch.randn(shape, dtype=torch.float64) for shape in [(3, 5, 4), (4, 4)]]
    expected = outcome(*(x.clone().requires_grad_() for x in wholes))

    def program():
        ours = (spread(*pair).to(device) for pair in zip(wholes, [sbp, "B"], strict=True))
        assert_same(outcome(*(x.requires_grad_() for x in ours)), expected)

    flow.simulate(program)


@needs_gpu
def test_checkpoint_from_cuda_holds_cpu_tensors(tmp_path):
    def program():
        x = flow.arange(5, placement=flow.placement.all("cuda"), sbp=S(0))
        flow.save([x, x.to_local()], tmp_path / "x.pt", global_dst_rank=1)

    flow.simulate(program)
    saved = torch.load(tmp_path / "x.pt", weights_only=True)
    assert [(x.is_cpu, x.tolist()) for x in saved] == [(True, [0, 1, 2, 3, 4]), (True, [3, 4])]
